"""One worker of a job: sets its node up, runs the launcher there, and does as the captain says."""

from __future__ import annotations

import math
import os
import shlex
import signal
import subprocess
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from jupyterlab_jobs.blobs import CHUNK_SIZE, BlobStore
from jupyterlab_jobs.blobs.trees import put_tree
from jupyterlab_jobs.environments.launchers import check_script
from jupyterlab_jobs.model import events
from jupyterlab_jobs.model.distributed import MAX_RANKS
from jupyterlab_jobs.model.errors import JobsError
from jupyterlab_jobs.model.job import Reason
from jupyterlab_jobs.runner import gpus, ports
from jupyterlab_jobs.runner.contact import Stop
from jupyterlab_jobs.runner.errands import JobErrands, StoppedError
from jupyterlab_jobs.runner.journal import stderr_tail
from jupyterlab_jobs.runner.meter import Meter
from jupyterlab_jobs.runner.piping import Poller, Streams
from jupyterlab_jobs.runner.processes import ProcessTree, reaped
from jupyterlab_jobs.runner.program import PROCESSES_LEFT
from jupyterlab_jobs.runner.reports import Tail
from jupyterlab_jobs.runner.surroundings import Surroundings
from jupyterlab_jobs.runner.team import launchers
from jupyterlab_jobs.runner.team.launchers import Launcher, Seat
from jupyterlab_jobs.runner.team.link import Link, Message
from jupyterlab_jobs.runner.team.order import Lineup, Order
from jupyterlab_jobs.runner.team.ranks import Ranks, forward_reports
from jupyterlab_jobs.runner.team.spark import Spark
from jupyterlab_jobs.runner.unsent.access import NOT_INTERCEPTED, lay_out, refusal
from jupyterlab_jobs.runner.unsent.guard import Guard
from jupyterlab_jobs.runner.workspace import Workspace
from jupyterlab_jobs.storage.layout import Home, JobFolder
from jupyterlab_jobs.storage.records import from_json

MARK = "JUPYTERLAB_JOBS_WORKER"

_LAUNCHERS: dict[str, type[Launcher]] = {
    "torchrun": launchers.Torchrun,
    "elastic": launchers.Elastic,
    "mpi": launchers.Mpi,
    "spark": Spark,
    "plain": Launcher,
}
_STEP_SECONDS = 0.05
_REPORT_SECONDS = 0.25
_MOST_IN_A_BATCH = 200
_LINGER_SECONDS = 1.0
_TIDY_SECONDS = 2.0  # for a launcher to remove its files
# Ray sets these for each of its processes.
_RAYS_OWN = ("RAY_", "CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS", "PYTHONPATH")


class _Uplink:
    """The captain, as a log and as the source of stops. While we set up, any word is a stop."""

    due_at = math.inf

    def __init__(self, link: Link) -> None:
        self._link = link
        self.signals = link.fileno()

    def system(self, message: str) -> None:
        self._link.send("line", stream=events.SYSTEM, text=message)

    def warn(self, message: str) -> None:
        self._link.send("line", stream=events.STDERR, text=message)

    def reading(self, kind: str, **keys: Any) -> None:
        self._link.send("sample", **keys)

    def ring(self, what: bytes) -> None:
        """The job is shown as waiting for its workers all the while."""

    def keep(self) -> Stop | None:
        return None

    def read_signals(self) -> Stop | None:
        return Stop(Reason.KILLED, force=True)


class Worker:
    def __init__(
        self, link: Link, order: Order, index: int, folder: JobFolder, entrance: str | None
    ) -> None:
        """`entrance` is where a guest leaves the script that starts the job's Python."""
        self._link, self._order, self._index, self._folder = link, order, index, folder
        self._entrance = entrance
        self._uplink = _Uplink(link)
        self._store = BlobStore(Home.at(order.launch.home).blobs)
        self._launcher = _LAUNCHERS[order.team.launcher]()
        self._tree = ProcessTree(folder.root.name, MARK)
        errands = JobErrands(folder, self._uplink, self._uplink)
        self._surroundings = Surroundings(folder, order.launch, order.spec, order.private, errands)
        self._is_apart = not Path(order.sign).exists()
        root = folder.work if self._is_apart else Path(order.root)
        self._workspace = Workspace(root, order.spec, self._store, folder.scratch)
        self._poller = Poller()
        self._streams = Streams(self._poller, self._on_launcher_output)
        self._children: list[subprocess.Popen[bytes]] = []
        self._said = self._unfinished = b""
        self._is_orderly = False
        self._ends_at: float | None = None  # once the captain has called the end

    @property
    def holds_the_only_copy(self) -> bool:
        return not self._workspace.saved_whole

    def run(self) -> None:
        self._tree.adopt_orphans()
        try:
            self._set_up()
        except StoppedError:
            return
        except (JobsError, OSError) as error:
            self._link.send("unable", cause=str(error))
            if self._entrance:  # Or Ray's tasks would wait for this node for ever.
                cause = shlex.quote(f"The job could not be set up on this node. {error}")
                self._offer_entrance(f"printf '%s\\n' {cause} >&2; exit 1")
                self._link.wait()
            return
        ids = self._order.launch.gpu_ids or (gpus.visible() if self._order.launch.gpus else [])
        facts = {"root": str(self._workspace.root), "gpu_ids": ids, "gpu_model": gpus.model(ids)}
        self._link.send("ready", port=ports.free_port(), **facts)
        if (message := self._link.wait()[0])["type"] != "go":
            return
        meter = Meter(self._tree, ids, self._uplink, self._order.launch.attempt)
        try:
            self._launch(from_json(Lineup, message["lineup"]))
            self._serve(meter)
        finally:
            self._tree.kill()
            self._surroundings.remove_container()
        self._reap(meter)
        self._ranks.close()
        self._check_guard()
        self._hand_over(meter)

    def _set_up(self) -> None:
        surroundings, spec = self._surroundings, self._order.spec
        self._folder.scratch.mkdir(mode=0o700, parents=True)
        self._fetch_inputs()
        surroundings.prepare()
        if script := check_script(self._order.team.launcher, surroundings.python):
            done = surroundings.installer.run(surroundings.runtime, ["sh", "-c", script])
            if done.code:
                raise JobsError(done.complaint)
        if self._is_apart:
            transfers = None
            if spec.downloads:
                from jupyterlab_jobs.runner.transfers import Transfers

                transfers = Transfers(spec, surroundings, self._folder.scratch)
            launch = replace(self._order.launch, relays_requests=False)
            lay_out(self._workspace, self._folder, launch, transfers, is_intercepted=False)
        else:
            self._workspace.ledger.load()
        self._guard = Guard(str(self._workspace.root), self._workspace.ledger)
        if self._guard.descriptor is not None:
            self._poller.add(self._guard.descriptor, self._check_guard)

    def _check_guard(self) -> None:
        if path := self._guard.first_used():
            self._link.send("unsent", message=refusal(self._order.spec, path, NOT_INTERCEPTED))

    def _fetch_inputs(self) -> None:
        """A little at a time, since the captain has others to serve."""
        sizes = self._order.sizes
        lacking = self._store.lacking(sizes)
        while lacking:
            batch, room = list[str](), CHUNK_SIZE
            while lacking and room > 0 and len(batch) < _MOST_IN_A_BATCH:
                batch.append(lacking.pop())
                room -= sizes[batch[-1]]
            self._link.send("wanted", refs=batch)
            for _ in batch:
                message, data = self._link.wait()
                if message["type"] != "chunk":
                    raise StoppedError(Reason.KILLED)
                self._store.receive(message["ref"], data, message["portable"])

    def _launch(self, lineup: Lineup) -> None:
        surroundings, workspace, scratch = self._surroundings, self._workspace, self._folder.scratch
        seat = Seat(self._order, self._index, surroundings.python, scratch, lineup)
        self._ranks = Ranks(seat, self._poller, self._link, surroundings.brief(workspace))
        command, cwd = surroundings.command(workspace)
        (tools := scratch / "tools").mkdir()
        surroundings.runtime.put_first("PATH", str(tools))
        script = self._ranks.write_scripts(self._launcher, command, cwd, tools)
        _write_script(tools / launchers.PYTHON, self._python_with_modules())
        surroundings.add_variables(
            {launchers.RANK_SCRIPT: str(script), MARK: self._folder.root.name}
        )
        if self._entrance:
            self._open_entrance()
            return
        surroundings.add_variables(self._launcher.variables(seat))
        if text := self._launcher.script(seat):
            self._start(text)

    def _python_with_modules(self) -> str:
        folders = shlex.quote(os.pathsep.join(self._surroundings.module_folders(self._workspace)))
        python = shlex.quote(self._surroundings.python)
        return f'export PYTHONPATH={folders}"${{PYTHONPATH:+:$PYTHONPATH}}"\nexec {python} "$@"'

    def _open_entrance(self) -> None:
        folder = self._workspace.folder
        _, env = self._surroundings.wrapped([], folder, self._workspace)
        lines = [
            f"export {name}={shlex.quote(value)}"
            for name, value in env.items()
            if name.isidentifier() and name.isascii() and not name.startswith(_RAYS_OWN)
        ]
        if ours := env.get("PYTHONPATH"):
            lines.append(f'export PYTHONPATH="${{PYTHONPATH:+$PYTHONPATH:}}"{shlex.quote(ours)}')
        # Unless the job's code gave Ray a working folder of its own.
        lines.append(
            f"case $(pwd) in *working_dir_files*) ;; *) cd {shlex.quote(str(folder))} ;; esac"
        )
        self._offer_entrance("\n".join((*lines, self._python_with_modules())))

    def _offer_entrance(self, text: str) -> None:
        _write_script(script := self._folder.scratch / "entrance.sh", text)
        Path(self._entrance or "").symlink_to(script)

    def _start(self, text: str) -> None:
        # Not in the user's folder, where a file could shadow one of the launcher's modules.
        scratch = self._folder.scratch
        _write_script(path := scratch / f"launch-{len(self._children)}.sh", text)
        child = self._surroundings.start(["sh", str(path)], scratch, self._workspace)
        self._children.append(child)
        for stream, pipe in ((events.STDOUT, child.stdout), (events.STDERR, child.stderr)):
            assert pipe
            self._streams.add(stream, pipe.fileno())

    def _serve(self, meter: Meter) -> None:
        self._poller.add(self._link.fileno(), lambda: self._obey(self._link.receive()[0]))
        reports, reported_at = Tail(self._folder.metrics), 0.0
        while self._ends_at is None:
            self._poller.step(_STEP_SECONDS)
            self._reap(meter)
            meter.sample()
            if time.monotonic() > reported_at + _REPORT_SECONDS:
                reported_at = time.monotonic()
                self._ranks.report()
                forward_reports(reports, self._link, MAX_RANKS)
        forward_reports(reports, self._link, MAX_RANKS, is_last=True)
        if not self._outlast(self._ranks.has_leftovers) and self._is_orderly:
            self._uplink.warn(PROCESSES_LEFT)
            self._ends_at = time.monotonic() + self._order.spec.grace
        else:
            self._ends_at = time.monotonic() + _TIDY_SECONDS
        self._tree.send(signal.SIGTERM)
        self._outlast(self._tree.members)

    def _outlast(self, find: Callable[[], object]) -> bool:
        while (found := find()) and time.monotonic() < (self._ends_at or 0):
            self._poller.step(0.02)
        return not found

    def _obey(self, order: Message) -> None:
        if order["type"] == "signal":
            self._ranks.signal(order["rank"], signal.Signals(order["number"]))
        elif order["type"] == "release":
            self._ranks.release(order["rank"], order["code"])
        elif order["type"] == "daemon":
            self._start(order["script"])
        elif order["type"] == "daemon_ended":
            self._ranks.daemon_ended(order["index"], order["code"])
        else:
            self._is_orderly = order["grace"] is None
            self._ends_at = time.monotonic() + (
                _LINGER_SECONDS if self._is_orderly else order["grace"]
            )

    def _reap(self, meter: Meter) -> None:
        for pid, returncode, used in reaped():
            meter.count(used)
            for child in (child for child in self._children if child.pid == pid):
                child.returncode = returncode
                self._streams.drain()
                lines = self._said.decode(errors="replace").splitlines()
                said = " ".join(line.strip("-= ") for line in lines[-8:]).strip()[-500:]
                code = returncode if returncode >= 0 else 128 - returncode
                self._link.send("exit", code=code, said=said)

    def _on_launcher_output(self, _stream: str, data: bytes) -> None:
        self._said = stderr_tail(self._said, data)
        *lines, self._unfinished = (self._unfinished + data).split(b"\n")
        for line in lines if self._ends_at is None else ():
            self._uplink.system(line.decode(errors="replace"))

    def _hand_over(self, meter: Meter) -> None:
        """The files of a folder of its own, and rank 0's variables."""
        workspace, store = self._workspace, self._store
        try:
            files = put_tree(store, workspace.changes()) if self._is_apart else None
        except OSError as error:
            files, workspace.saved_whole = None, False
            workspace.notices.append(f"Its files are kept in {workspace.folder}: {error}.")
        roots = [*filter(None, [files]), *self._ranks.states]
        self._link.send("offer", sizes=store.sizes(store.closure(roots)))
        while (answer := self._link.wait()[0])["type"] != "wanted":
            pass
        self._link.send_chunks(store, answer["refs"])
        facts = {"notices": workspace.notices, "is_whole": workspace.saved_whole}
        self._link.send("results", files=files, usage=meter.usage(), **facts)


def _write_script(path: Path, text: str) -> None:
    path.write_bytes(os.fsencode(f"#!/bin/sh\n{text}\n"))
    path.chmod(0o700)
