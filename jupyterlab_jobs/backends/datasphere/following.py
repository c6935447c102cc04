"""Reads the frames in a job's log, across broken streams."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress

from jupyterlab_jobs.backends.datasphere.api import Api
from jupyterlab_jobs.backends.datasphere.protos import calls
from jupyterlab_jobs.backends.remote.frames import End, Frame, from_line
from jupyterlab_jobs.backends.remote.receiving import Receiver
from jupyterlab_jobs.model.errors import JobsError

_LAST_WORDS = 1000
_LONGEST_PAUSE = 30
_SYSTEM_LOG = ".system.log"


class LogReader:
    """It outlives an outage, so that the log goes on from where it broke."""

    def __init__(self, api: Api, job_id: str, receiver: Receiver) -> None:
        self.end: End | None = None
        self._api = api
        self._job_id = job_id
        self._receiver = receiver
        self._offset = 0  # in units that only DataSphere knows
        self._unread = bytearray()
        self._others = {"stderr": b"", _SYSTEM_LOG: b""}

    @property
    def stderr_tail(self) -> str:
        """Of the command, or else of DataSphere as it set up the machine."""
        said = self._others["stderr"].strip() or self._others[_SYSTEM_LOG].strip()
        return said.decode(errors="replace")

    async def follow(self) -> None:
        """Until the relay has told the end. The job's status says whether it ever will."""
        pause = 0.0
        while not self.end:
            offset = self._offset
            try:
                await self.read()
                longest = self._api.settings.poll
            except JobsError:
                longest = _LONGEST_PAUSE
            pause = min(2 * pause if offset == self._offset and pause else 0.1, longest)
            await asyncio.sleep(pause)

    async def drain(self, seconds: float) -> None:
        """What is left of the log of a job that has ended, as far as it can be had."""
        tries = 3
        while not self.end and tries:
            offset = self._offset
            with suppress(JobsError, asyncio.TimeoutError):
                await asyncio.wait_for(self.read(), seconds)
            tries -= offset == self._offset

    async def read(self) -> None:
        if end := await self._receiver.take(self._frames()):
            self.end = end

    async def _frames(self) -> AsyncGenerator[Frame]:
        async with aclosing(self._lines()) as lines:
            async for line in lines:
                if frame := from_line(line):
                    yield frame

    async def _lines(self) -> AsyncGenerator[str]:
        async with aclosing(self._api.logs(self._job_id, self._offset)) as replies:
            while True:
                while (end := self._unread.find(b"\n")) >= 0:
                    yield self._unread[:end].decode(errors="replace").rstrip("\r")
                    del self._unread[: end + 1]  # only now, since a kill may cut its taking short
                if not (reply := await anext(replies, None)):
                    return
                for message in reply.logs:
                    self._sort(message)
                self._offset = reply.offset

    def _sort(self, message: calls.LogMessage) -> None:
        source = "stderr" if message.standard_stream == calls.ERR else message.file_path
        if message.standard_stream == calls.OUT:
            self._unread += message.content
        elif source in self._others:
            self._others[source] = (self._others[source] + message.content)[-_LAST_WORDS:]
