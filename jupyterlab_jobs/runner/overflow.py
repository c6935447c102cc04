"""What a job prints beyond the limit of its log. Only the end is kept, until the job is over."""

from __future__ import annotations

from collections import deque
from typing import NamedTuple


class Run(NamedTuple):
    stream: str
    data: bytes
    rank: int | None


class Overflow:
    def __init__(self, most: int) -> None:
        self._most = most
        self._runs: deque[Run] = deque()
        self._size = 0
        self.dropped = 0

    def add(self, run: Run) -> None:
        self._runs.append(run)
        self._size += len(run.data)
        while self._size - len(self._runs[0].data) >= self._most:
            gone = len(self._runs.popleft().data)
            self._size -= gone
            self.dropped += gone

    def take(self) -> list[Run]:
        runs, self._runs, self._size = list(self._runs), deque(), 0
        return runs
