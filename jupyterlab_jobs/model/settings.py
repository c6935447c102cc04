"""One backend's entry in the configuration."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(frozen=True)
class BackendSettings:
    name: str
    type: str
    # What the machine offers to jobs. None: all that it has.
    cpus: int | None = None
    memory: int | None = None
    gpu_ids: list[str] | None = None
    shared_paths: list[str] = field(default_factory=list)
