"""The runner's command line, `python -m jupyterlab_jobs.runner`, which backends call.

run FOLDER               Run the job.
build FOLDER             Only build its environment, as on a login node.
recover FOLDER           Clean up after a runner that died.
join RENDEZVOUS INDEX    Be one worker of a distributed job.
wait                     Be a fork server, which takes jobs from a socket on stdin.
"""

from __future__ import annotations

import os
import sys
from pathlib import Path


def main(verb: str, folder: str, notify_pipe: int | None = None) -> None:
    from jupyterlab_jobs.runner.run import JobRun
    from jupyterlab_jobs.storage.layout import JobFolder

    run = JobRun(JobFolder(Path(folder).absolute()), notify_pipe)
    # A scheduler starts the jobs that depend on this one only after exit code 0.
    sys.exit(0 if {"run": run.execute, "build": run.build, "recover": run.recover}[verb]() else 1)


def wait_for_jobs(pending: list[str]) -> None:
    from jupyterlab_jobs.runner import forkserver

    request = forkserver.next_job(pending)
    try:
        main(request.verb, request.folder, request.notify_pipe)
    except SystemExit as ended:
        os._exit(int(ended.code or 0))  # Python's teardown would only cost time.


if __name__ == "__main__":
    if sys.argv[1] == "wait":
        wait_for_jobs(sys.argv[2:])
    elif sys.argv[1] == "join":
        from jupyterlab_jobs.runner.distributed.worker import join

        sys.exit(not join(Path(sys.argv[2]), int(sys.argv[3])))
    else:
        main(sys.argv[1], sys.argv[2])
