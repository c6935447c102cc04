"""The agent's two helpers, which outlive the link: `hand-in FOLDER` and `dispatch FOLDER`."""

from __future__ import annotations

import json
import sys
from pathlib import Path

from jupyterlab_jobs.backends.agent.handing_in import build_and_hand_in
from jupyterlab_jobs.backends.schedulers import create_scheduler
from jupyterlab_jobs.backends.schedulers.host import Host
from jupyterlab_jobs.storage.layout import JobFolder


def main(verb: str, path: str) -> None:
    folder = JobFolder(Path(path))
    scheduler = create_scheduler(json.loads(folder.backend.read_bytes()))
    if verb == "dispatch" and isinstance(scheduler, Host):
        scheduler.dispatch_until_none_waits()
    else:
        build_and_hand_in(scheduler, folder)


if __name__ == "__main__":
    main(*sys.argv[1:])
