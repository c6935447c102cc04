"""Lists a region's instance types, and chooses one for a job."""

from __future__ import annotations

import re
import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from jupyterlab_jobs.backends.mlspace.api import Session, json_field
from jupyterlab_jobs.backends.mlspace.settings import BASE_IMAGE, INSTANCE_TYPE
from jupyterlab_jobs.backends.protocol import Request
from jupyterlab_jobs.model.backends import Node
from jupyterlab_jobs.model.errors import InputError, unknown
from jupyterlab_jobs.model.job import Resources
from jupyterlab_jobs.model.text.units import describe_resources, format_list

_FRESH_SECONDS = 300
_MIN_PYTHON = 10
_UNITS = {
    "m": 0.001,
    **{prefix: 1000**power for power, prefix in enumerate("kMGT", 1)},
    **{f"{prefix}i": 1024**power for power, prefix in enumerate("KMGT", 1)},
}
_LISTING = "`jupyter jobs instances` lists them."


@dataclass(frozen=True)
class InstanceType:
    """A size of machine, and the images that ML Space lists for it."""

    key: str
    size: Resources
    images: list[str] = field(default_factory=list)
    available: int | None = None  # Only an allocation says.

    def fits(self, wanted: Resources) -> bool:
        model = (wanted.gpu_type or "").lower()
        return self.size.covers(wanted) and model in ("", self.size.gpu_type)

    def as_node(self) -> Node:
        """Describe the type as a node, since ML Space shows no machines."""
        if self.available is None:
            return Node(self.key, self.size, Resources(), "on demand")
        free = self.size.times(min(self.available, 1))
        return Node(self.key, self.size, free, f"{self.available} free", available=self.available)

    def default_image(self) -> str:
        """Return the listed image with the newest Python."""

        def newness(image: str) -> list[int]:
            found = re.search(r"py3\.(\d+)", image)
            tag = re.findall(r"\d+", image.rpartition(":")[2])
            return list(map(int, (found[1] if found else 0, *tag)))

        image = max(self.images, key=newness, default="")
        if newness(image)[0] < _MIN_PYTHON:
            raise InputError(
                f"ML Space lists no image with Python 3.{_MIN_PYTHON} or newer for {self.key}. "
                f"Name one with --image, or as `{BASE_IMAGE}` in the backend's `options`."
            )
        return image


class Catalogue:
    """The instance types that the account may use, cached for a few minutes."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._cache: dict[object, tuple[float, list[InstanceType]]] = {}

    async def types(self, options: Mapping[str, str], *, now: bool = False) -> list[InstanceType]:
        """Return the types in the allocation and queue that the options name, smallest first."""
        given = {**self._session.settings.options, **options}
        names = filter(given.get, ("allocation-name", "queue-name"))
        scope = {name.replace("-", "_"): given[name] for name in names}
        key = (await self._session.credentials(), repr(scope))
        read_at, types = self._cache.get(key, (0, []))
        if now or not types or time.monotonic() - read_at > _FRESH_SECONDS:
            types = sorted(await self._read(scope), key=_size_order)
            self._cache[key] = (time.monotonic(), types)
        return types

    async def choose(self, request: Request, *, now: bool = False) -> InstanceType:
        """Choose a type. Given the size of the type that it chose, it chooses the same again."""
        types = {each.key: each for each in await self.types(request.options, now=now)}
        wanted, settings = request.resources, self._session.settings
        needs = ", ".join(describe_resources(wanted).values()) or "no GPU"
        if named := request.options.get(INSTANCE_TYPE) or request.instance:
            chosen = self._named(named.rpartition("/")[2], types)
            if not chosen.fits(wanted):
                has = ", ".join(describe_resources(chosen.size).values())
                raise InputError(
                    f"The job asks for {needs}, and {chosen.key} has {has}. Choose another type, "
                    "or lower what the job or its instance in the configuration asks for."
                )
            return chosen
        if usual := settings.options.get(INSTANCE_TYPE):
            chosen = self._named(usual, types)
            if chosen.fits(wanted) and wanted.gpus in (None, chosen.size.gpus):
                return chosen
        # Nobody pays for a GPU that they did not ask for.
        for each in types.values():
            if each.fits(wanted) and each.size.gpus == (wanted.gpus or 0):
                return each
        raise InputError(
            f"No instance type of {settings.name} has {needs}, with no further GPU. "
            f"Give --instance one of these: {format_list(list(types), 12)}."
        )

    def _named(self, key: str, types: dict[str, InstanceType]) -> InstanceType:
        if key not in types:
            settings = self._session.settings
            alias = f"{key}: {{backend: {settings.name}, options: {{{INSTANCE_TYPE}: TYPE}}}}"
            raise InputError(
                f"{unknown(f'instance type of {settings.region}', key, types)} {_LISTING} "
                f"To give one this name, configure it under `instances`: {alias}"
            )
        return types[key]

    async def _read(self, scope: dict[str, str]) -> list[InstanceType]:
        region, call = self._session.settings.region, self._session.call
        if not region:
            raise InputError("Neither the backend nor its profile names a `region`. Add that key.")
        configs = await call("GET", "configs", params={"cluster_type": "MT"})
        regions = {each["key"]: each for each in json_field(configs, "regions")}
        listing = regions.get(region, {}).get("instances_types") or []
        types = {each["key"]: _parse_type(each) for each in listing}
        # An account that pays as it goes has no allocation to ask about.
        without = () if scope else (403, 404, 405)
        free = await call("GET", f"instance_types/{region}/available", params=scope, allow=without)
        if free.is_success and (allowed := json_field(free, "instance_types")):
            # The catalogue is no entitlement, and may lack a region that is allocated.
            return [
                replace(types.get(each["key"]) or _parse_type(each), available=each.get("count"))
                for each in allowed
            ]
        if not types:
            raise InputError(f"{unknown('region', region, regions)} Correct the key `region`.")
        return list(types.values())


def _parse_type(entry: dict[str, Any]) -> InstanceType:
    """Read an entry. Where it gives no size, a key such as `a100.1gpu.80vG.12C.96G` does."""
    key, limits = entry["key"], (entry.get("resource") or {}).get("limits") or {}

    def amount(name: str, suffix: str, unit: int = 1) -> int | None:
        if found := re.fullmatch(r"(\d+(?:\.\d+)?)(m|[kMGT]|[KMGT]i)?", str(limits.get(name))):
            return int(float(found[1]) * _UNITS.get(found[2], 1))
        found = re.search(rf"\.(\d+){suffix}(\.|$)", key)
        return int(found[1]) * unit if found else None

    gpus = amount("nvidia.com/gpu", "gpu") or 0
    model = key.partition(".")[0].lower() if gpus else None
    size = Resources(amount("cpu", "C"), amount("memory", "G", 1 << 30), gpus, model)
    images = entry.get("images") or []
    return InstanceType(key, size, [f"{i['name']}:{tag}" for i in images for tag in i["tags"]])


def _size_order(each: InstanceType) -> tuple[int, int, int, str]:
    """Order by size, since ML Space tells no prices."""
    return (each.size.gpus or 0, each.size.cpus or 0, each.size.memory or 0, each.key)
