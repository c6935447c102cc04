"""How a job reaches beyond its first node: with workers, or with Ray tasks of its own."""

from __future__ import annotations

import json
import os
import secrets
import shlex
import shutil
import subprocess
import sys
from dataclasses import replace

from jupyterlab_jobs.backends.protocol import Request
from jupyterlab_jobs.backends.ray.demands import demands
from jupyterlab_jobs.backends.ray.frames import Brief
from jupyterlab_jobs.backends.ray.gang import Plan
from jupyterlab_jobs.backends.remote.script import our_command
from jupyterlab_jobs.backends.remote.wire import Order
from jupyterlab_jobs.environments.choice import choose_environment
from jupyterlab_jobs.model.errors import InputError
from jupyterlab_jobs.model.software import Package, Role, SiteSoftware
from jupyterlab_jobs.model.spec import JobSpec
from jupyterlab_jobs.storage.layout import JobFolder, Launch

JOB_CONFIG = "RAY_JOB_CONFIG_JSON_ENV_VAR"

_EXTRAS = ("tune", "train", "data", "serve", "rllib")
# Another user could put a file of that name in /tmp. A node that is new is still being readied.
_ENTER = 'e=$0$RAY_RAYLET_PID; until [ -O "$e" ]; do sleep 0.2; done; exec "$e" "$@"'


def has_ray_code(spec: JobSpec, site: SiteSoftware) -> bool:
    imports_ray = any(name.partition(".")[0] == "ray" for name in spec.software.imports)
    is_apart = (
        spec.software.no_internet or choose_environment(spec.software, site, is_remote=True).image
    )
    return imports_ray and not (spec.team or is_apart)


def with_the_clusters_ray(spec: JobSpec, version: str) -> JobSpec:
    """A driver must have the very version that its cluster has, whatever the notebook's is."""
    software = spec.software
    used = {name.split(".")[1] for name in software.imports if name.startswith("ray.")}
    extras = [extra for extra in _EXTRAS if extra in used]
    ray = Package("ray", version, Role.USED, "the cluster's", extras)
    packages = [*(package for package in software.packages if package.name != "ray"), ray]
    python = software.python_version or f"{sys.version_info.major}.{sys.version_info.minor}"
    return replace(spec, software=replace(software, packages=packages, python_version=python))


def spread(brief: Brief, order: Order, folder: JobFolder) -> tuple[Launch, Plan | None]:
    """On the first node: the launch with its starter, and the plan that the starter reads."""
    launch, job = order.launch, order.job
    if job.workers == 1 and not launch.has_guests:
        return launch, None
    code = json.loads(os.environ[JOB_CONFIG])["runtime_env"]["py_modules"][0]
    plan = Plan(str(folder.rendezvous), code, brief.dir, brief.setup)
    if launch.has_guests:
        plan = replace(plan, python_wrapper=f"/tmp/jupyterlab-jobs-{secrets.token_hex(8)}-")
        launch = replace(
            launch, env={"RAY_DEFAULT_PYTHON_VERSION_MATCH_LEVEL": "minor", **launch.env}
        )
    else:
        bundles = [demands(Request(job.resources, job.options))] * job.workers
        is_elastic = bool(job.team and job.team.launcher == "elastic")
        plan = replace(plan, bundles=bundles, is_elastic=is_elastic)
    starter = [_rays_python(), *our_command("backends.ray.gang", folder.root / "gang.json")[1:]]
    return replace(launch, starters=[starter]), plan


def runtime_env(plan: Plan | None) -> dict[str, str]:
    """Of the drivers that the job's own code starts."""
    if not (plan and plan.python_wrapper):
        return {}
    return {"py_executable": shlex.join(["sh", "-c", _ENTER, plan.python_wrapper])}


def _rays_python() -> str:
    check = "import importlib.util as u; raise SystemExit(not u.find_spec('ray'))"
    for python in filter(None, map(shutil.which, ("python", "python3", sys.executable))):
        if not subprocess.call([python, "-c", check]):
            return python
    raise InputError(
        "The `python` on the node's PATH lacks ray. Start Ray with its own first there."
    )
