"""What a job's events amount to: its charts, its latest metrics and the outputs that it shows."""

from __future__ import annotations

import json
from collections import defaultdict
from contextlib import suppress
from typing import Any

from jupyterlab_jobs.model import events
from jupyterlab_jobs.model.events import STEP, LatestMetrics, metrics_in
from jupyterlab_jobs.service.series import Series
from jupyterlab_jobs.storage.layout import JobFolder

_SLICE_BYTES = 1 << 18
_MOST_DISPLAYS = 1000

_Charts = dict[str, dict[int, Series]]  # by name, then by attempt


class Digest:
    """It reads only what is new, a slice at a time."""

    def __init__(self, folder: JobFolder) -> None:
        self._folder = folder
        self._at = 0
        self._usage: _Charts = defaultdict(lambda: defaultdict(Series))
        self._metrics: _Charts = defaultdict(lambda: defaultdict(Series))
        self._displays: list[tuple[int, str | None]] = []  # places in the events, with display ids
        self._dropped = 0
        self._clears_on_next = False
        self.attempt = 1  # of `latest`
        self.latest = LatestMetrics()
        self.is_behind = False

    def advance(self) -> set[str]:
        """The types of the events that were read, but for text."""
        kinds, stop_at = set(), self._at + _SLICE_BYTES
        with suppress(OSError), self._folder.events.open("rb") as lines:
            lines.seek(self._at)
            while self._at < stop_at and (line := lines.readline()).endswith(b"\n"):
                if b'"type": "text"' not in line[:80]:
                    with suppress(ValueError, LookupError, TypeError):  # A crash tore it.
                        self._take(event := json.loads(line))
                        kinds.add(event["type"])
                self._at += len(line)
        self.is_behind = self._at >= stop_at
        return kinds

    def charts(self) -> dict[str, Any]:
        return {"usage": _drawn(self._usage, "time"), "metrics": _drawn(self._metrics, "step")}

    def displays(self) -> dict[str, Any]:
        return {"displays": [place for place, _ in self._displays], "dropped": self._dropped}

    def _take(self, event: dict[str, Any]) -> None:
        if event["type"] == events.USAGE:
            for name, value in event["sample"].items():
                self._usage[name][event["attempt"]].add(event["time"], value)
        elif event["type"] == events.REPORTS:
            if event["attempt"] != self.attempt:
                self.attempt, self.latest = event["attempt"], LatestMetrics()
            for report in event["reports"]:
                self.latest.add(report)
                for name, value in metrics_in(report).items():
                    self._metrics[name][self.attempt].add(report.get(STEP), value)
        else:
            self._show(event)

    def _show(self, event: dict[str, Any]) -> None:
        """As a cell's output area would."""
        name = event.get("display_id")
        if event["type"] == "update_display":
            self._displays = [
                (self._at if name and name == other else place, other)
                for place, other in self._displays
            ]
            return
        is_clear = event["type"] == "clear"
        if self._clears_on_next if not is_clear else not event["wait"]:
            self._displays, self._dropped = [], 0
        self._clears_on_next = is_clear and event["wait"]
        if event["type"] in ("display", "result", "error"):
            self._displays.append((self._at, name))
            if len(self._displays) > _MOST_DISPLAYS:
                del self._displays[0]
                self._dropped += 1


def _drawn(charts: _Charts, axis: str) -> list[dict[str, Any]]:
    drawn = []
    for name, attempts in charts.items():
        by_step = all(series.has_steps for series in attempts.values())
        lines = [{"attempt": n, **series.line(by_step=by_step)} for n, series in attempts.items()]
        drawn.append({"name": name, "axis": axis if by_step else "count", "lines": lines})
    return drawn
