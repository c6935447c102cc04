"""Reads a process's output, and a cell's messages, as they arrive."""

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

from jupyterlab_jobs.runner.cell.channel import ACKS_PIPE, CONFIG_FILE, MESSAGES_PIPE
from jupyterlab_jobs.util.host import IS_LINUX

_READ_SIZE = 1 << 20


class Poller:
    """Calls a handler whenever its descriptor is ready to read."""

    def __init__(self) -> None:
        # kqueue reports a write to a named pipe only once it is done, so a large one would hang.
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


class OutputPipes:
    """The output pipes of one process. `on_output` gets a stream's name and its next bytes."""

    def __init__(self, poller: Poller, on_output: Callable[[str, bytes], None]) -> None:
        self._poller = poller
        self._on_output = on_output
        self._pipes: dict[int, str] = {}

    def add(self, stream: str, descriptor: int) -> None:
        os.set_blocking(descriptor, False)
        _enlarge(descriptor)
        self._pipes[descriptor] = stream
        self._poller.add(descriptor, partial(self._read, descriptor))

    def drain(self) -> bool:
        """Read all that is waiting, and return whether there was anything."""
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
            self._on_output(self._pipes[descriptor], data)
        else:
            self._remove(descriptor)
        return bool(data)

    def _remove(self, descriptor: int) -> None:
        self._poller.remove(descriptor)
        del self._pipes[descriptor]


class CellConnection:
    """The runner's end of a cell's `Channel`. It writes the settings, and reads messages."""

    def __init__(
        self,
        poller: Poller,
        streams: OutputPipes,
        cell_config: dict[str, Any],
        handle: Callable[[dict[str, Any]], None],
    ) -> None:
        self._poller, self._streams, self._handle = poller, streams, handle
        self._unparsed = bytearray()
        scratch = Path(cell_config["scratch"])
        (scratch / CONFIG_FILE).write_text(json.dumps(cell_config))
        self._messages = named_pipe(scratch / MESSAGES_PIPE)
        self._acks = named_pipe(scratch / ACKS_PIPE)
        _enlarge(self._messages)
        poller.add(self._messages, self._read)

    def close(self) -> None:
        self._poller.remove(self._messages)
        os.close(self._messages)
        os.close(self._acks)

    def _read(self) -> None:
        """Handle a message after draining earlier output. The cell waits, so the order is kept."""
        self._unparsed += (data := os.read(self._messages, _READ_SIZE))
        if data.endswith(b"\n"):
            message, self._unparsed = json.loads(self._unparsed), bytearray()
            self._streams.drain()
            self._handle(message)
            os.write(self._acks, b"\n")


def named_pipe(path: Path) -> int:
    """Create a named pipe and open both its ends, so that neither side blocks on opening it."""
    os.mkfifo(path, 0o600)
    return os.open(path, os.O_RDWR)


def _enlarge(pipe: int) -> None:
    with suppress(AttributeError, OSError):  # Linux only. Heavy output then needs fewer reads.
        fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, _READ_SIZE)
