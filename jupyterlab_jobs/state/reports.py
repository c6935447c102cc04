"""What the rest of the product is told about a transfer."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass
class Mentions:
    """Raw material from which the files and modules of a job are found."""

    strings: set[str] = field(default_factory=set)
    modules: set[str] = field(default_factory=set)

    def update(self, other: Mentions) -> None:
        self.strings |= other.strings
        self.modules |= other.modules


@dataclass(frozen=True)
class Problem:
    """A variable that was left out. It is `certain` that a cell which reads it would fail."""

    name: str
    path: str
    cause: str
    remedy: str
    certain: bool = False

    def __str__(self) -> str:
        subject = "it" if self.path == self.name else self.path
        return f"{self.name} cannot travel: {subject} {self.cause}. {self.remedy}"


@dataclass
class Applied:
    """What a result did to the notebook. `errors` name values that are now out of date."""

    loaded: list[str] = field(default_factory=list)
    deleted: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    value: object = None
