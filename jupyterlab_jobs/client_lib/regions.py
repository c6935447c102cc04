"""Maps ML Space's regions and instance types to backends and instances."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

from jupyterlab_jobs.client_lib.parameters import ClusterType, enum_member
from jupyterlab_jobs.model.backends import READY, BackendTraits, Node
from jupyterlab_jobs.model.errors import InputError
from jupyterlab_jobs.model.job import Instance, Resources
from jupyterlab_jobs.model.spec import Placement
from jupyterlab_jobs.model.text.tables import format_table
from jupyterlab_jobs.model.text.units import describe_resources, format_size
from jupyterlab_jobs.python_api.client import warn
from jupyterlab_jobs.service_client import ServiceClient
from jupyterlab_jobs.storage.records import from_json

_OUT_OF_USE = re.compile("down|drain|drng|fail|maint|offline|unknown", re.IGNORECASE)


@dataclass(frozen=True, repr=False)
class TextTable:
    """Rows that print as a table."""

    columns: list[str]
    rows: list[list[str]]

    def __repr__(self) -> str:
        return format_table([self.columns, *self.rows])


def placement(service: ServiceClient, region: str | None, instance_type: str) -> Placement:
    """Return where a job runs. An instance named REGION/TYPE wins, and may be on any backend."""
    names = {instance.name for instance in service.instances()}
    if region and f"{region}/{instance_type}" in names:
        return Placement([f"{region}/{instance_type}"])
    backend = _backend_named(service, region)
    has_catalogue = backend and backend_traits(service)[backend].has_catalogue
    if not (backend and (has_catalogue or instance_type in names)):
        name = f"{region}/{instance_type}" if region else instance_type
        lacking = f"region {str(region)!r}" if instance_type in names else repr(instance_type)
        raise InputError(
            f"The configuration has no {lacking}. Say where it runs in jupyter_jobs.yaml, as in:\n"
            f"  instances:\n    {name}: {{backend: local, cpus: 4, memory: 16GB, gpus: 1}}\n"
            f"For ML Space itself, add a backend {{type: mlspace, region: {region or 'REGION'}}}. "
            "`jupyter jobs instances` lists the instances and backends that there are."
        )
    return Placement([instance_type], backend if region else None)


def backend_traits(service: ServiceClient) -> dict[str, BackendTraits]:
    found = service.configuration()["traits"]
    return {name: from_json(BackendTraits, each) for name, each in found.items()}


def backend_of(service: ServiceClient, region: str | None) -> str:
    if backend := _backend_named(service, region):
        return backend
    for instance in service.instances():
        if instance.name.startswith(f"{region}/"):
            return instance.backend
    raise InputError(
        f"The configuration has no region {str(region)!r}. In jupyter_jobs.yaml, give a backend "
        f"that name or `region`, or add an instance named {region}/TYPE."
    )


def smallest_instance(service: ServiceClient, backend: str) -> str | None:
    """Return the first type in a backend's own catalogue, since it may have no default."""
    if not backend_traits(service)[backend].has_catalogue:
        return None
    names = (each.name for each in service.instances())
    return next((name for name in names if name.startswith(f"{backend}/")), None)


def get_instance_types(
    cluster_type: str = ClusterType.MT, regions: str | Sequence[str] | None = None
) -> TextTable:
    """List the values that `instance_type` takes, in these regions or in all."""
    enum_member(ClusterType, "cluster type", cluster_type)
    asked = [regions] if isinstance(regions, str) else regions
    service = ServiceClient()
    rows = []
    for region, key, each in (found for one in asked or [""] for found in _instances(service, one)):
        memory = format_size(each.memory) if each.memory else ""
        rows.append([region, key, memory, str(each.cpus or ""), str(each.gpus or 0)])
    return TextTable(["region", "instance_type", "memory", "cpu", "gpu"], rows)


def get_available_resources_count(
    region: str | None = None, allocation_name: str | None = None
) -> TextTable:
    """Count the jobs of each instance type that would fit now, or give `?` if unknown."""
    if allocation_name:
        warn("allocation_name has no effect here, so the backend's own allocation is counted.")
    service = ServiceClient()
    found = _instances(service, region)
    states = {state.name: state for state in service.backends()}
    for name in dict.fromkeys(each.backend for _, _, each in found):
        if states[name].state != READY:
            warn(states[name].message or f"{name} does not answer.")
    rows = []
    for _, key, each in found:
        needs = Resources(each.cpus, each.memory, each.gpus, each.gpu_type)
        count = _count_fitting(key, needs, states[each.backend].nodes)
        words = ", ".join(describe_resources(needs).values())
        rows.append([key if region else each.name, words, str(count)])
    return TextTable(["instance type", "name", "workers count"], rows)


def _backend_named(service: ServiceClient, region: str | None) -> str | None:
    """Return the backend with that name or alias, preferring the default one."""
    default, traits = service.configuration()["default"], backend_traits(service)
    if not region or region in traits:
        return str(region or default)
    return next((name for name in (default, *traits) if region in traits[name].aliases), None)


def _instances(service: ServiceClient, region: str | None) -> list[tuple[str, str, Instance]]:
    """Return the instances, each with the region and the type by which a job asks for it."""
    if region:
        backend_of(service, region)
    found, traits = [], backend_traits(service)
    for instance in service.instances():
        prefix, _, key = instance.name.rpartition("/")
        names = [prefix or instance.backend]
        if (theirs := traits[instance.backend]).has_catalogue and theirs.aliases:
            if prefix != instance.backend:  # The region's own types, without our aliases for them.
                continue
            names = [*theirs.aliases, *names]
        if not region or region in names:
            found.append((names[0], key, instance))
    return found


def _count_fitting(key: str, needs: Resources, nodes: list[Node]) -> int | str:
    if of_the_type := [node for node in nodes if node.name == key]:
        counts = [node.available for node in of_the_type]
    else:
        counts = [_count_fitting_on(node, needs) for node in nodes]
    return sum(filter(None, counts)) if counts and None not in counts else "?"


def _count_fitting_on(node: Node, needs: Resources) -> int | None:
    if _OUT_OF_USE.search(node.state):
        return 0
    fits = []
    for name in ("cpus", "memory", "gpus"):
        if need := getattr(needs, name):
            if (free := getattr(node.free, name)) is None and getattr(node.total, name):
                return None
            fits.append((free or 0) // need)
    return min(fits, default=None)
