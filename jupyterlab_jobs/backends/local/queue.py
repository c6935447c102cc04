"""Decides which waiting jobs may start."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Need:
    cpus: int
    memory: int = 0
    gpus: int = 0
    usable_gpus: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Verdict:
    gpu_ids: list[str]
    waits_for: list[str]  # empty if the job may start

    @property
    def message(self) -> str:
        return f"It waits for free {' and '.join(self.waits_for)}."


class Room:
    """What is free on the machine.

    Jobs are considered in order, and one that must wait still sets its share aside. So a later job
    can use what no earlier one needs, and a large job is never starved by a stream of small ones.
    """

    def __init__(self, cpus: int, memory: int) -> None:
        self._all_cpus = self._cpus = cpus
        self._all_memory = self._memory = memory
        self._taken_gpus: set[str] = set()

    @property
    def is_full(self) -> bool:
        return self._cpus <= 0

    def take(self, need: Need, gpu_ids: Iterable[str]) -> None:
        self._cpus -= need.cpus
        self._memory -= need.memory
        self._taken_gpus.update(gpu_ids)

    def consider(self, need: Need) -> Verdict:
        verdict = Verdict(self._free_gpus(need), self.lacks(need))
        self.take(need, verdict.gpu_ids)
        return verdict

    def lacks(self, need: Need) -> list[str]:
        # If the machine was configured smaller since, a job runs once it has all there is.
        lacks = {
            "CPUs": min(need.cpus, self._all_cpus) > self._cpus,
            "memory": need.memory > 0 and min(need.memory, self._all_memory) > self._memory,
            "GPUs": len(self._free_gpus(need)) < need.gpus,
        }
        return [name for name, is_short in lacks.items() if is_short]

    def _free_gpus(self, need: Need) -> list[str]:
        return [gpu for gpu in need.usable_gpus if gpu not in self._taken_gpus][: need.gpus]
