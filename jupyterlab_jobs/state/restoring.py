"""In the kernel: put objects back as they were when a job was submitted."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from jupyterlab_jobs.blobs import BlobStore
from jupyterlab_jobs.state.baseline import CONTAINERS
from jupyterlab_jobs.state.digests import Digester, Shape
from jupyterlab_jobs.state.inputs import InputLoader
from jupyterlab_jobs.state.kinds.classes import attributes_of
from jupyterlab_jobs.state.kinds.dispatch import is_plain
from jupyterlab_jobs.state.parcel import Unpacker
from jupyterlab_jobs.state.patches import Patcher, describe
from jupyterlab_jobs.state.reader import Reader
from jupyterlab_jobs.state.table import Table
from jupyterlab_jobs.state.writer import Writer


def restore(
    shell: Any, table: Table, keys: Collection[int], store: BlobStore, input_ref: str
) -> None:
    """Load the input a second time, and patch the objects of `table` to match that copy."""
    namespace = shell.user_ns
    copy = InputLoader(shell, namespace, store, input_ref)
    for index in (~key for key in keys if key < 0):
        if segment := table.segments[index]:
            copy.reader.restore_segment(index, segment)
    numbers = sorted(key for key in keys if key >= 0)
    if not numbers:
        return
    for number in numbers:
        copy.reader.object(number)
    digester, of_copy = (Digester(shell, namespace, each.numbers) for each in (table, copy.table))

    def shapes_of(number: int) -> tuple[Shape, Shape | None]:
        obj = table.objects[number]
        broken = Shape(b"", b"", tuple(attributes_of(obj)), ())
        return digester.shape(obj) or broken, of_copy.shape(copy.table.objects[number])

    kinds = {type(copy.table.objects[number]) for number in numbers}
    simple = {*CONTAINERS, *filter(is_plain, kinds)}
    shapes = {n: shapes_of(n) for n in numbers if type(copy.table.objects[n]) not in simple}
    writer = Writer(shell, namespace, store, copy.table, work_root="")
    unit = writer.write(describe(numbers, copy.table, writer, shapes))
    writer.store_memory()
    reader = Reader(shell, namespace, Unpacker(store, writer.packer.close(None)), table.copy())
    patcher = Patcher(table, digester)
    for error in patcher.apply(reader.load(unit)).values():
        raise error
    patcher.swap_replaced()
