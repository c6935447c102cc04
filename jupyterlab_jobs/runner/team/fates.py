"""What became of each rank, and which of them failed first."""

from __future__ import annotations

import math
import time
from dataclasses import dataclass, field
from typing import Any

from jupyterlab_jobs.runner.journal import stderr_tail
from jupyterlab_jobs.runner.outcomes import cause_in
from jupyterlab_jobs.runner.team.gathering import Member

_EXITING_SECONDS = 30


@dataclass(eq=False)
class Fate:
    rank: int
    member: Member
    is_alive: bool = True
    returncode: int = 0
    memory_ran_out: bool = False
    is_saving: bool = False
    was_stopped: bool = False  # by us
    report: dict[str, Any] | None = None  # a cell's last message
    errors: list[dict[str, Any]] = field(default_factory=list)  # that a cell has shown
    stderr: bytes = b""
    complained_at: float = math.inf
    raised_at: float = math.inf
    ended_at: float = math.inf

    def __str__(self) -> str:
        return f"Rank {self.rank} on {self.member.node}"

    def complain(self, data: bytes) -> None:
        self.stderr = stderr_tail(self.stderr, data)
        if cause_in(data.decode(errors="replace")) and not self.was_stopped:
            self.complained_at = time.monotonic()

    @property
    def error(self) -> dict[str, Any] | None:
        error = (self.report or {}).get("results", {}).get("error")
        return error if error and error["ename"] != "JobStopped" else None

    @property
    def failed_at(self) -> float:
        """A rank that raises can take longer to exit than those which then lose their peer."""
        if self.raised_at < math.inf or not self.returncode:
            return self.raised_at
        if self.report and "results" in self.report:  # How it ended no longer matters.
            return math.inf
        is_recent = 0 <= self.ended_at - self.complained_at < _EXITING_SECONDS
        # One that we stopped may only have logged an error, and gone on.
        is_fatal = not self.was_stopped or b"Traceback" in self.stderr
        if is_recent and is_fatal and cause_in(self.stderr.decode(errors="replace")):
            return self.complained_at
        return math.inf if self.was_stopped else self.ended_at


def first_to_fail(fates: list[Fate]) -> Fate | None:
    failed = [fate for fate in fates if fate.failed_at < math.inf]
    return min(failed, key=lambda fate: fate.failed_at, default=None)
