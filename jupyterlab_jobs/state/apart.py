"""In the kernel: one variable of a job's result, or its value, with the notebook left untouched."""

from __future__ import annotations

import contextlib
from typing import Any

from jupyterlab_jobs.blobs import BlobStore
from jupyterlab_jobs.model.errors import InputError, StateError, unknown
from jupyterlab_jobs.state.diagnosis import unloadable
from jupyterlab_jobs.state.digests import Digester
from jupyterlab_jobs.state.parcel import Unpacker
from jupyterlab_jobs.state.patches import Patcher
from jupyterlab_jobs.state.process.imports import output_muted
from jupyterlab_jobs.state.reader import Reader
from jupyterlab_jobs.state.rebuilding import Rebuilder
from jupyterlab_jobs.state.results import Result
from jupyterlab_jobs.state.table import collector_paused

_LIGHT_BYTES = 1 << 16


def load_input(shell: Any, store: BlobStore, input_ref: str, name: str) -> Any:
    rebuilder = Rebuilder(shell, store, input_ref)
    rebuilder.adopt_definitions(())
    with output_muted():
        return rebuilder.copy_of(name)


def has_light_value(store: BlobStore, result_ref: str) -> bool:
    """Whether its value is small, and is made of nothing else."""
    unpacker = Unpacker(store, result_ref)
    if (index := unpacker.contents.value) is None:
        return True
    unit = unpacker.parcel.units[index]
    sizes = (unpacker.parcel.spans[span].size for span in unit.spans)
    return not unit.borrowed and unit.size + sum(sizes) <= _LIGHT_BYTES


@collector_paused()
def load_apart(
    shell: Any, store: BlobStore, input_ref: str, result_ref: str, name: str | None
) -> Any:
    """None names the value. What it shares with the job's inputs is a copy, as the job left it."""
    unpacker = Unpacker(store, result_ref)
    result: Result = unpacker.contents
    if name in result.lost:
        raise StateError(result.lost[name] or f"{name} could not be saved.")
    if name is None and result.value is None:
        return None
    index = result.value if name is None else result.bound.get(name)
    rebuilder = Rebuilder(shell, store, input_ref)
    if index is None and (name not in rebuilder.names or name in result.deleted):
        raise InputError(unknown("variable", name or "", [*result.bound, *rebuilder.names]))
    changes = [change for change in result.changes if change.holders]
    rebuilder.adopt_definitions({key for change in changes for key in change.keys})
    with output_muted():
        if index is not None:
            with contextlib.suppress(Exception):  # It needs an input, and those may be large.
                return Reader(shell, shell.user_ns, unpacker, rebuilder.table.copy()).load(index)
        try:
            return _with_inputs(shell, rebuilder, unpacker, name, index)
        except Exception as error:
            raise StateError(str(unloadable(name or "The trial's value", error))) from None


def _with_inputs(
    shell: Any, rebuilder: Rebuilder, unpacker: Unpacker, name: str | None, index: int | None
) -> Any:
    for each in rebuilder.names:
        with contextlib.suppress(Exception):  # Whatever needs it says so.
            rebuilder.copy_of(each)
    table, namespace = rebuilder.table, shell.user_ns
    reader = Reader(shell, namespace, unpacker, table.copy())
    changes = [change for change in unpacker.contents.changes if change.holders]
    for change in changes:
        if change.failures and (name is None or name in change.holders):
            raise StateError(change.failures[0])
        change.write_memory(reader)
    holder = {"it": rebuilder.copy_of(name or "") if index is None else reader.load(index)}
    patcher = Patcher(table, Digester(shell, holder, table.numbers))
    for cause in patcher.apply(
        *(reader.load(unit) for c in changes for unit in c.patches)
    ).values():
        raise cause
    patcher.swap_replaced()
    return holder["it"]
