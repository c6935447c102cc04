"""What the other fronts print on stderr reaches a program as a warning."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable

Tell = Callable[[str], None]


class JobsWarning(UserWarning):
    """A job will not do, or did not do, quite what was asked."""


def warn(notice: str) -> None:
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("jupyterlab_jobs."):
        frame = frame.f_back
    # With no registry, a notice that holds for a second job is shown a second time.
    module = frame.f_globals.get("__name__", "<unknown>")
    warnings.warn_explicit(notice, JobsWarning, frame.f_code.co_filename, frame.f_lineno, module)
