"""Lets a command's Python import `jupyterlab_jobs.report`, even if the package is not installed.

The runner copies this file to PYTHONPATH as `jupyterlab_jobs.py`. It loads the installed package if
there is one, and otherwise the runner's own copy, which is linked beside it.
"""

import os
import sys
from importlib.machinery import PathFinder
from importlib.util import module_from_spec

_here = os.path.dirname(__file__)  # noqa: PTH120
_spec = PathFinder.find_spec(__name__, [*(p for p in sys.path if p != _here), f"{_here}/runner"])
assert _spec
assert _spec.loader
sys.modules[__name__] = _module = module_from_spec(_spec)
_spec.loader.exec_module(_module)
