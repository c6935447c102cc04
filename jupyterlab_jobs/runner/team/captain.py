"""In a job's runner: starts its workers together, stops them together, and says how it ended."""

from __future__ import annotations

import math
import secrets
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from jupyterlab_jobs.blobs import BlobStore
from jupyterlab_jobs.blobs.trees import read_tree
from jupyterlab_jobs.model import events
from jupyterlab_jobs.model.distributed import WorkerGroup
from jupyterlab_jobs.model.errors import StorageError
from jupyterlab_jobs.model.job import Outcome, Reason, Usage
from jupyterlab_jobs.model.results import CellResults
from jupyterlab_jobs.model.spec import JobSpec, Private
from jupyterlab_jobs.runner import gpus
from jupyterlab_jobs.runner.journal import Journal
from jupyterlab_jobs.runner.outcomes import Ending
from jupyterlab_jobs.runner.processes import ProcessTree
from jupyterlab_jobs.runner.team.chorus import Chorus, sum_of_samples, sum_of_usages
from jupyterlab_jobs.runner.team.gathering import Gathering, Member
from jupyterlab_jobs.runner.team.link import Message
from jupyterlab_jobs.runner.team.order import Lineup, Order
from jupyterlab_jobs.runner.team.play import Play
from jupyterlab_jobs.runner.watch import Watch
from jupyterlab_jobs.runner.workspace import Workspace
from jupyterlab_jobs.storage.layout import NOTIFY_STATUS, Home, JobFolder, Launch
from jupyterlab_jobs.storage.records import from_json, to_json

_FORCED_SECONDS = 70  # for a worker to kill its processes, if it is not to save what they wrote


class Captain:
    """`announce` takes fields of `Started`."""

    def __init__(
        self,
        folder: JobFolder,
        job: tuple[JobSpec, Launch, Private],
        journal: Journal,
        tree: ProcessTree,
        watch: Watch,
        announce: Callable[..., None],
    ) -> None:
        self._folder = folder
        self._spec, self._launch, self._private = job
        self._journal = journal
        self._tree = tree
        self._watch = watch
        self._announce = announce
        self._team = (self._spec.team or WorkerGroup("plain")).with_default_processes(
            self._launch.gpus
        )
        self._store = BlobStore(Home.at(self._launch.home).blobs)
        self._chorus = Chorus(journal, folder.metrics, is_tagged=self._team.ranks > 1)
        self._play = Play(self._spec, self._team, self._chorus, journal, watch)
        self._lineup: Lineup | None = None
        self._is_forced = False
        self._refusal: Outcome | None = None
        self._warned: set[str] = set()

    def run(self, workspace: Workspace) -> Ending:
        """Afterwards no process of the job is left, and `workspace` has what all have written."""
        self._workspace, began = workspace, time.monotonic()
        workspace.begin()
        self._sign = workspace.root.with_name(f"sign-{secrets.token_hex(8)}")
        self._sign.touch()
        self._folder.awaiting_workers.touch()
        self._journal.ring(NOTIFY_STATUS)
        self._first_call = math.inf
        parts = (self._watch.poller, self._folder, self._launch, self._team.workers)
        self._gathering = gathering = Gathering(*parts, self._hear)
        self._gather()
        self._folder.awaiting_workers.unlink()
        waited = min(self._first_call, time.monotonic()) - began
        self._journal.ring(NOTIFY_STATUS)
        if not self._play.is_stopping:
            self._begin()
            while not self._play.is_over(gathering.members):
                self._step()
        seconds = time.monotonic() - began - waited
        self._collect()
        self._sign.unlink()
        gathering.close()
        self._tree.kill()
        self._watch.close()
        results = [member.results for member in gathering.members.values() if member.results]
        usage = sum_of_usages([from_json(Usage, each["usage"]) for each in results], seconds)
        ending = self._ending(usage, waited)
        self._journal.end_program_output()
        return ending

    def _gather(self) -> None:
        while not (self._gathering.is_complete or self._play.is_stopping):
            self._step()
            if trouble := self._gathering.trouble():
                self._play.fail(Outcome.failed(Reason.SETUP_FAILED, trouble))

    def _begin(self) -> None:
        team, members = self._team, self._gathering.members
        ready = [members[index].ready or {} for index in range(team.workers)]
        addresses = self._gathering.addresses(team.workers)
        self._lineup = Lineup(addresses, ready[0]["port"], secrets.token_hex(16))
        say = self._journal.warn if self._spec.team else self._journal.system
        for index, member in sorted(members.items()):
            say(f"{member} is up{self._particulars(index, member.ready or {})}.")
        self._announce(
            node=", ".join(dict.fromkeys(members[index].node for index in range(team.workers))),
            gpu_ids=[each for facts in ready for each in facts["gpu_ids"]],
            gpu_model=ready[0]["gpu_model"],
        )
        for member in members.values():
            member.link.send("go", lineup=self._lineup)
        self._watch.begin()

    def _particulars(self, index: int, facts: Message) -> str:
        team, words = self._team, []
        count = team.processes or 1
        if team.ranks > 1 and team.launcher != "elastic":
            first, last = index * count, index * count + count - 1
            words.append(f"ranks {first} to {last}" if count > 1 else f"rank {first}")
        if ids := facts["gpu_ids"]:
            words.append(f"GPU {', '.join(ids)}")
        if facts["root"] != str(self._workspace.root):
            words.append("a working folder of its own")
        return f": {'; '.join(words)}" if words else ""

    def _step(self) -> None:
        due = min(self._play.due_at, self._chorus.due_at, time.monotonic() + 1)
        for stop in self._watch.step(due):
            self._is_forced |= stop.force
            self._play.stop(stop)
        if time.monotonic() >= self._chorus.due_at:
            self._chorus.flush()
        self._play.enforce()

    def _collect(self) -> None:
        """Each worker ends its processes, and hands over what only it has."""
        self._play.close()
        if self._launch.is_remote:
            with suppress(OSError):
                self._folder.saving.touch()
        members, deadline = self._gathering.members.values(), math.inf
        self._call_the_end(self._play.grace_left)
        while self._lineup and time.monotonic() < deadline:
            if not any(each.is_connected and each.ready and not each.results for each in members):
                break
            if self._is_forced and deadline == math.inf:
                deadline = time.monotonic() + _FORCED_SECONDS
                self._call_the_end(0)
            self._step()
        if self._launch.starters:
            self._workspace.refresh()
        zero = self._play.fates.get(0)
        for member in sorted(members, key=lambda m: (not zero or m != zero.member, m.index)):
            self._take_files(member)

    def _call_the_end(self, grace: float | None) -> None:
        for member in self._gathering.connected:
            member.link.send("end", grace=grace)

    def _take_files(self, member: Member) -> None:
        workspace, team = self._workspace, self._team
        if member.results:
            workspace.notices += [f"{member}: {notice}" for notice in member.results["notices"]]
            workspace.take(
                read_tree(self._store, member.results["files"]), f"worker-{member.index}"
            )
            workspace.saved_whole &= member.results["is_whole"]
        elif self._lineup and member.ready and member.ready["root"] != str(workspace.root):
            workspace.notices.append(f"{member} was lost, with any files that it wrote.")
            # An elastic job and Ray's tasks are made to do without a node.
            is_dispensable = team.launcher == "elastic" or member.index >= team.workers
            workspace.saved_whole &= is_dispensable

    def _ending(self, usage: Usage, waited: float) -> Ending:
        outcome, error = self._play.verdict()
        zero, report = self._play.fates.get(0), None
        results = ((zero and zero.report) or {}).get("results")
        if results and results["state"] and not self._has(results["state"]):
            results = None
            lost = Outcome.failed(Reason.LOST, f"{zero} was lost before its variables were saved.")
            outcome = outcome or lost
        if results or error:
            report = {"results": {**(results or to_json(CellResults())), "error": error}}
        stopped_for = self._play.stopped_for
        return Ending(
            -signal.SIGTERM if stopped_for else 0,
            stopped_for,
            report,
            usage,
            outcome=self._refusal or outcome,
            waited=waited,
        )

    def _has(self, ref: str) -> bool:
        with suppress(StorageError):
            return all(map(self._store.has, self._store.closure([ref])))
        return False

    def _hear(self, member: Member, message: Message, data: bytes) -> None:
        if self._spec.cell and member.ready:
            self._journal.mirror_root = member.ready["root"]
        if handler := getattr(self, f"_on_{message['type']}", None):
            handler(member, message, data)
        else:
            self._play.hear(member, message, data)

    def _on_hello(self, member: Member, _message: Message, _data: bytes) -> None:
        self._first_call = min(self._first_call, time.monotonic())
        launch = self._launch
        if launch.gpus and not launch.starters:  # They share this node, and so its GPUs.
            share = slice(member.index * launch.gpus, (member.index + 1) * launch.gpus)
            ids = (launch.gpu_ids or gpus.visible())[share]
            devices = gpus.visible(launch.env)[share] or ids
            env = {**launch.env, "CUDA_VISIBLE_DEVICES": ",".join(devices)}
            launch = replace(launch, gpu_ids=ids, env=env)
        roots = [*self._spec.refs, *launch.refs]
        sizes = self._store.sizes(self._store.closure(roots))
        places = (str(self._workspace.root), str(self._sign))
        order = Order(self._spec, launch, self._private, self._team, *places, sizes)
        member.link.send("order", order=order)

    def _on_wanted(self, member: Member, message: Message, _data: bytes) -> None:
        member.link.send_chunks(self._store, message["refs"])

    def _on_offer(self, member: Member, message: Message, _data: bytes) -> None:
        member.link.send("wanted", refs=self._store.lacking(message["sizes"]))

    def _on_chunk(self, _member: Member, message: Message, data: bytes) -> None:
        self._store.receive(message["ref"], data, message["portable"])

    def _on_ready(self, member: Member, message: Message, _data: bytes) -> None:
        member.ready = message
        if self._lineup:  # a node that the cluster has added
            self._journal.system(f"{member} is up.")
            member.link.send("go", lineup=self._lineup)

    def _on_unable(self, member: Member, message: Message, _data: bytes) -> None:
        text = f"{member} could not be set up. {message['cause']}"
        if self._lineup:
            self._journal.warn(text)
        else:
            self._play.fail(Outcome.failed(Reason.SETUP_FAILED, text))

    def _on_unsent(self, _member: Member, message: Message, _data: bytes) -> None:
        """It outranks what the ranks made of the file, and holds even if they have finished."""
        self._refusal = self._refusal or Outcome.failed(Reason.SETUP_FAILED, message["message"], 1)
        self._play.fail(self._refusal)

    def _on_lost(self, member: Member, _message: Message, _data: bytes) -> None:
        if not self._lineup:
            self._play.fail(Outcome.failed(Reason.LOST, f"{member} was lost as it was set up."))
        elif not member.results:
            self._play.lose(member, self._gathering.members)

    def _on_line(self, member: Member, message: Message, _data: bytes) -> None:
        whose = f"Worker {member.index}: " if len(self._gathering.members) > 1 else ""
        if message["stream"] == events.SYSTEM:
            self._journal.system(whose + message["text"])
        elif message["text"] not in self._warned:
            self._warned.add(message["text"])
            self._journal.warn(message["text"])

    def _on_sample(self, member: Member, message: Message, _data: bytes) -> None:
        member.sample = message["sample"]
        if not member.index:
            total = sum_of_samples([each.sample for each in self._gathering.connected])
            self._journal.reading(events.USAGE, attempt=self._launch.attempt, sample=total)

    def _on_daemon(self, _member: Member, message: Message, _data: bytes) -> None:
        self._gathering.members[message["index"]].link.send("daemon", script=message["script"])

    def _on_exit(self, member: Member, message: Message, data: bytes) -> None:
        if member.index and self._team.launcher == "mpi":  # mpirun waits for its ssh to end.
            first = self._gathering.members[0].link
            first.send("daemon_ended", index=member.index, code=message["code"])
        self._play.hear(member, message, data)

    def _on_results(self, member: Member, message: Message, _data: bytes) -> None:
        member.results = message
