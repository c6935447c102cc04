"""`python -m jupyterlab_jobs.runner run|build|recover FOLDER`, as backends call it.

`join INVITATION INDEX` is a worker of such a job. With no arguments it waits for them on stdin, a
socket, together with its doorbell and its log.
"""

from __future__ import annotations

import json
import os
import socket
import sys
from pathlib import Path

from jupyterlab_jobs.model.layout import JobFolder
from jupyterlab_jobs.runner.run import Run


def main(verb: str, folder: str, doorbell: int | None = None) -> None:
    run = Run(JobFolder(Path(folder).absolute()), doorbell)
    # A scheduler starts the jobs that depend on this one only after exit code 0.
    sys.exit(0 if {"run": run.execute, "build": run.build, "recover": run.recover}[verb]() else 1)


def wait_for_a_job() -> None:
    with socket.socket(fileno=os.dup(0)) as line:
        message, descriptors, _, _ = socket.recv_fds(line, 1 << 16, 2)
    if message:
        (verb, folder), (doorbell, log) = json.loads(message), descriptors
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log, stream.fileno())
        main(verb, folder, doorbell)


if __name__ == "__main__":
    if sys.argv[1:2] == ["join"]:
        from jupyterlab_jobs.runner.team.joining import join

        sys.exit(not join(Path(sys.argv[2]), int(sys.argv[3])))
    elif sys.argv[1:]:
        main(sys.argv[1], sys.argv[2])
    else:
        wait_for_a_job()
