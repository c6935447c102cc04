"""Finds the user's own modules that a job needs, what those import, and the files they name."""

from __future__ import annotations

import importlib.util
import os
import site
import sys
import sysconfig
from collections.abc import Collection, Iterable
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType

from jupyterlab_jobs.capture.analysis.source import Source, is_edited_since_import, read_source
from jupyterlab_jobs.capture.inputs.files import Files
from jupyterlab_jobs.capture.inputs.paths import add_named, upward_folders
from jupyterlab_jobs.model.spec import ImportPath

_US = __name__.partition(".")[0]


@cache
def _installed_roots() -> tuple[str, ...]:
    keys = ("stdlib", "platstdlib", "purelib", "platlib")
    roots = (*map(sysconfig.get_path, keys), *site.getsitepackages(), site.getusersitepackages())
    return tuple({f"{form}/" for root in roots for form in (root, os.path.realpath(root))})


@cache
def _holds_own_code(folder: str) -> bool:
    """Whether a folder of top-level modules is the user's, and not part of the environment."""
    path = Path(folder)
    if f"{folder}/".startswith(_installed_roots()) or {"site-packages", "dist-packages"} & set(
        path.parts
    ):
        return False
    if path.suffix == ".zip" and path.name.startswith("python"):
        return False
    return path == Path.cwd() or not any(path.glob("*.dist-info"))


def _own_places(spec: ModuleSpec | None) -> list[Path]:
    """A top-level module's file, or its package's folders."""
    if spec is None or spec.name in (_US, "__main__"):
        return []
    file = [spec.origin] if spec.origin and spec.has_location else []
    places = map(os.path.abspath, spec.submodule_search_locations or file)
    return [Path(place) for place in places if _holds_own_code(os.path.dirname(place))]  # noqa: PTH120


def is_own_module(module: ModuleType) -> bool:
    top = sys.modules.get(str(vars(module).get("__name__")).partition(".")[0])
    return top is not None and bool(_own_places(vars(top).get("__spec__")))


class Modules:
    """With `search`, modules are looked for there. Otherwise, as this process would import them."""

    def __init__(self, files: Files, search: list[Path] | None = None) -> None:
        self._files = files
        self._search = search
        self._more_roots: dict[Path, None] = {}
        self._scanned: set[tuple[Path, Path | None]] = set()
        self._looked_up: set[tuple[str, Path | None]] = set()
        self.strings: set[str] = set()  # all that the followed code holds
        self.foreign: set[str] = set()  # what it imports that is not the user's own
        self.shell_words: set[str] = set()  # of the shell scripts among it
        self._own: dict[str, list[Path]] = {}
        self._importable_here: dict[str, list[Path]] = {}
        importlib.invalidate_caches()

    def follow(
        self,
        imports: Iterable[str],
        strings: Collection[str],
        why: str,
        bases: Collection[Path] = (),
    ) -> None:
        """Choose what some code imports and names, and so on through the code that this brings.

        Its strings may be relative to `bases`, as well as to the job's folder.
        """
        pending: list[tuple[Source, str, Collection[Path], Path | None]]
        pending = [(Source(set(imports), set(strings)), why, bases, None)]
        while pending:
            source, why, bases, main = pending.pop()
            self.strings |= source.strings
            named = add_named(self._files, source.strings, f"named {why}", bases)
            # A script that is named may be run, and then imports from its own folder first.
            scripts: dict[Path, Path | None] = {
                path: path.parent for path in named if path.suffix in (".py", ".sh")
            }
            # The code may also put a folder that it names on sys.path.
            self._more_roots |= dict.fromkeys(
                (*upward_folders(self._files, source.strings), *filter(Path.is_dir, named))
            )
            reasons = dict.fromkeys(self._loaded_by_name(source.strings), "named")
            reasons |= {name.partition(".")[0]: "imported" for name in sorted(source.imports)}
            for name, reason in reasons.items():
                scripts |= dict.fromkeys(self._add(name, f"{reason} {why}", main), main)
            self.foreign |= {m for m in source.imports if not self._own.get(m.partition(".")[0])}
            for script, folder in scripts.items():
                if (script, folder) not in self._scanned:
                    self._scanned.add((script, folder))
                    source = read_source(script)
                    self.shell_words |= source.strings if script.suffix == ".sh" else set()
                    self._files.note_code("\n".join(source.strings))
                    beside = script.parents[:3] if source.knows_its_place else ()
                    pending.append((source, f"in {self._files.shown(script)}", beside, folder))

    @property
    def own(self) -> dict[str, list[Path]]:
        """The user's modules that were chosen, with their places."""
        return {name: places for name, places in self._own.items() if places}

    def import_paths(self) -> list[ImportPath]:
        """This process's `sys.path`, then the places that editable installs add by other means."""
        entries = [str(entry) for entry in sys.path]
        reachable = {os.path.abspath(entry) for entry in entries}  # noqa: PTH100
        roots = {str(place.parent) for places in self._importable_here.values() for place in places}
        entries += sorted(roots - reachable)
        paths = [ImportPath(entry, is_frozen(entry)) for entry in entries]
        mirrored = (each.path for each in paths if each.frozen or not each.path.startswith("/"))
        self._files.searched.update(filter(Path.is_dir, map(self._files.absolute, mirrored)))
        return paths

    def edit_warnings(self) -> list[str]:
        """The job imports a module's file, while the notebook runs what it imported earlier."""
        import psutil

        started = psutil.Process().create_time() - 1
        return [
            f"{name} was edited after it was imported. The job runs its functions as they are now, "
            f"and the notebook the older ones, until you run importlib.reload({name})."
            for name, module in list(sys.modules.items())
            if self._importable_here.get(name.partition(".")[0])
            and is_edited_since_import(module, started)
        ]

    def _add(self, name: str, why: str, main: Path | None) -> list[Path]:
        """Choose a module, as imported by a script in the folder `main`. Returns its sources."""
        if (name, main) in self._looked_up or not name.isidentifier():
            return []
        self._looked_up.add((name, main))
        spec = PathFinder.find_spec(name, [str(main)]) if main else None
        if not (spec and spec.origin) and self._search is None and (usual := _usual_spec(name)):
            spec, self._importable_here[name] = usual, _own_places(usual)
        roots = list(map(str, (*(self._search or ()), *self._more_roots)))
        places = _own_places(spec or PathFinder.find_spec(name, roots))
        self._own.setdefault(name, []).extend(places)
        for place in places:
            self._files.add(place, why, is_module=True)
        return [
            file
            for place in places
            for file in self._files.chosen_in(place)
            if file.suffix == ".py"
        ]

    def _loaded_by_name(self, strings: Collection[str]) -> list[str]:
        """Strings that `import_module`, `python -m` or a configuration could load from here."""
        folder = self._files.folder
        words = {text.partition(".")[0].partition(":")[0] for text in strings}
        return sorted(
            word
            for word in filter(str.isidentifier, words)
            if any(os.path.isfile(f"{folder}/{word}{end}") for end in (".py", "/__init__.py"))  # noqa: PTH113
        )


def _usual_spec(name: str) -> ModuleSpec | None:
    if name in sys.modules:
        return getattr(sys.modules[name], "__spec__", None)
    return importlib.util.find_spec(name)


def is_frozen(entry: str) -> bool:
    """A relative entry needs no change, since the job's folder mirrors this one."""
    return (
        entry.startswith("/") and Path(entry).is_dir() and _holds_own_code(os.path.normpath(entry))
    )
