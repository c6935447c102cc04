"""`python -m jupyterlab_jobs.runner run|build|recover FOLDER [DOORBELL]`, as backends call it."""

from __future__ import annotations

import sys
from pathlib import Path

from jupyterlab_jobs.model.layout import JobFolder
from jupyterlab_jobs.runner.run import Run


def main(verb: str, folder: str, doorbell: str | None = None) -> None:
    run = Run(JobFolder(Path(folder).absolute()), int(doorbell) if doorbell else None)
    # A scheduler starts the jobs that depend on this one only after exit code 0.
    sys.exit(0 if {"run": run.execute, "build": run.build, "recover": run.recover}[verb]() else 1)


if __name__ == "__main__":
    main(*sys.argv[1:])
