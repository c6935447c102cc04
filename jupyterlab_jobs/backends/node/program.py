"""The node program, which every engine starts on the machine that it has allocated.

It runs jobs one after another, and leaves after `max_jobs` or when it has been idle for
`idle_seconds`. The first job comes with its configuration, and further ones through an inbox.

    python BUNDLE jupyterlab_jobs.backends.node.program CONFIG [ARGUMENTS]
"""

from __future__ import annotations

import runpy
import signal
import sys
import time
from collections.abc import Generator
from contextlib import closing
from pathlib import Path
from pkgutil import resolve_name

from jupyterlab_jobs.backends.node.config import Assignment, Channel, NodeConfig
from jupyterlab_jobs.backends.node.home import RemoteHome
from jupyterlab_jobs.backends.node.job import NodeJob, remove_if_possible
from jupyterlab_jobs.backends.node.roles import NodeRoles
from jupyterlab_jobs.model.errors import JobsError
from jupyterlab_jobs.storage.layout import Home, JobFolder
from jupyterlab_jobs.storage.records import read_record, write_record

_INBOX_POLL_SECONDS = 0.1
# Imported on use, so that a job's start does not pay for the other channels' code.
_JOB_CLASSES = {
    Channel.FOLDER: "job:NodeJob",
    Channel.STORE: "store_job:StoreJob",
    Channel.RAY: "ray_job:RayNodeJob",
    Channel.DATASPHERE: "datasphere_job:DataSphereNodeJob",
}


class Inbox:
    """A folder of assignments, in which a job that arrives as the node leaves is never lost.

    Closing renames the folder. After that `put` fails, and `unclaimed` lists what was left in it.
    """

    def __init__(self, allocation_folder: Path) -> None:
        self._open = allocation_folder / "inbox"
        self._closed = allocation_folder / "closed-inbox"

    def open(self) -> None:
        self._open.mkdir(mode=0o700, parents=True, exist_ok=True)

    def put(self, assignment: Assignment) -> bool:
        """Add a job. Return False if the node program is not taking any."""
        try:
            write_record(self._open / f"{time.time_ns()}-{assignment.job_id}.json", assignment)
        except FileNotFoundError:
            return False
        return True

    def take(self, seconds: float) -> Assignment | None:
        """Remove and return the oldest job, waiting up to `seconds` for one."""
        deadline = time.monotonic() + seconds
        while not (path := min(self._open.glob("*.json"), default=None)):
            if time.monotonic() >= deadline:
                return None
            time.sleep(_INBOX_POLL_SECONDS)
        assignment = read_record(Assignment, path)
        path.unlink()
        return assignment

    def close(self) -> None:
        self._open.rename(self._closed)

    def unclaimed(self) -> list[Assignment]:
        return [read_record(Assignment, path) for path in sorted(self._closed.glob("*.json"))]


def main(config_path: Path) -> int | str:
    """Return the exit code, or the message of a failure."""
    try:
        config = read_record(NodeConfig, config_path)
        if config.first_job and config.in_process:
            return _become_runner(Home.at(config.dir).job(config.first_job.job_id))
        if config.first_job and (config.first_job.files or config.first_job.result_urls):
            remove_if_possible(config_path)  # It holds the job's secrets, or signed URLs.
        return _run_node(config)
    except (JobsError, OSError) as error:
        return f"The job could not go on on this node: {error}"


def _become_runner(folder: JobFolder) -> int:
    """Run the job in this process, which a batch scheduler signals and accounts for directly."""
    sys.argv[1:] = ["run", str(folder.root)]
    runpy.run_module("jupyterlab_jobs.runner", run_name="__main__")
    return 0


def _run_node(config: NodeConfig) -> int | str:
    home = RemoteHome.open(config.dir)
    if not config.nodes:
        return _run_jobs(config, home, None)
    roles = NodeRoles(home.allocation_folder(config.tag), config.nodes)
    if (index := roles.claim()) is None:
        return "This job has been started before. To run it again: jupyter jobs restart"
    if index == 0:
        with roles.leading():
            return _run_jobs(config, home, roles)
    if config.first_job:
        job = NodeJob(config, config.first_job, home)
        roles.run_workers(index, job.folder, job.start_process)
    return 0


def _run_jobs(config: NodeConfig, home: RemoteHome, roles: NodeRoles | None) -> int:
    """Return the exit code of the last job."""
    exit_code = 0
    with closing(_assignments(config, home)) as assignments:
        for assignment in assignments:
            job: NodeJob = resolve_name(f"{__package__}.{_JOB_CLASSES[assignment.channel]}")(
                config, assignment, home, roles if assignment is config.first_job else None
            )
            exit_code = job.perform()
            if job.was_terminated:
                break
    return exit_code


def _assignments(config: NodeConfig, home: RemoteHome) -> Generator[Assignment]:
    first = [config.first_job] if config.first_job else []
    if len(first) >= config.max_jobs:
        yield from first
        return
    inbox = Inbox(home.allocation_folder(config.tag))
    inbox.open()
    try:
        yield from first
        for _ in range(config.max_jobs - len(first)):
            signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # so that the inbox is closed
            if not (assignment := inbox.take(config.idle_seconds)):
                return
            yield assignment
    finally:
        inbox.close()


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
