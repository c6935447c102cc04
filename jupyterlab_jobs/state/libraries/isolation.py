"""Runs code a second time while blocking its output, writes, programs and connections."""

from __future__ import annotations

import builtins
import contextlib
import io
import os
import socket
import subprocess
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from jupyterlab_jobs.state.imports import output_muted
from jupyterlab_jobs.state.introspection import attribute_replaced
from jupyterlab_jobs.state.session import PythonSession

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT


class SideEffect(BaseException):
    """A blocked call was made. It is no `Exception`, so the code cannot try another way."""


def _opens_to_write(_file: Any, mode: str = "r", *_: Any, **__: Any) -> bool:
    return not set(mode).isdisjoint("wax+")


def _always(*_: Any, **__: Any) -> bool:
    return True


_BLOCKED_CALLS: list[tuple[Any, str, Callable[..., Any], str]] = [
    (builtins, "open", _opens_to_write, "writes a file"),
    (io, "open", _opens_to_write, "writes a file"),
    (os, "open", lambda _path, flags, *_, **__: flags & _WRITING, "writes a file"),
    *((os, name, _always, "changes files") for name in ("remove", "unlink", "rename", "replace")),
    (os, "mkdir", lambda path, *_, **__: not os.access(path, os.F_OK), "makes a folder"),
    (os, "rmdir", _always, "changes files"),
    (os, "system", _always, "starts a program"),
    (subprocess.Popen, "__init__", _always, "starts a program"),
    (socket, "getaddrinfo", _always, "uses the network"),
    *((socket.socket, name, _always, "uses the network") for name in ("connect", "bind")),
]


@contextlib.contextmanager
def without_side_effects(session: PythonSession) -> Iterator[None]:
    """Drop output, and raise SideEffect for a write, a connection or a new program.

    It patches functions, since an audit hook could never be removed and would slow every `id()`.
    """
    top = sys._getframe(2)
    thread: int | None = threading.get_ident()

    def is_ours() -> bool:
        """Whether the call comes from the guarded code, and not from an import or a thread."""
        frame: Any = sys._getframe()
        while frame not in (None, top) and "importlib._bootstrap" not in frame.f_code.co_filename:
            frame = frame.f_back
        return threading.get_ident() == thread and frame is top

    def guarded(original: Any, applies: Callable[..., Any], what: str) -> Any:
        def call(*arguments: Any, **keywords: Any) -> Any:
            if is_ours() and applies(*arguments, **keywords):
                raise SideEffect(what)
            return original(*arguments, **keywords)

        return call

    with contextlib.ExitStack() as stack:
        for owner, name, applies, what in _BLOCKED_CALLS:
            stack.enter_context(
                attribute_replaced(owner, name, guarded(getattr(owner, name), applies, what))
            )
        stack.enter_context(session.display_muted())
        stack.enter_context(attribute_replaced(warnings, "showwarning", _always))
        stack.enter_context(output_muted())
        try:
            yield
        finally:
            thread = None
