"""`runner join INVITATION INDEX`: calls the job's runner, and works for it until the job ends."""

from __future__ import annotations

import os
import signal
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NoReturn

from jupyterlab_jobs.model.distributed import Rendezvous
from jupyterlab_jobs.runner.processes import ProcessTree, node_name
from jupyterlab_jobs.runner.team.link import Link, LinkClosedError
from jupyterlab_jobs.runner.team.order import Order
from jupyterlab_jobs.runner.team.worker import MARK, Worker
from jupyterlab_jobs.storage.layout import Home, JobFolder
from jupyterlab_jobs.storage.records import from_json, read_record
from jupyterlab_jobs.util.disk import remove_tree


def join(path: Path, index: int) -> bool:
    """Whether it reached the runner."""
    invitation = read_record(Rendezvous, path)
    # An engine that stops a job signals every process. The captain says when we end.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: None)
    if launched_from := os.environ.get("SLURM_LAUNCH_NODE_IPADDR"):
        invitation = replace(invitation, hosts=[launched_from, *invitation.hosts])
    try:
        link = Link.dial(invitation)
        link.send("hello", index=index, node=node_name(), guests=invitation.guests)
        order = from_json(Order, link.wait()[0]["order"])
    except LinkClosedError as error:
        print(error, file=sys.stderr)
        return False
    job = Home.at(invitation.home).job(order.launch.job_id)
    folder = JobFolder(job.workers / f"{order.launch.job_id}-{index}")
    if invitation.home != order.launch.home:
        order = replace(order, launch=replace(order.launch, home=invitation.home), sign="/-")
    remove_tree(folder.root)
    # This process stays to tidy up, even after the worker is killed. Until then the link is open.
    tree = ProcessTree(folder.root.name, MARK)
    tree.adopt_orphans()
    tidy = partial(_tidy, job, folder, invitation.entrance)
    if not (child := os.fork()):
        _work(Worker(link, order, index, folder, invitation.entrance), tidy)
    while (ended := os.wait())[0] != child:
        pass
    tree.kill()
    if ended[1]:
        tidy(keeps_files=False)
    return True


def _work(worker: Worker, tidy: Callable[..., None]) -> NoReturn:
    """It tidies up too, since an engine may kill only the process that it started."""
    try:
        worker.run()
    except LinkClosedError:
        pass
    except Exception:
        traceback.print_exc()
    tidy(keeps_files=worker.holds_the_only_copy)
    os._exit(0)


def _tidy(job: JobFolder, folder: JobFolder, entrance: str | None, *, keeps_files: bool) -> None:
    if entrance:
        Path(entrance).unlink(missing_ok=True)
    remove_tree(folder.scratch if keeps_files else folder.root)
    for empty in (job.workers, job.root):
        with suppress(OSError):
            empty.rmdir()
