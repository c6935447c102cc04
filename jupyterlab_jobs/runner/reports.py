"""Reads the metrics and the progress that a job appends to a file, and journals them."""

from __future__ import annotations

import json
import math
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jupyterlab_jobs.model import events
from jupyterlab_jobs.model.events import PROGRESS, STEP, LatestMetrics, Report
from jupyterlab_jobs.runner.journal import Journal

_EVERY_SECONDS = 0.25
_READ_SIZE = 1 << 18
_MOST_METRICS = 100
_LONGEST_NAME = 100


class Tail:
    """The lines that are added to a file, which need not exist yet."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._at = path.stat().st_size if path.is_file() else 0
        self._unfinished = b""
        self.is_behind = False

    def lines(self, *, is_last: bool) -> list[bytes]:
        try:
            with self._path.open("rb") as file:
                if file.seek(0, 2) < self._at:  # It was written anew.
                    self._at, self._unfinished = 0, b""
                file.seek(self._at)
                data = file.read(_READ_SIZE)
        except OSError:
            data = b""
        self._at += len(data)
        self.is_behind = len(data) == _READ_SIZE
        end = b"\n" if is_last and not self.is_behind else b""
        *lines, rest = (self._unfinished + data + end).split(b"\n")
        self._unfinished = rest[:_READ_SIZE]
        return [line for line in lines if line.strip()]


class Reports:
    def __init__(
        self, journal: Journal, attempt: int, file: Path, datasphere_file: Path | None
    ) -> None:
        """A DataSphere script writes its progress to a file of its own, in percent."""
        self._journal = journal
        self._attempt = attempt
        self._own = Tail(file)
        self._datasphere = datasphere_file and Tail(datasphere_file)
        self._complaints: set[str] = set()
        self.latest = LatestMetrics()
        self.due_at = time.monotonic() + _EVERY_SECONDS

    def take(self, *, is_last: bool = False) -> bool:
        """Whether there was anything new."""
        if time.monotonic() < self.due_at and not is_last:
            return False
        reports = []
        for written in self._written(is_last):
            if report := self._checked(written):
                self.latest.add(report)
                reports.append(report)
        if reports:
            self._journal.reading(events.REPORTS, attempt=self._attempt, reports=reports)
        self.due_at = time.monotonic() + (0 if self._own.is_behind else _EVERY_SECONDS)
        return bool(reports)

    def take_the_rest(self) -> None:
        self.take(is_last=True)
        while self._own.is_behind:
            self.take(is_last=True)

    def _written(self, is_last: bool) -> Iterator[dict[str, Any]]:
        for line in self._own.lines(is_last=is_last):
            if (written := parsed(line)) is None:
                self._complain('A line of metrics is left out: it is not like {"loss": 0.3}.')
            else:
                yield written
        for line in self._datasphere.lines(is_last=is_last) if self._datasphere else ():
            if isinstance(percent := (parsed(line) or {}).get(PROGRESS), float):
                yield {PROGRESS: percent / 100}

    def _checked(self, written: dict[str, Any]) -> Report:
        report: Report = {}
        room = _MOST_METRICS - len(self.latest.metrics)
        for name, value in zip(map(self._journal.masked, written), written.values(), strict=True):
            is_new = name not in (STEP, PROGRESS) and name not in self.latest.metrics
            if not isinstance(value, float | None):
                self._complain(f"The metric {name[:_LONGEST_NAME]!r} is left out: it is no number.")
            elif name == PROGRESS and not (value is not None and 0 <= value <= 1 + 1e-6):
                self._complain("A progress is left out: it must be from 0 to 1.")
            elif is_new and (room <= 0 or len(name) > _LONGEST_NAME):
                self._complain(
                    f"Some metrics are left out: a job has at most {_MOST_METRICS}, "
                    f"with names of up to {_LONGEST_NAME} characters."
                )
            else:
                room -= is_new
                report[name] = value if value is not None and math.isfinite(value) else None
        return report

    def _complain(self, message: str) -> None:
        if message not in self._complaints and len(self._complaints) < _MOST_METRICS:
            self._complaints.add(message)
            self._journal.warn(message)


def parsed(line: bytes) -> dict[str, Any] | None:
    try:
        written = json.loads(line, parse_int=float)
    except (ValueError, RecursionError):
        return None
    return written if isinstance(written, dict) else None
