"""Tells open streams what changed. A slow reader skips to the latest, and holds no backlog."""

from __future__ import annotations

import asyncio
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Literal

Topic = Literal["job", "output", "displays", "readings", "deleted", "schedule"]


class Subscription:
    def __init__(self) -> None:
        self._pending: dict[tuple[Topic, str], None] = {}
        self._ready = asyncio.Event()

    def add(self, topic: Topic, job_id: str) -> None:
        self._pending[topic, job_id] = None
        self._ready.set()

    def wake(self) -> None:
        self._ready.set()

    async def next(self, patience: float) -> list[tuple[Topic, str]]:
        """What changed since the last call. Empty if nothing did in time."""
        with suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._ready.wait(), patience)
        self._ready.clear()
        changes, self._pending = list(self._pending), {}
        return changes


class Updates:
    def __init__(self) -> None:
        self._by_job: dict[str | None, set[Subscription]] = defaultdict(set)

    def publish(self, topic: Topic, job_id: str) -> None:
        for key in (None, job_id):
            for subscription in self._by_job.get(key, ()):
                subscription.add(topic, job_id)

    @contextmanager
    def subscribe(self, subscription: Subscription, job_id: str | None = None) -> Iterator[None]:
        """To one job, or to all."""
        self._by_job[job_id].add(subscription)
        try:
            yield
        finally:
            self._by_job[job_id].remove(subscription)
            if not self._by_job[job_id]:
                del self._by_job[job_id]
