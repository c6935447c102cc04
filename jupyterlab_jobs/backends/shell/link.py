"""One connection to an agent, which carries any number of calls at once."""

from __future__ import annotations

import asyncio
import itertools
import json
import tempfile
from collections.abc import Mapping
from contextlib import nullcontext, suppress
from typing import IO, Any

from jupyterlab_jobs.backends.remote.bundle import bundle
from jupyterlab_jobs.backends.remote.wire import LENGTHS, frame
from jupyterlab_jobs.backends.shell import bootstrap
from jupyterlab_jobs.model.errors import UnreachableError, error_from_code

_BUFFER = 1 << 22
_START_SECONDS = 60

Reply = tuple[Any, bytes]


class Link:
    def __init__(self, name: str, process: asyncio.subprocess.Process, errors: IO[bytes]) -> None:
        assert process.stdin
        assert process.stdout
        self._name = name
        self._process = process
        self._requests, self._replies = process.stdin, process.stdout
        self._errors = errors
        self._numbers = itertools.count()
        self._waiting: dict[int, asyncio.Future[Reply]] = {}
        self._sending_data = asyncio.Lock()
        self._listener: asyncio.Task[None]

    @classmethod
    async def open(
        cls, name: str, shell: list[str], environment: Mapping[str, str], script: bytes
    ) -> Link:
        # A file, not a pipe: the ssh of a jump host may hold it open after ours has ended.
        errors = tempfile.TemporaryFile()  # noqa: SIM115
        try:
            process = await asyncio.create_subprocess_exec(
                *shell,
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                stderr=errors,
                env=environment,
                limit=_BUFFER,
                start_new_session=True,  # with no terminal to prompt at
            )
        except OSError as error:
            raise UnreachableError(f"Cannot run {shell[0]}: {error.strerror}.") from None
        link = cls(name, process, errors)
        try:
            await asyncio.wait_for(link._start(script), _START_SECONDS)
        except BaseException as error:
            link._end()
            if isinstance(error, asyncio.TimeoutError):
                raise link._broken(f"No answer came in {_START_SECONDS} seconds") from None
            raise
        link._listener = asyncio.create_task(link._listen())
        return link

    @property
    def is_open(self) -> bool:
        return not self._listener.done()

    async def call(self, op: str, data: bytes = b"", **arguments: Any) -> Reply:
        if not self.is_open:
            raise self._broken()
        number = next(self._numbers)
        reply: asyncio.Future[Reply] = asyncio.get_running_loop().create_future()
        self._waiting[number] = reply
        try:
            # One chunk is buffered at a time, so that on a slow link other calls do not wait long.
            async with self._sending_data if data else nullcontext():
                self._requests.write(frame({"id": number, "op": op, "arguments": arguments}, data))
                if data:
                    with suppress(ConnectionError):  # The listener finds out why.
                        await self._requests.drain()
            return await reply
        finally:
            if self._waiting.pop(number, None) and self.is_open:
                self._requests.write(frame({"id": number}))

    async def ask(self, op: str, **arguments: Any) -> Any:
        return (await self.call(op, **arguments))[0]

    def close(self) -> None:
        self._listener.cancel()

    async def _start(self, script: bytes) -> None:
        self._requests.write(script)
        while line := await self._replies.readline():
            said = line.strip().removeprefix(bootstrap.MARK) if bootstrap.MARK in line else b""
            if said == bootstrap.READY:
                return
            if said == bootstrap.WANTS_CODE:
                self._requests.write(bundle().data)
            elif said.startswith(bootstrap.FAILED):
                raise self._broken(said.removeprefix(bootstrap.FAILED).decode(errors="replace"))
        await self._process.wait()
        raise self._broken()

    async def _listen(self) -> None:
        try:
            while True:
                lengths = LENGTHS.unpack(await self._replies.readexactly(LENGTHS.size))
                text, data = [await self._replies.readexactly(length) for length in lengths]
                self._deliver(json.loads(text), data)
        except (asyncio.IncompleteReadError, ConnectionError):
            pass
        finally:
            self._end()
            while self._waiting:
                if not (reply := self._waiting.popitem()[1]).done():
                    reply.set_exception(self._broken())

    def _deliver(self, message: dict[str, Any], data: bytes) -> None:
        if not (reply := self._waiting.pop(message["id"], None)) or reply.done():
            return
        if "code" in message:
            reply.set_exception(error_from_code(message["code"], message["message"]))
        else:
            reply.set_result((message["value"], data))

    def _end(self) -> None:
        self._requests.close()
        with suppress(ProcessLookupError):
            self._process.terminate()

    def _broken(self, cause: str = "") -> UnreachableError:
        self._errors.seek(0)
        lines = self._errors.read()[-4000:].decode(errors="replace").strip().splitlines()
        cause = cause or " ".join(map(str.strip, lines[-4:])) or "The connection was closed"
        return UnreachableError(f"{self._name} cannot be reached. {cause.rstrip('.')}.")
