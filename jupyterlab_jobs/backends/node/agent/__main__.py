"""The agent's two helpers, which outlive its session: `build FOLDER` and `dispatch FOLDER`."""

from __future__ import annotations

import json
import sys
from pathlib import Path

from jupyterlab_jobs.backends.node.agent.submit import build_and_submit
from jupyterlab_jobs.backends.node.schedulers import create_scheduler
from jupyterlab_jobs.backends.node.schedulers.host import HostScheduler
from jupyterlab_jobs.storage.layout import JobFolder


def main(verb: str, path: str) -> None:
    folder = JobFolder(Path(path))
    scheduler = create_scheduler(json.loads(folder.backend.read_bytes()))
    if verb == "dispatch" and isinstance(scheduler, HostScheduler):
        scheduler.dispatch_until_none_waits()
    else:
        build_and_submit(scheduler, folder)


if __name__ == "__main__":
    main(*sys.argv[1:])
