"""HTTP to the service. Every request is safe to repeat, so a service that died is no error.

It uses urllib: httpx takes longer to import than a job takes, and logs among the user's own lines.
"""

from __future__ import annotations

import json
import time
from collections.abc import Callable, Iterator
from http.client import HTTPException, HTTPResponse
from typing import Any
from urllib import request as urllib
from urllib.parse import urlencode

from jupyterlab_jobs.model.errors import InputError, ServiceError, error_from_code
from jupyterlab_jobs.model.limits import REQUEST_BYTES
from jupyterlab_jobs.model.text.units import format_size
from jupyterlab_jobs.service_client.discovery import Endpoint, ensure_service
from jupyterlab_jobs.storage.layout import Home

_PAUSES = (0, 0.05, 0.2, 0.5, 1, 2)
_TIMEOUT_SECONDS = 120  # Streams are pinged every 15 s, so a longer silence is a dead link.
_BROKEN = (OSError, HTTPException)


class Connection:
    def __init__(self, home: Home) -> None:
        self._home = home
        self._opener: urllib.OpenerDirector | None = None

    def endpoint(self) -> Endpoint:
        """Looked up for each request: the port of a dead service may be a stranger's by now."""
        endpoint = ensure_service(self._home, check_config=self._opener is None)
        self._opener = self._opener or _opener(is_secure=endpoint.url.startswith("https://"))
        return endpoint

    def request(self, method: str, route: str, body: Any = None, **params: Any) -> bytes:
        content = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        if content and len(content) > REQUEST_BYTES:
            raise InputError(
                f"The request is {format_size(len(content))}, and the service takes at most "
                f"{format_size(REQUEST_BYTES)}. Put large data in a variable or a file, and not in "
                "a cell's text or an option."
            )
        pauses = iter(_PAUSES)
        while True:
            try:
                with self._send(method, route, content, params) as response:
                    return response.read()
            except _BROKEN as error:
                self._pause(pauses, error)

    def lines(self, route: str, params: Callable[[], dict[str, Any]]) -> Iterator[dict[str, Any]]:
        """JSON lines up to one of type `end`. `params` is asked anew at each reconnection."""
        pauses = iter(_PAUSES)
        while True:
            try:
                with self._send("GET", route, None, params()) as response:
                    for line in _whole_lines(response):
                        pauses = iter(_PAUSES)
                        item = json.loads(line)
                        yield item
                        if item["type"] == "end":
                            return
                raise HTTPException("the stream ended early")
            except _BROKEN as error:
                self._pause(pauses, error)

    def _send(
        self, method: str, route: str, content: bytes | None, params: dict[str, Any]
    ) -> HTTPResponse:
        endpoint = self.endpoint()
        assert self._opener
        given = {key: _as_text(value) for key, value in params.items() if value is not None}
        url = f"{endpoint.url}/api/v1/{route}?{urlencode(given, errors='replace')}"
        headers = {**endpoint.headers, "Content-Type": "application/octet-stream"}
        request = urllib.Request(url, content, headers, method=method)
        response: HTTPResponse = self._opener.open(request, timeout=_TIMEOUT_SECONDS)
        if response.status < 300:
            return response
        try:
            with response:
                problem = json.loads(response.read())
            raise error_from_code(problem["code"], problem["message"])
        except (ValueError, LookupError, TypeError):
            message = f"{endpoint.url} answered {response.status}, and not as a job service does."
            raise ServiceError(message) from None

    def _pause(self, pauses: Iterator[float], error: Exception) -> None:
        if (pause := next(pauses, None)) is None:
            raise ServiceError(
                f"Cannot reach the job service at {self.endpoint().url} "
                f"({getattr(error, 'reason', error)}). Jobs that it started go on. "
                "Check it with `jupyter jobs service status`."
            ) from None
        time.sleep(pause)


def _opener(*, is_secure: bool) -> urllib.OpenerDirector:
    """It follows no redirect, which would get the token. A proxy cannot reach loopback."""
    opener = urllib.OpenerDirector()
    opener.add_handler(urllib.HTTPHandler())
    for handler in (urllib.HTTPSHandler, urllib.ProxyHandler) if is_secure else ():
        opener.add_handler(handler())
    return opener


def _as_text(value: object) -> str:
    return str(int(value) if isinstance(value, bool) else value)


def _whole_lines(response: HTTPResponse) -> Iterator[bytes]:
    """A dying service may cut the last one short."""
    start: list[bytes] = []
    while piece := response.read1(1 << 20):
        *ends, rest = piece.split(b"\n")
        for end in ends:
            yield b"".join((*start, end))
            start.clear()
        start.append(rest)
