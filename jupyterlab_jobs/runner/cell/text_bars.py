"""Makes `tqdm.notebook` draw text bars, which are live in a job where widgets are not."""

from __future__ import annotations

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class _TextBars:
    """Finds and loads `tqdm.notebook`."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name == "tqdm.notebook" else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        text_bar: Any = importlib.import_module("tqdm.std").tqdm

        def start(self: Any, *args: Any, display: bool = True, **kwargs: Any) -> None:
            text_bar.__init__(self, *args, **kwargs)

        def trange(*args: int, **kwargs: Any) -> Any:
            return bar(range(*args), **kwargs)

        # Named as the real ones are, so that they travel back by those names.
        bar = type("tqdm_notebook", (text_bar,), {"__module__": module.__name__, "__init__": start})
        trange.__module__, trange.__qualname__ = module.__name__, "trange"
        vars(module).update(tqdm=bar, tqdm_notebook=bar, trange=trange, tnrange=trange)
        vars(module).update(IProgress=None, WARN_NOIPYW="")


def install() -> None:
    sys.meta_path.insert(0, _TextBars())
