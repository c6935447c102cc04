"""What this process is known to have done to libraries."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from jupyterlab_jobs.state.libraries.recognising import Home


@dataclass
class Call:
    """A call that changed a library, with the values that it was given."""

    home: Home
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    statement: str
    packages: list[str]
    decorated: list[Any] = field(default_factory=list)
    """What its result was applied to, if it made a decorator."""
    importer: str = ""
    """The user's module whose import made it."""
    is_optional: bool = False
    """Whether a job may go on if it fails there."""

    is_guess: bool = False
    """Whether only its source suggests a change, and not its name. Failing is then reported."""

    def __call__(self) -> None:
        result = self.home.get()(*self.arguments, **self.keywords)
        for definition in self.decorated:
            result(definition)


@dataclass
class Ledger:
    calls: dict[str, Call] = field(default_factory=dict)
    """In the order in which they were last made."""
    attributes: dict[Home, None] = field(default_factory=dict)
    """Those that were assigned. Their present values travel."""
    owners: dict[Home, None] = field(default_factory=dict)
    """Modules and classes that may have been given the user's functions under unknown names."""
    unknown: dict[Home, str] = field(default_factory=dict)
    """The statement of each call whose arguments can no longer be told."""

    def add(self, key: str, call: Call) -> None:
        self.calls.pop(key, None)
        self.calls[key] = call
        self.unknown.pop(call.home, None)
