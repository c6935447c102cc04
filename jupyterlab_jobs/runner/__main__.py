"""`python -m jupyterlab_jobs.runner run|build|recover FOLDER [DOORBELL]`, as backends call it."""

from __future__ import annotations

import sys
from pathlib import Path

from jupyterlab_jobs.model.layout import JobFolder
from jupyterlab_jobs.runner.run import Run


def main(verb: str, folder: str, doorbell: str | None = None) -> None:
    run = Run(JobFolder(Path(folder).absolute()), int(doorbell) if doorbell else None)
    if verb == "build":
        sys.exit(0 if run.build() else 1)
    {"run": run.execute, "recover": run.recover}[verb]()


if __name__ == "__main__":
    main(*sys.argv[1:])
