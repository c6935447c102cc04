"""A Ray driver that starts a job's workers as tasks. It runs in the cluster's own Python.

A job of several workers gets a placement group, so that they start together or not at all. A job
whose code uses Ray gets a guest on every node, which readies the job's software there.
"""

from __future__ import annotations

import os
import signal
import sys
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from jupyterlab_jobs.model.distributed import Rendezvous
from jupyterlab_jobs.storage.records import read_record

_LOOK_SECONDS = 2


@dataclass(frozen=True)
class Plan:
    invitation: str
    code: str  # the URI of our package
    dir: str
    setup: list[str]
    bundles: list[dict[str, float]] = field(default_factory=list)
    is_elastic: bool = False
    python_wrapper: str | None = None  # for guests. The process id of the node's raylet follows it


def work(plan: Any, invitation: Any, index: int) -> None:
    """A task. Raises if its worker could not reach the job."""
    import subprocess
    import tempfile

    from jupyterlab_jobs.backends.ray.relay import without_our_packages
    from jupyterlab_jobs.backends.remote.far_home import open_home
    from jupyterlab_jobs.backends.remote.script import after_setup, our_command
    from jupyterlab_jobs.storage.records import write_record

    python_wrapper = plan["entrance"] and plan["entrance"] + os.environ["RAY_RAYLET_PID"]
    invitation = replace(
        invitation, home=str(open_home(plan["dir"]).root), python_wrapper=python_wrapper
    )
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as log:
        write_record(path := Path(folder, "invitation.json"), invitation)
        command = after_setup(
            plan["setup"], our_command("runner", "join", path, str(index)), login=False
        )
        if subprocess.call(command, env=without_our_packages(), stdout=log, stderr=log):
            log.seek(0)
            raise RuntimeError(log.read().decode(errors="replace"))


def main(plan: Plan) -> None:
    os.environ.pop("RAY_JOB_CONFIG_JSON_ENV_VAR", None)
    import ray

    runtime_env = {"py_modules": [plan.code]}
    ray.init(address="auto", runtime_env=runtime_env, log_to_driver=False, logging_level="error")
    # Ray stops a job by signalling all its processes. The workers must live to save.
    signal.signal(signal.SIGTERM, lambda *_: None)
    invitation = read_record(Rendezvous, Path(plan.invitation))
    invitation = replace(invitation, hosts=[ray.util.get_node_ip_address(), *invitation.hosts])
    task = ray.remote(max_retries=0)(work)
    try:
        (_invite_guests if plan.python_wrapper else _start_together)(ray, task, plan, invitation)
    except ray.exceptions.RayError as error:
        sys.exit(str(getattr(error, "cause", error)))


def _start_together(ray: Any, task: Any, plan: Plan, invitation: Rendezvous) -> None:
    from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy as InGroup

    group = ray.util.placement_group(plan.bundles, strategy="STRICT_SPREAD")
    while not group.wait(_LOOK_SECONDS):
        if not Path(plan.invitation).exists():
            return
    running = []
    for index, bundle in enumerate(plan.bundles):
        rest = dict(bundle)
        own = {"num_cpus": rest.pop("CPU"), "num_gpus": rest.pop("GPU", 0)}
        own["memory"] = rest.pop("memory", 0)
        placed = task.options(**own, resources=rest, scheduling_strategy=InGroup(group, index))
        running.append(placed.remote(vars(plan), invitation, index))
    while running:
        ended, running = ray.wait(running)
        if not plan.is_elastic:
            ray.get(ended)


def _invite_guests(ray: Any, task: Any, plan: Plan, invitation: Rendezvous) -> None:
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy as OnNode

    invited: list[str] = []
    running: list[Any] = []
    first: list[Any] = []  # The job waits for these.
    while Path(plan.invitation).exists():
        fresh = [n["NodeID"] for n in ray.nodes() if n["Alive"] and n["NodeID"] not in invited]
        invitation = replace(invitation, guests=0 if invited else len(fresh))
        for node in fresh:
            invited.append(node)
            placed = task.options(num_cpus=0, scheduling_strategy=OnNode(node, soft=False))
            running.append(placed.remote(vars(plan), invitation, len(invited)))
        first = first or list(running)
        ended, running = ray.wait(running, timeout=_LOOK_SECONDS) if running else ([], [])
        for each in ended:
            try:
                ray.get(each)
            except ray.exceptions.RayTaskError as error:
                if each in first:
                    raise
                print(error, file=sys.stderr)
            except ray.exceptions.RayError:  # Its node is gone, and the others go on.
                continue
    if running:
        ray.wait(running, num_returns=len(running), timeout=10)


if __name__ == "__main__":
    main(read_record(Plan, Path(sys.argv[1])))
