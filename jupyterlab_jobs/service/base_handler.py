"""What every route shares: the token check, JSON in and out, and errors that users can read."""

from __future__ import annotations

import asyncio
import hmac
import json
import time
from dataclasses import dataclass, field
from types import TracebackType
from typing import Any, TypeVar

from tornado import web
from tornado.iostream import StreamClosedError

from jupyterlab_jobs.blobs import BlobStore
from jupyterlab_jobs.model.errors import (
    InputError,
    JobsError,
    NotFoundError,
    StorageError,
    UnauthorizedError,
    explained,
    is_disk_full,
)
from jupyterlab_jobs.model.spec import JobSpec, Private
from jupyterlab_jobs.model.text.units import parse_duration
from jupyterlab_jobs.service.cleaning import Cleaner
from jupyterlab_jobs.service.desk import Desk
from jupyterlab_jobs.service.records import JobRecords
from jupyterlab_jobs.service.schedules import Schedules
from jupyterlab_jobs.service.supervisor import Supervisor
from jupyterlab_jobs.service.updates import Updates
from jupyterlab_jobs.storage.address import Address
from jupyterlab_jobs.storage.layout import Home
from jupyterlab_jobs.storage.records import from_json, to_json

T = TypeVar("T")


@dataclass
class Context:
    home: Home
    address: Address
    blobs: BlobStore
    records: JobRecords
    supervisor: Supervisor
    desk: Desk
    updates: Updates
    schedules: Schedules
    cleaner: Cleaner
    stopping: asyncio.Event = field(default_factory=asyncio.Event)
    open_requests: set[object] = field(default_factory=set)
    last_busy: float = field(default_factory=time.monotonic)


class BaseHandler(web.RequestHandler):
    keeps_the_service_up = True

    @property
    def context(self) -> Context:
        context: Context = self.settings["context"]
        return context

    def set_default_headers(self) -> None:
        self.set_header("Content-Type", "application/json")
        self.set_header("X-Content-Type-Options", "nosniff")
        self.set_header("Cache-Control", "no-store")

    def compute_etag(self) -> None:
        return None

    def prepare(self) -> None:
        given = self.request.headers.get("Authorization", "").encode()
        if not hmac.compare_digest(given, f"Bearer {self.context.address.token}".encode()):
            raise UnauthorizedError(
                "The service wants its token, as `Authorization: Bearer TOKEN`. "
                "For a service named by JUPYTERLAB_JOBS_URL, set JUPYTERLAB_JOBS_TOKEN."
            )
        if self.keeps_the_service_up:
            self.context.open_requests.add(self)

    def on_finish(self) -> None:
        if self in self.context.open_requests:
            self.context.open_requests.remove(self)
            self.context.last_busy = time.monotonic()

    def body(self, kind: type[T]) -> T:
        try:
            data = json.loads(self.request.body or b"{}")
        except (ValueError, RecursionError) as error:
            raise InputError(f"The request's body is not JSON: {error}") from None
        if isinstance(data, dict) and isinstance(data.get("timeout"), str):
            data["timeout"] = parse_duration(data["timeout"])  # as a user typed it in a form
        return from_json(kind, data, strict=True)

    def check_complete(self, spec: JobSpec, private: Private) -> None:
        if missing := [ref for ref in spec.refs if not self.context.blobs.has(ref)]:
            raise InputError(f"The job's inputs must be stored first: {', '.join(missing)}.")
        if unset := set(spec.secrets) - private.secrets.keys():
            raise InputError(f"No value was given for the secret {min(unset)}.")

    def text_argument(self, name: str) -> str | None:
        return self.get_query_argument(name, None, strip=False)

    def number_argument(self, name: str) -> int | None:
        text = self.text_argument(name)
        if text is not None and not (text.isdecimal() and len(text) < 19):
            raise InputError(f"{name} must be a whole number, not {text!r}.")
        return None if text is None else int(text)

    def flag(self, name: str, *, default: bool = False) -> bool:
        text = self.text_argument(name)
        if text not in (None, "0", "1", "false", "true"):
            raise InputError(f"{name} must be 0 or 1, not {text!r}.")
        return default if text is None else text in ("1", "true")

    def reply(self, value: Any) -> None:
        self.finish(json.dumps(to_json(value)))

    def write_error(self, status_code: int, **kwargs: Any) -> None:
        error = kwargs.get("exc_info", (None, None))[1]
        if isinstance(error, JobsError):
            self.set_status(error.http_status)
            code, message = error.code, str(error)
        elif is_disk_full(error):
            code, message = StorageError.code, explained(error)
        elif status_code < 500:
            code, message = InputError.code, self._reason
        else:
            code = JobsError.code
            message = f"The service failed: {error}. See {self.context.home.service_log}."
        self.reply({"code": code, "message": message})

    def log_exception(
        self, typ: type[BaseException] | None, value: BaseException | None, tb: TracebackType | None
    ) -> None:
        if not isinstance(value, JobsError | StreamClosedError):
            super().log_exception(typ, value, tb)


class UnknownRoute(BaseHandler):
    def prepare(self) -> None:
        super().prepare()
        raise NotFoundError(f"There is no route {self.request.path}.")
