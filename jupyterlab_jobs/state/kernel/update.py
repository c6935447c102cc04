"""Binds a result's names and updates its objects, each variable wholly or not at all.

Variables that share a changed object succeed or fail together.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from jupyterlab_jobs.blobs import BlobStore
from jupyterlab_jobs.state.codec.archive import ArchiveReader
from jupyterlab_jobs.state.codec.diagnosis import describe_error
from jupyterlab_jobs.state.codec.digests import Digester, ShallowDigest
from jupyterlab_jobs.state.codec.patches import Patcher, make_patch, make_undo
from jupyterlab_jobs.state.codec.reader import ObjectReader
from jupyterlab_jobs.state.codec.table import ObjectTable
from jupyterlab_jobs.state.codec.writer import ObjectWriter
from jupyterlab_jobs.state.contents import ChangeGroup, InputLoader, StoredResult
from jupyterlab_jobs.state.introspection import ABSENT, CONTAINERS, attributes_of
from jupyterlab_jobs.state.kinds.registry import is_plain
from jupyterlab_jobs.state.session import PythonSession

RestoreKeys = Callable[[Collection[int]], None]
"""`restore_to_input`, with all but its keys given."""


@dataclass
class UpdateOutcome:
    """What was updated, and which variables were left as they were because a part failed."""

    keys: list[int] = field(default_factory=list)
    """The keys of the objects and the memory that were updated."""
    held_back: set[str] = field(default_factory=set)
    errors: list[str] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)


class ObjectUpdater:
    """Applies groups of changes, and rolls back those of which a part fails."""

    def __init__(
        self,
        session: PythonSession,
        reader: ObjectReader,
        table: ObjectTable,
        restore: RestoreKeys,
        *,
        force: bool,
    ) -> None:
        """`table` has the notebook's objects that were sent. `force` rolls nothing back."""
        self._namespace = session.namespace
        self._reader = reader
        self._table = table
        self._restore_keys = restore
        self._patcher = Patcher(session, table)
        self._outcome = UpdateOutcome()
        self._pending: list[ChangeGroup] = []
        self._dropped: list[ChangeGroup] = []
        self._force = force

    def apply(
        self, changes: list[ChangeGroup], names: Collection[str], bind: Callable[[str], None]
    ) -> UpdateOutcome:
        """Apply `changes`, and call `bind` for `names`."""
        outcome, self._pending = self._outcome, changes
        self._fail([(change, why) for change in changes for why in change.failures])
        self._dropped = []  # These were never applied, so they need no rollback.
        # Memory goes first, since loading a variable may copy from it.
        self._run_step(lambda change: change.write_memory(self._reader))
        earlier = {name: self._namespace.get(name, ABSENT) for name in names}
        for name in names:
            if name not in outcome.held_back:
                bind(name)
        self._patch()
        self._restore([key for change in self._dropped for key in change.keys if key < 0])
        for name in outcome.held_back & earlier.keys():
            self._namespace[name] = earlier[name]
            if earlier[name] is ABSENT:
                del self._namespace[name]
        outcome.notices += [
            f"A {kind} cannot be changed in place, so it was replaced by the job's. "
            "Something in the notebook, such as a tuple, still holds the old one."
            for kind in dict.fromkeys(self._patcher.swap_replaced(self._namespace))
        ]
        outcome.keys = [key for change in self._pending for key in change.keys]
        return outcome

    def _patch(self) -> None:
        load = self._reader.load
        self._run_step(lambda change: list(map(load, change.patches)))
        loaded = self._reader.values
        patches = [loaded[unit] for c in self._pending for unit in c.patches if unit in loaded]
        # Only updates run code that can fail.
        may_fail = not self._force and any(patch.updates for patch in patches)
        numbers = [number for patch in patches for number in patch.numbers] if may_fail else []
        undos = {number: make_undo(self._table.objects[number]) for number in numbers}
        failures = [
            (next(c for c in self._pending if number in c.keys), describe_error(cause))
            for number, cause in self._patcher.apply(*patches).items()
        ]
        self._fail(failures)
        touched = [key for change in self._dropped for key in change.keys if key in undos]
        self._patcher.forget(touched)
        for number in touched:
            if undo_change := undos[number]:
                undo_change()
        self._restore([number for number in touched if not undos[number]])

    def _run_step(self, step: Callable[[ChangeGroup], object]) -> None:
        """Call `step` for each pending group, and drop those for which it raises."""
        failures = []
        for change in self._pending:
            try:
                step(change)
            except Exception as error:
                failures.append((change, describe_error(error)))
        self._fail(failures)

    def _fail(self, failures: list[tuple[ChangeGroup, str]]) -> None:
        """Report these groups, and drop them with all that share a variable with them."""
        outcome, result = self._outcome, StoredResult(changes=self._pending)
        for change, why in failures:
            names = ", ".join(sorted(change.holders)) or "a module"
            message = f"A change to {names} did not return. {why}"
            if not self._force:
                held = result.sharing_changes_with(change.holders)
                outcome.held_back |= held
                dropped = [c for c in self._pending if c is change or c.holders & held]
                self._dropped += dropped
                self._pending = [c for c in self._pending if not any(c is d for d in dropped)]
                message = f"{message.removesuffix('.')}. {_unchanged_notice(held)}"
            if message not in outcome.errors:
                outcome.errors.append(message)

    def _restore(self, keys: list[int]) -> None:
        if not keys:
            return
        try:
            self._restore_keys(keys)
        except Exception as error:
            names = ", ".join(sorted(self._outcome.held_back)) or "a module"
            self._outcome.errors.append(
                f"Putting {names} back failed too ({describe_error(error)}), so part of the job's "
                "change remains. Run again the cells that make these variables."
            )


def _unchanged_notice(names: set[str]) -> str:
    listed = ", ".join(sorted(names)) or "that object"
    return (
        f"The notebook keeps {listed} as before the job. "
        "`%job pull --force` takes all that can return, and leaves out that part."
    )


def restore_to_input(
    session: PythonSession,
    store: BlobStore,
    input_ref: str,
    table: ObjectTable,
    keys: Collection[int],
) -> None:
    """Put objects back as they were submitted, by patching them from the stored input."""
    copy = InputLoader(session, store, input_ref)
    for index in (~key for key in keys if key < 0):
        if segment := table.segments[index]:
            copy.reader.restore_segment(index, segment)
    numbers = sorted(key for key in keys if key >= 0)
    if not numbers:
        return
    for number in numbers:
        copy.reader.object(number)
    digester, of_copy = (Digester(session, each.numbers) for each in (table, copy.table))

    def digests_of(number: int) -> tuple[ShallowDigest, ShallowDigest | None]:
        obj = table.objects[number]
        broken = ShallowDigest(b"", b"", tuple(attributes_of(obj)), ())
        now = digester.shallow_digest(obj) or broken
        return now, of_copy.shallow_digest(copy.table.objects[number])

    kinds = {type(copy.table.objects[number]) for number in numbers}
    simple = {*CONTAINERS, *filter(is_plain, kinds)}
    shallow = {n: digests_of(n) for n in numbers if type(copy.table.objects[n]) not in simple}
    writer = ObjectWriter(session, store, copy.table, work_root="")
    unit = writer.write(make_patch(numbers, copy.table, writer, shallow))
    writer.store_memory()
    reader = ObjectReader(session, ArchiveReader(store, writer.archive.close(None)), table.copy())
    patcher = Patcher(session, table)
    for error in patcher.apply(reader.load(unit)).values():
        raise error
    patcher.swap_replaced(session.namespace)
