"""The cell's line to the runner, and the interrupt with which the runner stops it."""

from __future__ import annotations

import base64
import json
import os
import signal
import socket
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any


class JobStopped(KeyboardInterrupt):
    """Raised in the cell when its job is killed or reaches its time limit."""


class Channel:
    def __init__(self, descriptor: int) -> None:
        os.set_inheritable(descriptor, False)
        self._socket = socket.socket(fileno=descriptor)
        self._reader = self._socket.makefile("rb")
        self._lock = threading.RLock()
        self._pid = os.getpid()
        self._may_interrupt = self._stop_is_due = False
        signal.signal(signal.SIGTERM, self._on_stop)
        # Process pools end their workers with SIGTERM.
        os.register_at_fork(after_in_child=self._restore_sigterm)

    def brief(self) -> Any:
        return json.loads(self._reader.readline())

    def send(self, message: dict[str, Any]) -> None:
        """Returns once the runner has stored the message, which keeps it in order with prints."""
        if os.getpid() != self._pid:  # A forked child would garble the line, but it can print.
            if text := message.get("data", {}).get("text/plain"):
                print(text)
            return
        line = _encode(message)
        with self._lock, self._holding_interrupts():
            self._socket.sendall(line)
            self._reader.readline()

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        self._may_interrupt = True
        try:
            self._raise_if_due()
            yield
        finally:
            self._may_interrupt = False

    @contextmanager
    def _holding_interrupts(self) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        allowed, self._may_interrupt = self._may_interrupt, False
        try:
            yield
        finally:
            self._may_interrupt = allowed
        self._raise_if_due()

    def _on_stop(self, *_: object) -> None:
        self._stop_is_due = True
        self._raise_if_due()

    def _raise_if_due(self) -> None:
        if self._stop_is_due and self._may_interrupt:
            self._stop_is_due = False
            raise JobStopped

    def _restore_sigterm(self) -> None:
        if signal.getsignal(signal.SIGTERM) == self._on_stop:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _encode(message: dict[str, Any]) -> bytes:
    try:
        text = json.dumps(message, default=_jsonable, allow_nan=False)
    except ValueError:  # NaN and the infinities are not JSON. A kernel sends them as text.
        text = json.dumps(json.loads(json.dumps(message, default=_jsonable), parse_constant=str))
    return text.encode() + b"\n"


def _jsonable(value: Any) -> Any:
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if hasattr(value, "tolist"):
        return value.tolist()
    if hasattr(value, "isoformat"):
        return value.isoformat()
    return list(value) if isinstance(value, Iterable) else repr(value)
