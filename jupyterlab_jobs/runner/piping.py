"""Reads what a process prints, and what a cell's process sends, as it comes."""

from __future__ import annotations

import fcntl
import json
import os
import selectors
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from jupyterlab_jobs.runner.cell import pipes
from jupyterlab_jobs.util.host import IS_LINUX

_READ_SIZE = 1 << 20


class Poller:
    def __init__(self) -> None:
        # kqueue tells of a write to a named pipe only once it is whole, so a large one would hang.
        self._selector = selectors.DefaultSelector() if IS_LINUX else selectors.SelectSelector()

    def add(self, descriptor: int, handler: Callable[[], object]) -> None:
        self._selector.register(descriptor, selectors.EVENT_READ, handler)

    def remove(self, descriptor: int) -> None:
        self._selector.unregister(descriptor)

    def step(self, seconds: float) -> None:
        for key, _ in self._selector.select(max(0, seconds)):
            if self._selector.get_map().get(key.fd) is key:  # An earlier handler may remove it.
                key.data()

    def close(self) -> None:
        self._selector.close()


class Streams:
    """The pipes of one process. `take` gets each stream's name and its next bytes."""

    def __init__(self, poller: Poller, take: Callable[[str, bytes], None]) -> None:
        self._poller = poller
        self._take = take
        self._pipes: dict[int, str] = {}

    def add(self, stream: str, descriptor: int) -> None:
        os.set_blocking(descriptor, False)
        _widen(descriptor)
        self._pipes[descriptor] = stream
        self._poller.add(descriptor, partial(self._read, descriptor))

    def drain(self) -> bool:
        """Whether there was anything. One read takes all that a pipe can hold."""
        return any([self._read(descriptor) for descriptor in list(self._pipes)])  # noqa: C419

    def close(self) -> None:
        for descriptor in list(self._pipes):
            self._remove(descriptor)
            os.close(descriptor)

    def _read(self, descriptor: int) -> bool:
        try:
            data = os.read(descriptor, _READ_SIZE)
        except BlockingIOError:
            return False
        if data:
            self._take(self._pipes[descriptor], data)
        else:
            self._remove(descriptor)
        return bool(data)

    def _remove(self, descriptor: int) -> None:
        self._poller.remove(descriptor)
        del self._pipes[descriptor]


class CellLine:
    """To a cell's process, which finds it in the brief's `scratch`."""

    def __init__(
        self,
        poller: Poller,
        streams: Streams,
        brief: dict[str, Any],
        handle: Callable[[dict[str, Any]], None],
    ) -> None:
        self._poller, self._streams, self._handle = poller, streams, handle
        self._unparsed = bytearray()
        scratch = Path(brief["scratch"])
        (scratch / pipes.BRIEF).write_text(json.dumps(brief))
        self._messages = named_pipe(scratch / pipes.MESSAGES)
        self._answers = named_pipe(scratch / pipes.ANSWERS)
        _widen(self._messages)
        poller.add(self._messages, self._read)

    def close(self) -> None:
        self._poller.remove(self._messages)
        os.close(self._messages)
        os.close(self._answers)

    def _read(self) -> None:
        """The cell waits for our answer, so what it printed before comes before, and no more."""
        self._unparsed += (data := os.read(self._messages, _READ_SIZE))
        if data.endswith(b"\n"):
            message, self._unparsed = json.loads(self._unparsed), bytearray()
            self._streams.drain()
            self._handle(message)
            os.write(self._answers, b"\n")


def named_pipe(path: Path) -> int:
    """Open at both ends, so that no side waits for the other."""
    os.mkfifo(path, 0o600)
    return os.open(path, os.O_RDWR)


def _widen(pipe: int) -> None:
    with suppress(AttributeError, OSError):  # Linux only. Fewer wake-ups in a flood.
        fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, _READ_SIZE)
