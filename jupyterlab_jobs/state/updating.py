"""In the kernel: bind a result's names and update its objects, each variable wholly or not at all.

Variables that share a changed object stand or fall together.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

from jupyterlab_jobs.blobs import BlobStore
from jupyterlab_jobs.state.diagnosis import describe_error
from jupyterlab_jobs.state.digests import Digester
from jupyterlab_jobs.state.patches import Patcher, snapshot
from jupyterlab_jobs.state.reader import Reader
from jupyterlab_jobs.state.restoring import restore
from jupyterlab_jobs.state.results import Change, Result
from jupyterlab_jobs.state.table import Table

_ABSENT = object()


@dataclass
class Outcome:
    keys: list[int] = field(default_factory=list)
    """Those of the objects and the memory that were updated."""
    held_back: set[str] = field(default_factory=set)
    errors: list[str] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)


class Updater:
    def __init__(
        self, shell: Any, reader: Reader, table: Table, store: BlobStore, input_ref: str
    ) -> None:
        """`reader` reads the result, and `table` has the notebook's objects that were sent."""
        self._shell = shell
        self._namespace = shell.user_ns
        self._reader = reader
        self._table = table
        self._input = (store, input_ref)
        self._patcher = Patcher(table, Digester(shell, shell.user_ns, table.numbers))
        self._outcome = Outcome()
        self._pending: list[Change] = []
        self._dropped: list[Change] = []
        self._force = False

    def take(
        self,
        changes: list[Change],
        names: Collection[str],
        bind: Callable[[str], None],
        *,
        force: bool,
    ) -> Outcome:
        """`bind` loads one of `names`. With `force`, a part that fails holds nothing back."""
        outcome = self._outcome
        self._pending, self._force = changes, force
        self._fail([(change, why) for change in changes for why in change.failures])
        self._dropped = []  # Nothing of these has been touched.
        self._each(lambda change: change.write_memory(self._reader))  # Loading may copy from it.
        earlier = {name: self._namespace.get(name, _ABSENT) for name in names}
        for name in names:
            if name not in outcome.held_back:
                bind(name)
        self._patch()
        self._restore([key for change in self._dropped for key in change.keys if key < 0])
        for name in outcome.held_back & earlier.keys():
            self._namespace[name] = earlier[name]
            if earlier[name] is _ABSENT:
                del self._namespace[name]
        outcome.notices += [
            f"A {kind} cannot be changed in place, so it was replaced by the job's. "
            "Something in the notebook, such as a tuple, still holds the old one."
            for kind in dict.fromkeys(self._patcher.swap_replaced())
        ]
        outcome.keys = [key for change in self._pending for key in change.keys]
        return outcome

    def _patch(self) -> None:
        load = self._reader.load
        self._each(lambda change: list(map(load, change.patches)))
        loaded = self._reader.values
        patches = [loaded[unit] for c in self._pending for unit in c.patches if unit in loaded]
        # Only updates run code that can fail.
        may_fail = not self._force and any(patch.updates for patch in patches)
        numbers = [number for patch in patches for number in patch.numbers] if may_fail else []
        undo = {number: snapshot(self._table.objects[number]) for number in numbers}
        failures = [
            (next(c for c in self._pending if number in c.keys), describe_error(cause))
            for number, cause in self._patcher.apply(*patches).items()
        ]
        self._fail(failures)
        touched = [key for change in self._dropped for key in change.keys if key in undo]
        self._patcher.forget(touched)
        for number in touched:
            if put_back := undo[number]:
                put_back()
        self._restore([number for number in touched if not undo[number]])

    def _each(self, step: Callable[[Change], object]) -> None:
        failures = []
        for change in self._pending:
            try:
                step(change)
            except Exception as error:
                failures.append((change, describe_error(error)))
        self._fail(failures)

    def _fail(self, failures: list[tuple[Change, str]]) -> None:
        """Report these changes, and drop them with all that would be half done without them."""
        outcome, result = self._outcome, Result(changes=self._pending)
        for change, why in failures:
            names = ", ".join(sorted(change.holders)) or "a module"
            message = f"A change to {names} did not return. {why}"
            if not self._force:
                held = result.entangled_with(change.holders)
                outcome.held_back |= held
                dropped = [c for c in self._pending if c is change or c.holders & held]
                self._dropped += dropped
                self._pending = [c for c in self._pending if not any(c is d for d in dropped)]
                message = f"{message.removesuffix('.')}. {_left_alone(held)}"
            if message not in outcome.errors:
                outcome.errors.append(message)

    def _restore(self, keys: list[int]) -> None:
        if not keys:
            return
        try:
            restore(self._shell, self._table, keys, *self._input)
        except Exception as error:
            names = ", ".join(sorted(self._outcome.held_back)) or "a module"
            self._outcome.errors.append(
                f"Putting {names} back failed too ({describe_error(error)}), so part of the job's "
                "change remains. Run again the cells that make these variables."
            )


def _left_alone(names: set[str]) -> str:
    listed = ", ".join(sorted(names)) or "that object"
    return (
        f"The notebook keeps {listed} as before the job. "
        "`%job pull --force` takes all that can return, and leaves out that part."
    )
