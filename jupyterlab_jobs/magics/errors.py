"""Raises in the notebook what the cell raised in the job."""

from __future__ import annotations

import builtins
from collections.abc import Iterable

from jupyterlab_jobs.model.results import CellError


def as_raised(error: CellError, hints: Iterable[str] = ()) -> BaseException:
    """An exception with the same name, text and traceback, which `except` of a built-in catches."""
    lines = [*(error.traceback or [f"\x1b[31m{error.ename}\x1b[0m: {error.evalue}"]), *hints]
    base = getattr(builtins, error.builtin_base, Exception)
    # IPython prints these its own way, and a group cannot be made without its members.
    if issubclass(base, SyntaxError | SystemExit) or "Group" in base.__name__:
        base = Exception
    members = {
        "__init__": BaseException.__init__,
        "__str__": lambda _: error.evalue,
        "_render_traceback_": lambda _: lines,
    }
    raised: BaseException = type(error.ename, (base,), members)(error.evalue)
    return raised


def interrupted(message: str) -> BaseException:
    """Stops Run All as any interrupt does, without a traceback through our own code."""
    return as_raised(CellError("KeyboardInterrupt", message, [], "KeyboardInterrupt"))
