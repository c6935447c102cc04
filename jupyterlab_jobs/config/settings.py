"""`jupyter_jobs.yaml`: backends and instances. None of it is needed."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from pathlib import Path

from jupyter_core.paths import jupyter_config_path

from jupyterlab_jobs.config.catalogue import BUILT_IN
from jupyterlab_jobs.config.yaml_file import Value, read_yaml
from jupyterlab_jobs.model.errors import InputError, unknown
from jupyterlab_jobs.model.job import Instance, Resources
from jupyterlab_jobs.model.settings import BackendSettings
from jupyterlab_jobs.model.spec import Placement
from jupyterlab_jobs.model.units import parse_duration, parse_size

LOCAL = "local"
_BACKEND_KEYS = {LOCAL: ("type", "cpus", "memory", "gpu-ids", "shared-paths")}


@dataclass(frozen=True)
class Choice:
    """One way to meet a request."""

    backend: BackendSettings
    instance: str | None
    resources: Resources


@dataclass
class Settings:
    default_backend: str = LOCAL
    idle_exit: float = 600
    backends: dict[str, BackendSettings] = field(
        default_factory=lambda: {LOCAL: BackendSettings(LOCAL, LOCAL)}
    )
    instances: dict[str, Instance] = field(default_factory=dict)

    def backend(self, name: str) -> BackendSettings:
        if name not in self.backends:
            raise InputError(unknown("backend", name, self.backends))
        return self.backends[name]

    def choices(self, placement: Placement) -> list[Choice]:
        """The ways to meet a request, in the user's order of preference."""
        for name in placement.instances:
            if name not in self.instances:
                listing = "`jupyter jobs instances` lists them all."
                raise InputError(f"{unknown('instance', name, self.instances)} {listing}")
        named = [self.instances[name] for name in placement.instances]
        return [
            Choice(
                self.backend(placement.backend or instance.backend),
                instance.name or None,
                Resources(
                    placement.cpus or instance.cpus,
                    placement.memory or instance.memory,
                    instance.gpus if placement.gpus is None else placement.gpus,
                ),
            )
            for instance in named or [Instance("", self.default_backend)]
        ]


def load_settings() -> Settings:
    """Read the configuration anew, so that an edit needs no restart."""
    settings = Settings()
    sections = _read_sections()
    for name, value in sections.backends.items():
        settings.backends[name] = _backend(name, value)
    if chosen := sections.scalars.get("default-backend"):
        settings.default_backend = chosen.parsed(settings.backend).name
    if idle := sections.scalars.get("idle-exit"):
        settings.idle_exit = idle.parsed(parse_duration)
    for name, size in BUILT_IN.items():
        settings.instances[name] = Instance(name, settings.default_backend, **vars(size))
    for name, value in sections.instances.items():
        settings.instances[name] = _instance(name, value, settings)
    return settings


@dataclass
class _Sections:
    scalars: dict[str, Value] = field(default_factory=dict)
    backends: dict[str, Value] = field(default_factory=dict)
    instances: dict[str, Value] = field(default_factory=dict)


def _read_sections() -> _Sections:
    """Merge the files by key, backend and instance. The user's own win over the system's."""
    if named := os.environ.get("JUPYTERLAB_JOBS_CONFIG"):
        paths = [Path(named).expanduser()]
    else:
        candidates = (Path(folder, "jupyter_jobs.yaml") for folder in jupyter_config_path())
        paths = [path for path in candidates if path.exists()]
    sections = _Sections()
    for document in filter(None, map(read_yaml, reversed(paths))):
        keys = document.mapping(("default-backend", "idle-exit", "backends", "instances"))
        if "backends" in keys:
            sections.backends |= keys.pop("backends").mapping()
        if "instances" in keys:
            sections.instances |= keys.pop("instances").mapping()
        sections.scalars |= keys
    return sections


def _backend(name: str, value: Value) -> BackendSettings:
    declared = value.mapping().get("type")
    kind = declared.text() if declared else LOCAL
    if kind not in _BACKEND_KEYS:
        raise (declared or value).error(unknown("backend type", kind, _BACKEND_KEYS))
    if kind == LOCAL and name != LOCAL:  # Two queues would hand out the same GPU.
        raise value.error(f"This machine has one backend, so name it {LOCAL!r}, not {name!r}.")
    keys = value.mapping(_BACKEND_KEYS[kind])
    shared = keys["shared-paths"].items() if "shared-paths" in keys else []
    return BackendSettings(
        name,
        kind,
        cpus=keys["cpus"].whole_number(1) if "cpus" in keys else None,
        memory=keys["memory"].parsed(parse_size) if "memory" in keys else None,
        gpu_ids=[item.text() for item in keys["gpu-ids"].items()] if "gpu-ids" in keys else None,
        shared_paths=[item.parsed(_absolute_path) for item in shared],
    )


def _absolute_path(text: str) -> str:
    path = Path(text).expanduser()
    if not path.is_absolute():
        raise InputError(f"{text!r} must be an absolute path.")
    return os.path.normpath(path)


def _instance(name: str, value: Value, settings: Settings) -> Instance:
    """Keys that are left out come from the built-in instance of that name, if there is one."""
    if "," in name:
        raise value.error(f"An instance's name cannot hold a comma, as {name!r} does.")
    keys = value.mapping(("backend", "cpus", "memory", "gpus"))
    base = settings.instances.get(name, Instance(name, settings.default_backend, gpus=0))
    return Instance(
        name,
        keys["backend"].parsed(settings.backend).name if "backend" in keys else base.backend,
        keys["cpus"].whole_number(1) if "cpus" in keys else base.cpus,
        keys["memory"].parsed(parse_size) if "memory" in keys else base.memory,
        keys["gpus"].whole_number(0) if "gpus" in keys else base.gpus,
    )
