"""Keeps a shell's ledger up to date with the cells that it has run."""

from __future__ import annotations

import ast
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

from jupyterlab_jobs.state import history
from jupyterlab_jobs.state.libraries import recognising
from jupyterlab_jobs.state.libraries.frames import UNKNOWN, Frame, Lazy
from jupyterlab_jobs.state.libraries.ledger import Ledger
from jupyterlab_jobs.state.libraries.recording import Recorder
from jupyterlab_jobs.state.libraries.scanning import Scanner
from jupyterlab_jobs.state.user_code import own_modules, source_of, statements_in


class Reading:
    def __init__(self) -> None:
        self.ledger = Ledger()
        self.is_job = self.is_paused = False
        """A job's cell is read only once it has ended."""
        self.repeated: set[str] = set()
        """The calls of the notebook that this job has made."""
        self._position = 0
        self._modules: set[str] = set()

    def catch_up(self, shell: Any, is_own: Callable[[str], bool]) -> None:
        runs = [run for run in history.runs(shell) if not run.is_job]
        imported = list(dict.fromkeys(m for s in history.statements(shell) for m, _ in s.imports))
        modules = own_modules(is_own) if self.is_job or any(map(is_own, imported)) else []
        homes: dict[int, tuple[Any, recognising.Home | None]] = {}

        def home_of(value: Any) -> recognising.Home | None:
            if id(value) not in homes:
                homes[id(value)] = value, recognising.home_of(value, imported, is_own)
            return homes[id(value)][1]

        recorder = Recorder(self.ledger, home_of)
        read = functools.partial(_read, shell, recorder, {"__main__", *modules})
        for module in () if self.is_job else [m for m in modules if m not in self._modules]:
            self._modules.add(module)
            with recorder.within(importer=module):
                read(vars(sys.modules[module]), statements_in(source_of(module)), 0)
        # The last cell is still running, and is read again when it has ended.
        ended = [node for run in runs[:-1] for node in run.nodes]
        running = _until_submission(runs[-1].nodes if runs else [])
        first = sum(len(run.nodes) for run in runs[: self._position])
        read(shell.user_ns, [*ended, *running], first)
        self._position = len(runs) - 1


def _until_submission(nodes: list[ast.stmt]) -> Iterator[ast.stmt]:
    """Of a loop that submits jobs, the present round."""
    for node in nodes:
        is_block = isinstance(node, ast.For | ast.While | ast.With | ast.If | ast.Try)
        if (is_block or isinstance(node, ast.Expr)) and any(
            getattr(part, "value", None) == "remote_job" for part in ast.walk(node)
        ):
            yield from _until_submission(getattr(node, "body", []))
            return
        yield node


def _read(
    shell: Any,
    recorder: Recorder,
    modules: set[str],
    namespace: dict[str, Any],
    nodes: list[ast.stmt],
    first: int,
) -> None:
    """Scan the statements from `first` on. The others tell what a name held before."""
    stores: dict[str, list[int]] = {}
    for at, node in enumerate(nodes if first < len(nodes) else ()):
        for name in history.read_statement(node).binds:
            stores.setdefault(name, []).append(at)

    def frame_at(at: int) -> Frame:
        return Frame(shell, namespace, modules, functools.partial(earlier, at))

    def earlier(at: int, name: str) -> Lazy | None:
        """None if the name still holds what it did before the statement `at`."""
        places = stores.get(name, [])
        if not places or places[-1] < at:
            return None
        before = [place for place in places if place < at]
        return bound_by(before[-1]).get(name, UNKNOWN) if before else UNKNOWN

    @functools.cache
    def bound_by(at: int) -> dict[str, Lazy]:
        frame = frame_at(at)
        frame.bind(nodes[at])
        return frame.bound

    scanner = Scanner(recorder)
    for at in range(first, len(nodes)):
        recorder.start_statement()
        scanner.scan(nodes[at], frame_at(at))
