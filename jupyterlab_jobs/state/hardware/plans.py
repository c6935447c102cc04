"""What in the user's variables came from asking about the hardware."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

NOTEBOOK = "__main__"


class Choice(NamedTuple):
    """`target` is to be what `expression` gives, both in the globals of `module`."""

    module: str
    target: str
    expression: str


class Placement(NamedTuple):
    """The variable `name` of `module` was put on the device that `expression` gives in `scope`."""

    module: str
    name: str
    scope: str
    expression: str
    device: str | None
    """What that gives in the notebook."""
    moves_tensors: bool = True
    """Whether loose tensors were, besides the weights of models."""
    moves_datasets: bool = False


class Doubt(NamedTuple):
    """Something that depends on the hardware in a way that a job cannot follow."""

    module: str
    name: str
    statement: str
    expression: str
    answer: str
    """What `expression` gives in the notebook."""

    def __str__(self) -> str:
        name = self.name if self.module == NOTEBOOK else f"{self.module}.{self.name}"
        is_variable = self.module == NOTEBOOK and self.name != "torch"
        return (
            f"{name} was set up for the notebook's hardware by `{self.statement}`, and the job's "
            "differs. Move that statement into the job's cell."
            + f" To use it as it is, add --send {name}."
            * is_variable
        )


@dataclass
class Plan:
    choices: list[Choice] = field(default_factory=list)
    placements: list[Placement] = field(default_factory=list)
    doubts: list[Doubt] = field(default_factory=list)
    caches: list[tuple[str, str]] = field(default_factory=list)
    """The module and the name of each cached function that remembers an answer."""
