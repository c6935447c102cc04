"""Gives the processes that a job spawns the notebook's functions and classes.

A spawned process imports its parent's main script. A cell has none, so one is written for it.
"""

from __future__ import annotations

import itertools
import sys
import types
from pathlib import Path
from typing import Any

from jupyterlab_jobs.blobs import BlobStore
from jupyterlab_jobs.state.codec.table import ObjectTable
from jupyterlab_jobs.state.codec.variables import VariableWriter, definitions_first
from jupyterlab_jobs.state.codec.writer import ObjectWriter
from jupyterlab_jobs.state.contents import InputLoader, NotebookInfo, StoredInput, write_needed
from jupyterlab_jobs.state.imports import when_imported
from jupyterlab_jobs.state.introspection import attributes_of
from jupyterlab_jobs.state.session import PythonSession
from jupyterlab_jobs.state.unsent import Placeholder

_SCRIPT = """\
import sys
sys.path.append({package_folder!r})
from {module} import load_main
load_main(globals(), {folder!r}, {ref!r})
"""


def support_spawning(session: PythonSession, scratch: Path) -> None:
    """Make `multiprocessing` write a main script each time that it spawns a process."""
    serial = itertools.count()

    def write_script() -> str:
        folder = scratch / "workers"
        text = _SCRIPT.format(
            package_folder=str(Path(__file__).parents[3]),
            module=__name__,
            folder=str(folder),
            ref=_store_for_worker(session, BlobStore(folder)),
        )
        script = folder / f"main_{next(serial)}.py"
        script.write_text(text, encoding="utf-8")
        return str(script)

    def install() -> None:
        spawn: Any = sys.modules["multiprocessing.spawn"]
        prepare = spawn.get_preparation_data
        spawn.get_preparation_data = lambda name: {
            **{key: value for key, value in prepare(name).items() if key != "init_main_from_name"},
            "init_main_from_path": write_script(),
        }

    when_imported("multiprocessing.spawn", install)


def _is_notebook_code(value: Any) -> bool:
    if type(value) is Placeholder:
        return False
    if issubclass(type(value), type | types.FunctionType):
        return bool(value.__module__ == "__main__")
    return bool(attributes_of(value).get("__module__") == "__main__")


def load_main(namespace: dict[str, Any], folder: str, ref: str) -> None:
    """In a spawned process: load the stored definitions into its main script's globals."""
    namespace["__name__"] = "__main__"  # So that what the worker returns is found in the job.
    session, path = PythonSession(namespace), Path(folder)
    InputLoader(session, BlobStore(path), ref, source_folder=path).load_all()


def _store_for_worker(session: PythonSession, store: BlobStore) -> str:
    """Store the notebook's definitions, with all that they need."""
    writer = ObjectWriter(session, store, ObjectTable())
    names = [name for name, value in list(session.namespace.items()) if _is_notebook_code(value)]
    unsent = {name for name, value in list(session.namespace.items()) if type(value) is Placeholder}
    variables = VariableWriter(writer, follow_code=True, skip=unsent)
    for name in definitions_first(names, session.namespace):
        variables.want(name, "defined in the notebook")
    contents = StoredInput()
    write_needed(variables, contents)
    writer.store_memory()
    return writer.archive.close((contents, NotebookInfo()))
