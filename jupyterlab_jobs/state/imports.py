"""Runs actions when a module is first imported, so that none is imported only to set it up."""

from __future__ import annotations

import contextlib
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from importlib import import_module
from importlib.machinery import ModuleSpec
from typing import Any

from jupyterlab_jobs.state.introspection import attributes_of


class _ImportWatcher:
    """An import finder that wraps the loaders of the modules that are waited for."""

    def __init__(self) -> None:
        self.waiting: dict[str, list[Callable[[], object]]] = {}

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self.waiting:
            return None
        others = (finder for finder in sys.meta_path if finder is not self)
        specs = (f.find_spec(name, path, target) for f in others if hasattr(f, "find_spec"))
        spec = next(filter(None, specs), None)
        if spec and hasattr(spec.loader, "exec_module"):
            spec.loader = _ReportingLoader(spec.loader, name)  # type: ignore[assignment]
        return spec


class _ReportingLoader:
    """Loads a module by its real loader, and then runs the waiting actions."""

    def __init__(self, loader: Any, name: str) -> None:
        self._loader, self._name = loader, name

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        for action in _WATCHER.waiting.pop(self._name, ()):
            action()


_WATCHER = _ImportWatcher()


def when_imported(module: str | None, action: Callable[[], object]) -> None:
    """Run `action` now if the module is imported or None, else right after its import."""
    if module is None or module in sys.modules:
        action()
        return
    _WATCHER.waiting.setdefault(module, []).append(action)
    if _WATCHER not in sys.meta_path:
        sys.meta_path.insert(0, _WATCHER)


def submodules_named(chains: Iterable[str], namespace: dict[str, Any]) -> set[str]:
    """The imported submodules that dotted names lead through, as `xml.etree.X` does."""
    found = set()
    for chain in chains:
        root, *steps = chain.split(".")
        start = namespace.get(root, sys.modules.get(root))
        if not issubclass(type(start), types.ModuleType):
            continue
        name = str(attributes_of(start).get("__name__"))
        for step in steps:
            name = f"{name}.{step}"
            if name not in sys.modules:
                break
            found.add(name)
    return found


def extended_packages(module: str) -> set[str]:
    """The packages that importing `module` may add something to."""
    values = list(attributes_of(sys.modules[module]).values())
    used = [attributes_of(v).get("__name__", "") for v in values if type(v) is types.ModuleType]
    packages = {name.partition(".")[0] for name in (*used, module.rpartition(".")[2])}
    # Nearly everything uses these, and next to nothing extends them.
    packages -= {"numpy", "IPython", *sys.stdlib_module_names}
    packages.add(module.partition(".")[0])
    return {name for name in packages if name in sys.modules and name != module}


def import_after(pairs: Iterable[tuple[str, str]]) -> None:
    """For each pair of a package and a module, import the module once the package is imported."""
    for package, module in pairs:
        when_imported(package, partial(import_quietly, module))


def import_quietly(module: str) -> None:
    """Import without output or errors. Code that needs the module reports a failure itself."""
    with contextlib.suppress(Exception), output_muted():
        import_module(module)


@contextlib.contextmanager
def output_muted() -> Iterator[None]:
    """Drop what is printed, such as an import's banner that the other side has shown.

    The stream stays the same object, since a module may keep it, or its `write`, for a logger.
    """
    attributes = attributes_of(sys.stdout)
    shadowed = attributes.get("write")
    write, is_muted = sys.stdout.write, True
    attributes["write"] = lambda text: len(text) if is_muted else write(text)
    try:
        yield
    finally:
        is_muted = False
        attributes.pop("write", None)
        if shadowed:
            attributes["write"] = shadowed
