"""How building reaches the job that it is for. The runner provides it."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol


class CommandResult(NamedTuple):
    code: int
    stdout: str
    stderr: str

    @property
    def complaint(self) -> str:
        """Its last words, on one line."""
        text = self.stderr.strip() or self.stdout.strip() or f"It exited with code {self.code}."
        start = text.find("error: ")
        text = " ".join(text[max(start, 0) :].split())
        return text if len(text) <= 700 else f"{text[:300]} … {text[-400:]}"


class SetupContext(Protocol):
    """`run` and `pause` raise if the job is told to stop meanwhile."""

    def run(
        self, command: list[str], env: Mapping[str, str], *, logged: bool = False
    ) -> CommandResult: ...

    def pause(self, seconds: float) -> None: ...

    def say(self, message: str) -> None:
        """A line for the job's log."""

    def warn(self, message: str) -> None:
        """Something that the user must see."""

    def building(self, what: str) -> AbstractContextManager[None]:
        """Shows that the job waits for this, and then how long it took."""
