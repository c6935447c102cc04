"""Adds up what jobs have consumed. A deleted job leaves a line in a ledger, and still counts."""

from __future__ import annotations

import json
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass

from jupyterlab_jobs.model.errors import InputError, unknown
from jupyterlab_jobs.model.job import Job, timestamp
from jupyterlab_jobs.model.maintenance import GROUPINGS, UsageTotal
from jupyterlab_jobs.storage.layout import Home
from jupyterlab_jobs.storage.records import from_json, to_json

_PERIODS = {"day": "%Y-%m-%d", "week": "%G-W%V", "month": "%Y-%m"}


@dataclass(frozen=True)
class _Line:
    id: str
    at: str
    instance: str
    notebook: str
    backend: str
    seconds: float
    cpu_seconds: float
    gpus: int
    price_per_hour: float | None


def keep_in_ledger(home: Home, job: Job) -> bool:
    """False if it could not be written, which must not keep a job from being deleted."""
    try:
        if (line := _line(job)).seconds:
            with home.usage_log.open("a") as ledger:
                ledger.write(f"\n{json.dumps(to_json(line))}")
    except OSError:
        return False
    return True


def totals(
    home: Home, jobs: Iterable[Job], by: list[str], since: float, until: float
) -> list[UsageTotal]:
    """A job counts whole in the period in which it started."""
    if odd := [name for name in by if name not in GROUPINGS]:
        raise InputError(unknown("grouping", odd[0], GROUPINGS))
    found: dict[tuple[str, ...], UsageTotal] = {}
    for line in {line.id: line for line in (*_ledger(home), *map(_line, jobs))}.values():
        if not (line.seconds and since <= timestamp(line.at) < until):
            continue
        group = tuple(_label(line, name) for name in by)
        total, hours = found.setdefault(group, UsageTotal(list(group))), line.seconds / 3600
        total.jobs += 1
        total.hours += hours
        total.cpu_hours += line.cpu_seconds / 3600
        total.gpu_hours += hours * line.gpus
        total.cost += hours * (line.price_per_hour or 0)
        total.unpriced_hours += hours if line.price_per_hour is None else 0
    return [found[group] for group in sorted(found)]


def _line(job: Job) -> _Line:
    so_far = 0 if job.status.ended or job.trials else job.duration or 0
    return _Line(
        job.id,
        job.started_at or job.created_at,
        job.instance or job.backend,
        job.notebook or job.folder,
        job.backend,
        job.usage.seconds + so_far,
        job.usage.cpu_seconds,
        (job.resources.gpus or 0) * job.workers,
        job.price_per_hour and job.price_per_hour * job.workers,
    )


def _label(line: _Line, grouping: str) -> str:
    if grouping in _PERIODS:
        return time.strftime(_PERIODS[grouping], time.localtime(timestamp(line.at)))
    return str(getattr(line, grouping))


def _ledger(home: Home) -> Iterator[_Line]:
    for text in home.usage_log.read_text().splitlines() if home.usage_log.exists() else ():
        with suppress(ValueError, InputError):  # a line that a crash tore
            yield from_json(_Line, json.loads(text))
