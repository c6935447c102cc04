"""Answers the service over stdin and stdout. It holds nothing that a job needs."""

from __future__ import annotations

import asyncio
import inspect
import json
import os
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, BinaryIO

from jupyterlab_jobs.backends.agent.operations import Operations
from jupyterlab_jobs.backends.remote.wire import LENGTHS, frame
from jupyterlab_jobs.model.errors import JobsError

_THREADS = 8  # Login nodes limit each user's processes.


def serve() -> None:
    # Whatever else prints must not reach the service.
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    asyncio.run(_Server(replies).run())


class _Server:
    def __init__(self, replies: BinaryIO) -> None:
        self._replies = replies
        self._writer = ThreadPoolExecutor(1)
        self._operations = Operations()
        self._tasks: dict[int, asyncio.Task[None]] = {}

    async def run(self) -> None:
        loop, closed = asyncio.get_running_loop(), asyncio.Event()
        loop.set_default_executor(ThreadPoolExecutor(_THREADS))
        threading.Thread(target=self._read, args=[loop, closed.set], daemon=True).start()
        await closed.wait()

    def _read(self, loop: asyncio.AbstractEventLoop, on_close: Callable[[], None]) -> None:
        requests = sys.stdin.buffer
        while len(head := requests.read(LENGTHS.size)) == LENGTHS.size:
            lengths = LENGTHS.unpack(head)
            text, data = map(requests.read, lengths)
            if (len(text), len(data)) != lengths:
                break
            loop.call_soon_threadsafe(self._begin, json.loads(text), data)
        loop.call_soon_threadsafe(on_close)

    def _begin(self, request: dict[str, Any], data: bytes) -> None:
        number = request["id"]
        if "op" in request:
            self._tasks[number] = asyncio.create_task(self._answer(request, data))
            self._tasks[number].add_done_callback(lambda _: self._tasks.pop(number))
        elif number in self._tasks:  # The service no longer waits for it.
            self._tasks[number].cancel()

    async def _answer(self, request: dict[str, Any], data: bytes) -> None:
        operation, arguments = getattr(self._operations, request["op"]), request["arguments"]
        if data:
            arguments["data"] = data
        try:
            if inspect.iscoroutinefunction(operation):
                value = await operation(**arguments)
            else:
                value = await asyncio.to_thread(operation, **arguments)
            value, data = value if isinstance(value, tuple) else (value, b"")
            reply = frame({"id": request["id"], "value": value}, data)
        except JobsError as error:
            reply = frame({"id": request["id"], "code": error.code, "message": str(error)})
        except Exception as error:
            cause = str(error) if isinstance(error, OSError) else traceback.format_exc(-2)
            message = f"On {os.uname().nodename}: {cause}."
            reply = frame({"id": request["id"], "code": JobsError.code, "message": message})
        self._writer.submit(self._write, reply)

    def _write(self, reply: bytes) -> None:
        self._replies.write(reply)
        self._replies.flush()
