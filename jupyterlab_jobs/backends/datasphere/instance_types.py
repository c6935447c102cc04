"""DataSphere's instance types, which no call lists, and the choice among them."""

from __future__ import annotations

import re
from dataclasses import replace

from jupyterlab_jobs.backends.datasphere.settings import TYPE
from jupyterlab_jobs.model.backends import BUILT_IN_INSTANCES
from jupyterlab_jobs.model.errors import InputError
from jupyterlab_jobs.model.job import Instance, Job, Resources
from jupyterlab_jobs.model.text.units import describe_resources

GIB = 1 << 30

_MODELS = {"g1": "v100", "g2": "a100", "gt4": "t4", "gt4i": "t4i"}
_TYPE_NAME = re.compile(r"[cg][a-z]*\d+[a-z]*\.\w+")
_MIN_DISK, _MAX_DISK = 100, 10 << 10  # GiB

TYPES = {
    name: replace(size, gpu_type=_MODELS.get(name.partition(".")[0]))
    for name, size in BUILT_IN_INSTANCES.items()
}


def choose_type(name: str | None, wanted: Resources, named: str | None) -> tuple[str, Resources]:
    """Return a type and what it gives. `name` is the instance's, and `named` the type option."""
    is_sized = wanted.gpus is not None  # as every instance in the configuration is
    if name and (_TYPE_NAME.fullmatch(name) or not is_sized):
        if named not in (None, name):
            raise InputError(f"The instance {name} and the option type={named} differ. Keep one.")
        named = name
    kind = named or _smallest(wanted)
    wanted = replace(wanted, disk=_disk(wanted.disk))
    if not (has := TYPES.get(kind)):  # It may be newer than our table.
        return kind, wanted
    if not _fits(has, wanted):
        raise InputError(
            f"{kind} has {_describe(has)}, and the job asks for {_describe(wanted)}. "
            "DataSphere's sizes are fixed, so choose another instance."
        )
    return kind, replace(has, gpu_type=wanted.gpu_type, disk=wanted.disk)


def instances_of(job: Job) -> dict[str, Instance]:
    """Return a job's instances by DataSphere's names for them, in order of preference."""
    found: dict[str, Instance] = {}
    for each in (Instance.of(job), *job.fallbacks):
        kind, size = choose_type(each.name, each.resources, each.options.get(TYPE))
        found.setdefault(kind, replace(each, name=each.name or kind, **vars(size)))
    return found


def _smallest(wanted: Resources) -> str:
    # Nobody is to pay for GPUs because of a wish for CPUs.
    same_kind = (name for name, has in TYPES.items() if bool(has.gpus) == bool(wanted.gpus))
    if not (fitting := [name for name in same_kind if _fits(TYPES[name], wanted)]):
        raise InputError(
            f"DataSphere has no instance with {_describe(wanted)}. "
            "`jupyter jobs instances` shows them."
        )
    return min(fitting, key=lambda name: TYPES[name].gpus or 0)


def _fits(has: Resources, wanted: Resources) -> bool:
    return has.covers(wanted) and (wanted.gpu_type or "").lower() in ("", has.gpu_type)


def _disk(size: int | None) -> int | None:
    if size and size > _MAX_DISK * GIB:
        raise InputError("DataSphere gives at most 10 TB of disk. Ask for less.")
    return size and max(_MIN_DISK, -(-size // GIB)) * GIB


def _describe(resources: Resources) -> str:
    return ", ".join(describe_resources(replace(resources, disk=None)).values())
