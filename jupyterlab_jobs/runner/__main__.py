"""`python -m jupyterlab_jobs.runner run|recover FOLDER [DOORBELL]`, as backends call it."""

from __future__ import annotations

import sys
from pathlib import Path

from jupyterlab_jobs.model.layout import JobFolder
from jupyterlab_jobs.runner.run import Run


def main(verb: str, folder: str, doorbell: str | None = None) -> None:
    run = Run(JobFolder(Path(folder)), int(doorbell) if doorbell else None)
    {"run": run.execute, "recover": run.recover}[verb]()


if __name__ == "__main__":
    main(*sys.argv[1:])
