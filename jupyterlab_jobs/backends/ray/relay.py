"""The entrypoint of a Ray job: starts the runner, and tells the service all through the log.

`run` does that. The other verbs are errands to the node of an earlier job.
"""

from __future__ import annotations

import json
import os
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

from jupyterlab_jobs.backends.ray import spreading
from jupyterlab_jobs.backends.ray.frames import BRIEF, MOST_IN_LOG, Brief
from jupyterlab_jobs.backends.remote import endings, far_home, holds, journal, urls
from jupyterlab_jobs.backends.remote.frames import SAVING_SECONDS, End
from jupyterlab_jobs.backends.remote.relaying import (
    Teller,
    chunk_frames,
    ended_job_frames,
    not_set_up,
    say,
    start_runner,
)
from jupyterlab_jobs.backends.remote.renaming import add_name
from jupyterlab_jobs.backends.remote.wire import Remains, frame
from jupyterlab_jobs.blobs import BlobStore
from jupyterlab_jobs.model.errors import JobsError
from jupyterlab_jobs.model.job import Outcome
from jupyterlab_jobs.model.spec import Kill
from jupyterlab_jobs.model.text.units import format_size
from jupyterlab_jobs.storage.layout import Launch, Started
from jupyterlab_jobs.storage.records import find_record, read_record, write_record

_PACKAGES = "runtime_resources"  # in the path of all that Ray unpacks


class Relay:
    def __init__(self, brief: Brief) -> None:
        self._brief = brief
        self._home = far_home.open_home(brief.dir)
        self._folder = self._home.job(brief.job_id)
        self._store = BlobStore(self._home.blobs)
        launch = brief.order.launch if brief.order else find_record(Launch, self._folder.launch)
        self._first = journal.Sizes(*launch.log_sizes) if launch else journal.Sizes()
        self._teller = Teller(self._folder, self._first)

    def run(self) -> None:
        brief, folder = self._brief, self._folder
        assert brief.order
        try:
            self._take_inputs()
            launch, plan = spreading.spread(brief, brief.order, folder)
            launch = replace(launch, home=str(self._home.root))
            far_home.create_job(self._home, replace(brief.order, launch=launch))
            if plan:
                write_record(folder.root / "gang.json", plan)
        except (JobsError, OSError) as error:
            say(not_set_up(error))
            return
        # Ray stops a job by signalling all its processes. We stay to tell how it ended.
        signal.signal(signal.SIGTERM, lambda *_: None)
        env = without_our_packages(spreading.runtime_env(plan))
        runner = start_runner(folder, brief.setup, env)
        self._teller.follow(runner)
        self._finish(runner)
        far_home.sweep(self._home, brief.keep)

    def fetch(self) -> None:
        """For held results, or a job whose relay died. Its runner then stops, and saves."""
        if self._folder.launch.exists():
            deadline = time.monotonic() + SAVING_SECONDS
            while self._runner_lives() and time.monotonic() < deadline:
                time.sleep(0.2)
            self._finish(None)

    def force(self) -> None:
        if self._folder.launch.exists():
            write_record(self._folder.stop, Kill(force=True))

    def discard(self) -> None:
        """It fails, and is sent again, unless all is gone."""
        deleted = self._brief.deleted
        for remains in deleted:
            _remove_rays_copies(remains)
        sys.exit(len(far_home.discard_jobs(self._home, deleted)) < len(deleted))

    def _runner_lives(self) -> bool:
        started = find_record(Started, self._folder.started)
        if not started or self._folder.outcome.exists():
            return False
        try:
            return self._brief.job_id.encode() in Path(f"/proc/{started.pid}/cmdline").read_bytes()
        except OSError:
            return not Path("/proc/self").exists()  # With no way to tell, it gets its time.

    def _take_inputs(self) -> None:
        packaged = {path.name: path for folder in _packages() for path in folder.iterdir()}
        brief = self._brief
        for ref in holds.missing_for(self._home, brief.job_id, brief.sizes):
            if not add_name(self._store, ref, brief.portable[ref]):
                source = brief.sources.get(ref) or str(packaged[ref])
                self._store.receive(ref, urls.download(source), brief.portable[ref])

    def _finish(self, runner: subprocess.Popen[bytes] | None) -> None:
        folder, brief = self._folder, self._brief
        outcome = find_record(Outcome, folder.outcome) or endings.without_record(folder)
        self._teller.catch_up()
        made = self._store.closure(filter(None, [outcome.results]))
        sizes = self._store.sizes(ref for ref in made if ref not in brief.sizes)
        end = End(outcome, endings.stderr_tail(folder))
        fits = sum(sizes.values()) <= MOST_IN_LOG
        trouble = "No store is configured."
        if brief.targets and (brief.may_vanish or not fits):
            trouble = self._to_store(list(sizes), end)
        if fits:
            for framed in chunk_frames(self._store, sizes):
                say(framed)
        elif trouble:
            end = _held(end, sum(sizes.values()), trouble)
        end = replace(end, is_in_store=not (fits or trouble))
        # The service does not look twice for an errand's log, so that must not be the only copy.
        stays = end.outcome.results_held or not (runner or end.is_in_store)
        say(frame({"end": end}))
        if runner:
            runner.wait()
        if not stays:
            far_home.remove_job(self._home, brief.job_id, brief.lineage or brief.job_id)
        else:
            folder.private.unlink(missing_ok=True)

    def _to_store(self, refs: list[str], end: End) -> str:
        """All that the log has, and the results. Returns what went wrong, if anything did."""
        whole = ended_job_frames(self._folder, self._first, self._store, refs, end)
        try:
            urls.upload_in_parts(whole, self._brief.targets, self._folder.root)
        except OSError as error:
            return f"The store did not take them: {error}."
        return ""


def _held(end: End, size: int, trouble: str) -> End:
    message = (
        f"Its results ({format_size(size)}) are too large for Ray's log, and are kept on its node. "
        f"{trouble} Set the backend's `store` to an s3:// URL or a shared folder, then pull or "
        "download them again, before the node is replaced."
    )
    message = f"{end.outcome.message or ''} {message}".strip()
    outcome = replace(end.outcome, results_held=True, message=message)
    return replace(end, outcome=outcome)


def _remove_rays_copies(remains: Remains) -> None:
    """Ray keeps a job's log and its unpacked inputs in its session's folder, beside our own."""
    for unpacked in {folder.parent for folder in _packages()}:
        for log in unpacked.parent.parent.glob(f"logs/job-driver-jobs-{remains.job_id}-*.log"):
            log.unlink(missing_ok=True)
        unneeded = set(remains.chunks)
        for uri in remains.traces.get("packages", ()):
            for path in (unpacked / Path(uri).stem).glob("*"):
                if path.stem in unneeded:
                    path.unlink(missing_ok=True)


def _packages() -> list[Path]:
    paths = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    return [Path(path) for path in paths if _PACKAGES in path]


def without_our_packages(runtime_env: dict[str, str] | None = None) -> dict[str, str]:
    """The job's own Ray tasks would otherwise each fetch them."""
    env = dict(os.environ)
    paths = [path for path in env.pop("PYTHONPATH", "").split(os.pathsep) if _PACKAGES not in path]
    if any(paths):
        env["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    if config := env.get(name := spreading.JOB_CONFIG):
        env[name] = json.dumps({**json.loads(config), "runtime_env": runtime_env or {}})
    return env


def main(verb: str) -> None:
    brief = read_record(Brief, path := Path(BRIEF))
    path.unlink()  # It holds the job's secrets, and Ray keeps what it has unpacked.
    getattr(Relay(brief), verb)()


if __name__ == "__main__":
    main(sys.argv[1])
