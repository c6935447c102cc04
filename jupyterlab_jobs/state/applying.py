"""In the kernel: bring a job's result into the notebook."""

from __future__ import annotations

import contextlib
from collections.abc import Collection
from importlib import import_module, invalidate_caches
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from jupyterlab_jobs.blobs import BlobStore
from jupyterlab_jobs.model.errors import InputError, unknown
from jupyterlab_jobs.state import history
from jupyterlab_jobs.state.diagnosis import describe_error, unloadable
from jupyterlab_jobs.state.hardware.expressions import best_device
from jupyterlab_jobs.state.hardware.following import Follower
from jupyterlab_jobs.state.hardware.planning import Planner
from jupyterlab_jobs.state.parcel import Unpacker
from jupyterlab_jobs.state.process import own_modules
from jupyterlab_jobs.state.process.adapters import register_adapter
from jupyterlab_jobs.state.process.imports import output_muted
from jupyterlab_jobs.state.process.loggers import reopen_log_files
from jupyterlab_jobs.state.process.settings import Settings
from jupyterlab_jobs.state.reader import Reader
from jupyterlab_jobs.state.rebuilding import Rebuilder
from jupyterlab_jobs.state.reports import Applied
from jupyterlab_jobs.state.results import Result
from jupyterlab_jobs.state.sending import Sent
from jupyterlab_jobs.state.table import Table, collector_paused
from jupyterlab_jobs.state.updating import Updater
from jupyterlab_jobs.state.user_code import is_users_module

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell

# For each shell, result and variable: the place in the history at which it was taken.
_TAKEN: WeakKeyDictionary[Any, dict[str, dict[str, int]]] = WeakKeyDictionary()


@collector_paused()
def apply(
    shell: InteractiveShell,
    result_ref: str,
    store: BlobStore,
    *,
    input_ref: str,
    sent: Sent | None,
    waited: bool,
    force: bool = False,
    names: Collection[str] | None = None,
) -> Applied:
    """`sent` is None in a kernel that did not submit the job.

    `waited` means that nothing has run since it was sent, and uses it up. Otherwise it must have
    been watched since then.
    """
    unpacker = Unpacker(store, result_ref)
    result: Result = unpacker.contents
    for name in set(names or ()).difference(result.names):
        if not result.names:
            raise InputError(f"The job changed no variables, so there is no {name!r} to pull.")
        raise InputError(unknown("result", name, result.names))
    taken = _TAKEN.setdefault(shell, {})
    is_first = result_ref not in taken
    application = _Application(shell, unpacker, names, (store, input_ref), force=force)
    invalidate_caches()  # The job may have written a module.
    with output_muted():
        if sent:
            application.update(sent, store, input_ref, waited=waited)
        else:
            application.rebuild(Rebuilder(shell, store, input_ref), taken.get(result_ref, {}))
        if names is None and (is_first or force or waited):
            application.restore_process(sent, waited=waited)
        applied = application.finish()
    now = dict.fromkeys(application.chosen, history.position(shell))
    taken.setdefault(result_ref, {}).update(now)
    history.remember_job_cell(shell, result.source)
    application.follow_hardware()
    return applied


class _Application:
    def __init__(
        self,
        shell: Any,
        unpacker: Unpacker,
        names: Collection[str] | None,
        source: tuple[BlobStore, str],
        *,
        force: bool,
    ) -> None:
        self._shell = shell
        self._namespace = shell.user_ns
        self._unpacker = unpacker
        self._source = source
        self._result: Result = unpacker.contents
        self._whole = names is None
        self._force = force
        self._applied = Applied()
        self.chosen = [name for name in self._result.names if names is None or name in names]

    def update(self, sent: Sent, store: BlobStore, input_ref: str, *, waited: bool) -> None:
        tracker, result = sent.tracker, self._result
        self._open(tracker.table)
        if waited:
            self._take(set())
            return
        conflicts, clashing = tracker.conflicts(result, self._reader)
        self._choose(conflicts)
        forced = conflicts.intersection(self.chosen)
        tracker.rewind(
            result, self.chosen, forced, whole=self._whole, store=store, input_ref=input_ref
        )
        if forced:  # Without what was merged into it.
            self._open(tracker.table)
        keys = self._take(set() if self._force else clashing)
        tracker.note_applied(keys, self.chosen)

    def rebuild(self, rebuilder: Rebuilder, taken: dict[str, int]) -> None:
        conflicts = rebuilder.conflicts(self._result).difference(taken)
        present = (
            [] if self._force else [n for n in self.chosen if n in taken and n in self._namespace]
        )
        for name in present:
            since = history.statements(self._shell, taken[name], of_jobs=False)
            if name in history.possibly_changed(since, self._namespace):
                conflicts.add(name)
        self._choose(conflicts)
        # Taking these again would only cut them off from the variables that refer to them.
        self._applied.loaded += [name for name in self.chosen if name in present]
        self.chosen = [name for name in self.chosen if name not in present]
        rebuilder.rebuild(self._result, self.chosen, whole=self._whole and not taken)
        self._applied.notices += rebuilder.notices
        self._open(rebuilder.table)
        self._take(set())

    def _open(self, table: Table) -> None:
        self._reader = Reader(self._shell, self._namespace, self._unpacker, table.copy())
        self._updater = Updater(self._shell, self._reader, table, *self._source)

    def _choose(self, conflicts: set[str]) -> None:
        if not self._force:
            held_back = self._result.entangled_with(conflicts)
            self._applied.skipped = [name for name in self.chosen if name in held_back]
            self.chosen = [name for name in self.chosen if name not in held_back]

    def _take(self, untouchable: set[int]) -> list[int]:
        """Bind the chosen names and update their objects. Returns the keys of what was updated."""
        result, applied, chosen = self._result, self._applied, set(self.chosen)
        changes = [
            change
            for change in result.changes
            if change.holders & chosen
            or (self._whole and not change.holders and untouchable.isdisjoint(change.keys))
        ]
        bound = list(filter(chosen.__contains__, result.bound))
        outcome = self._updater.take(changes, bound, self._bind, force=self._force)
        applied.errors += outcome.errors
        applied.notices += outcome.notices
        chosen -= outcome.held_back
        self.chosen = [name for name in self.chosen if name in chosen]
        for name in filter(chosen.__contains__, result.lost):
            self._remove(name, result.lost[name])
        for name in filter(chosen.__contains__, result.deleted):
            self._namespace.pop(name, None)
            applied.deleted.append(name)
        applied.loaded += [name for name in self.chosen if name in self._namespace]
        return outcome.keys

    def _bind(self, name: str) -> None:
        try:
            self._namespace[name] = self._reader.load(self._result.bound[name])
        except Exception as error:
            self._remove(name, str(unloadable(name, error)))

    def _remove(self, name: str, notice: str) -> None:
        if name in self._namespace and notice:
            notice += f" The earlier {name} was removed from the notebook."
        self._namespace.pop(name, None)
        if notice:
            self._applied.notices.append(notice)

    def restore_process(self, sent: Sent | None, *, waited: bool) -> None:
        result, notices = self._result, self._applied.notices
        guarded = sent.tracker if sent and not (waited or self._force) else None
        for module in result.imports:
            try:
                import_module(module)
            except Exception as error:
                notices.append(
                    f"{module} was imported in the job but not here: {describe_error(error)}"
                )
        edited = guarded.edited_attributes() if guarded else set()
        for attribute in result.attributes:
            try:
                if attribute.place in edited:
                    self._applied.skipped.append(str(attribute.place))
                else:
                    own_modules.restore(attribute, self._reader)
            except Exception as error:
                self._applied.errors.append(str(unloadable(str(attribute.place), error)))
        for unit in result.adapters:
            try:
                register_adapter(self._reader.load(unit))
            except Exception as error:
                notices.append(str(unloadable("An adapter", error)))
        keep = guarded.settings.changed().keys() if guarded else set()
        Settings(self._shell, is_users_module, notices.append).restore(
            result.settings, self._reader, keep
        )
        reopen_log_files()

    def follow_hardware(self) -> None:
        """Devices that the job chose for its machine are chosen again for this one."""
        try:
            plan = Planner(self._shell, is_users_module).devices_of(self._applied.loaded)
            if plan.placements and self._result.device in (None, best_device()):
                plan.placements = []
            Follower(self._shell).follow(plan, self._reader.table.objects, is_back=True)
        except Exception as error:
            self._applied.notices.append(
                f"The results are still set up for the job's hardware: {describe_error(error)}"
            )

    def finish(self) -> Applied:
        applied, result = self._applied, self._result
        if result.value is not None and self._whole:
            with contextlib.suppress(Exception):
                applied.value = self._reader.load(result.value)
        applied.notices += [*result.notices, *self._reader.notices]
        return applied
