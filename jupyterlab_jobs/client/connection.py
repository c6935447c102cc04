"""HTTP to the service. Every request is safe to repeat, so a service that died is no error."""

from __future__ import annotations

import json
import logging
import sys
import time
from collections.abc import Callable, Generator, Iterator
from contextvars import ContextVar
from typing import Any, TypeVar, cast

from jupyterlab_jobs.client.discovery import Endpoint, ensure_service
from jupyterlab_jobs.model.errors import InputError, ServiceError, error_from_code
from jupyterlab_jobs.model.layout import Home
from jupyterlab_jobs.model.limits import REQUEST_BYTES
from jupyterlab_jobs.model.units import format_size

# httpx's own command line imports rich, which is slow, and draws from the user's `random`.
if "httpx" not in sys.modules:
    sys.modules["httpx._main"] = None  # type: ignore[assignment]
import httpx

T = TypeVar("T")

_PAUSES = (0, 0.05, 0.2, 0.5, 1, 2)
# Streams are pinged every 15 s, so a longer silence is a dead link.
_TIMEOUT = httpx.Timeout(120, connect=10)


_is_our_request: ContextVar[bool] = ContextVar("is_our_request", default=False)


def _is_somebody_elses(_: logging.LogRecord) -> bool:
    return not _is_our_request.get()


# A notebook that logs at INFO or DEBUG would otherwise show our requests among its own lines.
for _logger in ("httpx", "httpcore.connection", "httpcore.http11"):
    logging.getLogger(_logger).addFilter(_is_somebody_elses)


def _unlogged(call: Callable[..., T], *args: Any, **kwargs: Any) -> T:
    token = _is_our_request.set(True)
    try:
        return call(*args, **kwargs)
    finally:
        _is_our_request.reset(token)


class Connection:
    def __init__(self, home: Home) -> None:
        self._home = home
        self._http: httpx.Client | None = None

    def endpoint(self) -> Endpoint:
        """Looked up for each request: the port of a dead service may be a stranger's by now."""
        endpoint = ensure_service(self._home, check_config=self._http is None)
        if self._http is None:
            # A proxy cannot reach loopback, and loading certificates takes longer than a request.
            plain = endpoint.url.startswith("http://")
            self._http = httpx.Client(timeout=_TIMEOUT, trust_env=not plain, verify=not plain)
        return endpoint

    def request(self, method: str, route: str, body: Any = None, **params: Any) -> httpx.Response:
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
                return self._send(method, route, content, params, stream=False)
            except httpx.TransportError as error:
                self._pause(pauses, error)

    def lines(self, route: str, params: Callable[[], dict[str, Any]]) -> Iterator[dict[str, Any]]:
        """JSON lines up to one of type `end`. `params` is asked anew at each reconnection."""
        pauses = iter(_PAUSES)
        while True:
            try:
                response = self._send("GET", route, None, params(), stream=True)
                pieces = cast("Generator[bytes]", response.iter_bytes())
                try:
                    for line in _split(pieces):
                        pauses = iter(_PAUSES)
                        item = json.loads(line)
                        yield item
                        if item["type"] == "end":
                            return
                finally:
                    _unlogged(pieces.close)
                    _unlogged(response.close)
                raise httpx.ReadError("the stream ended early")
            except httpx.TransportError as error:
                self._pause(pauses, error)

    def close(self) -> None:
        if self._http:
            _unlogged(self._http.close)

    def _send(
        self,
        method: str,
        route: str,
        content: bytes | None,
        params: dict[str, Any],
        *,
        stream: bool,
    ) -> httpx.Response:
        endpoint = self.endpoint()
        assert self._http
        request = self._http.build_request(
            method,
            f"{endpoint.url}/api/v1/{route}",
            params={key: value for key, value in params.items() if value is not None},
            content=content,
            headers={**endpoint.headers, "Content-Type": "application/octet-stream"},
        )
        response = _unlogged(self._http.send, request, stream=stream)
        if response.is_success:
            return response
        try:
            problem = json.loads(_unlogged(response.read))
            raise error_from_code(problem["code"], problem["message"])
        except (ValueError, LookupError, TypeError):
            message = (
                f"{endpoint.url} answered {response.status_code}, and not as a job service does."
            )
            raise ServiceError(message) from None

    def _pause(self, pauses: Iterator[float], error: httpx.TransportError) -> None:
        if (pause := next(pauses, None)) is None:
            raise ServiceError(
                f"Cannot reach the job service at {self.endpoint().url} ({error}). Jobs that it "
                "started go on. Check it with `jupyter jobs service status`."
            ) from None
        time.sleep(pause)


def _split(pieces: Iterator[bytes]) -> Iterator[bytes]:
    """Only whole lines: a dying service may cut the last one short."""
    start: list[bytes] = []
    while piece := _unlogged(next, pieces, b""):
        *ends, rest = piece.split(b"\n")
        for end in ends:
            yield b"".join((*start, end))
            start.clear()
        start.append(rest)
