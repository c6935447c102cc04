"""Retrying with pauses.

`retry` makes one call a limited number of times. A loop that never gives up, or that
does more between tries, takes its pauses from a `Backoff`.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, TypeVar

from jupyterlab_jobs.util.timers import timer

if TYPE_CHECKING:
    import asyncio

T = TypeVar("T")

_LONGEST_BACKOFF = timer("backoff", math.inf)


class Backoff:
    """An endless iterator of pauses in seconds, which grow from `first` to `longest`."""

    def __init__(self, first: float, longest: float, factor: float = 2) -> None:
        self.longest = longest
        self._first = self._pause = first
        self._factor = factor

    def __iter__(self) -> Backoff:
        return self

    def __next__(self) -> float:
        pause = min(self._pause, self.longest, _LONGEST_BACKOFF)
        self._pause = pause * self._factor
        return pause

    def reset(self) -> None:
        """Start again from the shortest pause, as after a success."""
        self._pause = self._first


def retry(
    call: Callable[[], T], pauses: Iterable[float], is_transient: Callable[[Exception], bool]
) -> T:
    """Return `call()`, trying again after each of `pauses` while it raises a transient error."""
    for pause in pauses:
        try:
            return call()
        except Exception as error:
            if not is_transient(error):
                raise
        time.sleep(pause)
    return call()


async def wait_for_event(event: asyncio.Event, seconds: float | None) -> bool:
    """Pause for `seconds`, or until `event` is set. Return whether it is set."""
    import asyncio  # slow to import, and the runner and the CLI do without it

    # Before Python 3.12, `wait_for` loses a cancellation that comes just as the event is set.
    waiting = asyncio.ensure_future(event.wait())
    try:
        await asyncio.wait([waiting], timeout=seconds)
    finally:
        waiting.cancel()
    return event.is_set()
