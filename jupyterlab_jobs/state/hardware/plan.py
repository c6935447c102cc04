"""The stored record of what in the user's variables depends on the hardware."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from jupyterlab_jobs.model.errors import StateError
from jupyterlab_jobs.state.hardware.expressions import BEST_DEVICE, best_device

NOTEBOOK = "__main__"


class HardwareChoice(NamedTuple):
    """A `target` to set to the value of `expression`, both in the globals of `module`."""

    module: str
    target: str
    expression: str


class DevicePlacement(NamedTuple):
    """A variable of `module` to move to the device that `expression` gives in `scope`."""

    module: str
    name: str
    scope: str
    expression: str
    device: str | None
    """What that gives in the notebook."""
    moves_tensors: bool = True
    """Whether to move other tensors too, besides the weights of models."""
    moves_datasets: bool = False


class HardwareAssumption(NamedTuple):
    """A variable that cannot be adapted, and is right only if `expression` gives `answer`."""

    module: str
    name: str
    statement: str
    expression: str
    answer: str  # a repr

    def __str__(self) -> str:
        name = self.name if self.module == NOTEBOOK else f"{self.module}.{self.name}"
        is_variable = self.module == NOTEBOOK and self.name != "torch"
        advice = f" To use it as it is, add --send {name}." if is_variable else ""
        return (
            f"{name} was set up for the notebook's hardware by `{self.statement}`, and the job's "
            f"differs. Move that statement into the job's cell.{advice}"
        )


@dataclass
class HardwarePlan:
    """All that a job must choose again, move or check before its cell runs."""

    choices: list[HardwareChoice] = field(default_factory=list)
    placements: list[DevicePlacement] = field(default_factory=list)
    assumptions: list[HardwareAssumption] = field(default_factory=list)
    caches: list[tuple[str, str]] = field(default_factory=list)
    """The module and the name of each cached function that remembers an answer."""


def check_assumptions(plan: HardwarePlan, gpus: int | None) -> None:
    """Raise StateError if a job with that many GPUs would break an assumption.

    With None the number is not known yet. The job checks all assumptions itself in any case.
    """
    if gpus is None or not plan.assumptions:
        return
    here = repr(best_device())
    violated = [
        str(assumption)
        for assumption in plan.assumptions
        if ("cuda" in (assumption.answer if assumption.expression == BEST_DEVICE else here))
        != bool(gpus)
        # A test for several GPUs has the same answer for one as for none.
        and not (gpus == 1 and "device_count() > 1" in assumption.expression)
    ]
    if violated:
        raise StateError("\n".join((*violated, "Nothing was submitted.")))
