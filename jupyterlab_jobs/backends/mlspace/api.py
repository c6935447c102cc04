"""ML Space's REST API: signed-in requests, what their failures mean, and the calls about jobs."""

from __future__ import annotations

import asyncio
import math
import re
import ssl
import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx

from jupyterlab_jobs.backends.allocation import EngineStatus, Phase
from jupyterlab_jobs.backends.mlspace.settings import MlSpaceSettings, ProfileKeys, read_credentials
from jupyterlab_jobs.backends.remote.tracked import BackendContext
from jupyterlab_jobs.model.errors import InputError, SignInError, UnreachableError
from jupyterlab_jobs.model.job import Reason, iso_time

_EARLY_SECONDS = 60  # by which a token is renewed
_REFUSAL_SECONDS = 300  # for which keys that were refused are not sent again
_PAUSES = (0.1, 0.5)  # between the tries of one call. Its caller has longer ones
_LONGEST_WAIT = 5
_NEVER_SENT = (httpx.ConnectError, httpx.ConnectTimeout, httpx.PoolTimeout, httpx.ProxyError)
_BLOCKED = 445
NOT_FOUND = "job not found"  # the status of an unknown job, and at first of a new one

_PAGE_SIZE = 500
_DAY = 86400
_NO_LOG = re.compile(r"[^\n]*(in queue\. Try later|No such job)[^\n]*\s*")
_LINE_PREFIX = re.compile(r"(?m)^(\d{4}-\S+ )?(\[\d+,\d+\]<std(out|err)>:)?")


_STOPPED = EngineStatus(Phase.ENDED, "It was stopped in ML Space.", Reason.KILLED)
_PREEMPTED = "ML Space terminated it, as it does to make room for others."
_WAITING = EngineStatus(Phase.WAITING, "It waits in ML Space's queue.")
# From the least alive to the most. A status that is not here may well be costing money.
_STATUSES = [
    {
        **dict.fromkeys(("completed", "succeeded", "failed"), EngineStatus(Phase.ENDED)),
        **dict.fromkeys(("stopped", "deleted", "aborted"), _STOPPED),
        "terminated": EngineStatus(Phase.ENDED, _PREEMPTED, Reason.PREEMPTED),
    },
    {
        "completing": EngineStatus(Phase.COMPLETING),
        **dict.fromkeys(("terminating", "aborting"), EngineStatus(Phase.RUNNING)),
    },
    {NOT_FOUND: EngineStatus(Phase.UNKNOWN)},
    dict.fromkeys(("pending", "inqueue"), _WAITING),
]


class InDoubtError(UnreachableError):
    """The request may have taken effect. After any other error, it has not."""


class Session:
    """An HTTP client that signs in, renews its token, and respects the rate limit."""

    def __init__(self, context: BackendContext[MlSpaceSettings]) -> None:
        self._context, settings = context, context.settings
        self._is_up = False
        self._sign_in_lock = asyncio.Lock()
        self._keys: ProfileKeys | None = None
        self._token, self._renew_at = "", -math.inf
        self._refusal, self._refused_until = "", -math.inf
        self._limited_until = -math.inf
        self._http = httpx.AsyncClient(
            base_url=settings.endpoint,
            timeout=httpx.Timeout(60, connect=15, pool=None),
            limits=httpx.Limits(max_connections=8),
            trust_env=not settings.is_on_loopback,
            verify=settings.endpoint.startswith("https") and ssl.create_default_context(),
        )

    @property
    def settings(self) -> MlSpaceSettings:
        return self._context.settings

    async def close(self) -> None:
        await self._http.aclose()

    async def credentials(self) -> ProfileKeys:
        """Read the keys anew each time, so that mended keys need no restart."""
        place = (Path(self.settings.profile_dir), self.settings.profile)
        keys = await asyncio.to_thread(read_credentials, *place, self._context.environment)
        if keys != self._keys:
            self._keys, self._renew_at = keys, -math.inf
            self.forget_refusal()
        if time.monotonic() < self._refused_until:
            raise SignInError(self._refusal)
        return keys

    def forget_refusal(self) -> None:
        self._refused_until = -math.inf

    async def call(
        self, method: str, path: str, *, allow: Collection[int] = (), **request: Any
    ) -> httpx.Response:
        """A POST creates something, so it is never repeated after it may have arrived."""
        for pause in _PAUSES:
            try:
                return await self._call(method, path, allow, request)
            except UnreachableError as error:
                is_doubtful = isinstance(error, InDoubtError) and method == "POST"
                wait = max(pause, self._limited_until - time.monotonic())
                if is_doubtful or isinstance(error, SignInError) or wait > _LONGEST_WAIT:
                    raise
                await asyncio.sleep(wait)
        return await self._call(method, path, allow, request)

    async def text(self, path: str, **params: Any) -> str:
        """Return a log. Each request starts from its top, so the longest broken one is taken."""
        tries = []
        for _ in range(3):
            response, received = await self.call("GET", path, params=params, stream=True), b""
            try:
                async for data in response.aiter_bytes():
                    received = (received + data)[-(1 << 20) :]
                return received.decode(errors="replace")
            except httpx.HTTPError:
                tries.append(received)
            finally:
                await response.aclose()
        return max(tries, key=len).decode(errors="replace")

    def error_text(self, response: httpx.Response) -> str:
        """Return an error's text. A reply may quote the request, so the keys are taken out."""
        text = response.text
        with suppress(ValueError, LookupError, TypeError, AttributeError):
            body = response.json()
            text = body if isinstance(body, str) else body.get("error_message") or body["detail"]
            if isinstance(text, list):
                text = "; ".join(f"{each['loc'][-1]}: {each['msg']}" for each in text)
        words = " ".join(re.sub(r"<[^<>]*>", " ", self._without_keys(str(text))).split())
        return f"{words[:400].rstrip('.') or response.reason_phrase} (HTTP {response.status_code})"

    async def _call(
        self, method: str, path: str, allow: Collection[int], request: dict[str, Any]
    ) -> httpx.Response:
        keys = await self.credentials()
        headers = {"x-api-key": keys.api_key, "x-workspace-id": keys.workspace}
        for _ in range(2):
            token = await self._valid_token(keys)
            headers["authorization"] = f"Bearer {token}"
            response = await self._send(method, path, headers=headers, **request)
            if response.status_code != 401:
                break
            if token == self._token:
                self._renew_at = -math.inf
        if response.status_code not in allow:
            self._check(response)
        if not self._is_up:
            self._is_up = True
            self._context.mark_reachable()
        return response

    async def _valid_token(self, keys: ProfileKeys) -> str:
        async with self._sign_in_lock:
            # By the wall clock, which goes on while a laptop sleeps.
            if time.time() >= self._renew_at:
                body = {"client_id": keys.key_id, "client_secret": keys.key_secret}
                try:
                    response = await self._send("POST", "service_auth", json=body)
                    self._check(response)
                    token = json_field(response, "token")
                    self._token, life = str(token["access_token"]), float(token["expires_in"])
                except (InDoubtError, InputError, LookupError, TypeError, ValueError) as error:
                    raise UnreachableError(f"ML Space gave no token. {error}") from None
                self._renew_at = time.time() + max(life / 2, life - _EARLY_SECONDS)
            return self._token

    async def _send(
        self, method: str, path: str, *, stream: bool = False, **request: Any
    ) -> httpx.Response:
        if time.monotonic() < self._limited_until:
            raise UnreachableError("ML Space limits how often it is called, and asks for a pause.")
        try:
            built = self._http.build_request(method, path, **request)
            response = await self._http.send(built, stream=stream)
            if not response.is_success:
                await response.aread()
        except httpx.HTTPError as error:
            self._is_up = False
            kind = UnreachableError if isinstance(error, _NEVER_SENT) else InDoubtError
            cause = self._without_keys(str(error)).rstrip(".") or type(error).__name__
            raise kind(f"ML Space does not answer at {self.settings.endpoint}: {cause}.") from None
        return response

    def _check(self, response: httpx.Response) -> None:
        if response.is_success:
            return
        code, cause, profile = (
            response.status_code,
            self.error_text(response),
            self.settings.profile,
        )
        if code == 401:
            self._refusal = (
                f"ML Space refuses the keys of the profile {profile!r}: {cause}. "
                f"Renew them with `mls configure --profile {profile}`."
            )
            self._refused_until, self._is_up = time.monotonic() + _REFUSAL_SECONDS, False
            raise SignInError(self._refusal)
        if code == 429:
            after = response.headers.get("retry-after", "")
            self._limited_until = time.monotonic() + (int(after) if after.isdecimal() else 2)
            raise UnreachableError(f"ML Space limits how often it is called: {cause}.")
        if code >= 500 or code == 408:
            raise InDoubtError(f"ML Space has a fault: {cause}.")
        remedy = {
            403: f"Ask for the profile {profile!r} to be given access, in its workspace.",
            404: "Check the backend's `endpoint`, `region` and `options`.",
            _BLOCKED: "Its firewall blocks shell characters and `../`. Take them out of options.",
        }.get(code, "Check the job's options and the backend's `region`.")
        raise InputError(f"ML Space refuses the request: {cause}. {remedy}")

    def _without_keys(self, text: str) -> str:
        keys = self._keys
        for secret in (
            self._token,
            *((keys.key_id, keys.key_secret, keys.api_key) if keys else ()),
        ):
            text = text.replace(secret, "********") if secret else text
        return text


def json_field(response: httpx.Response, key: str) -> Any:
    try:
        return response.json()[key]
    except (ValueError, LookupError, TypeError):
        raise InDoubtError(
            f"The reply from {response.url.path} has no {key}. Check the backend's `endpoint`."
        ) from None


@dataclass(frozen=True)
class MlSpaceJob:
    """A job as ML Space shows it."""

    name: str
    word: str  # for its status
    seconds: float = 0  # for which it ran, once it has ended

    @property
    def liveness(self) -> int:
        return next((n for n, group in enumerate(_STATUSES) if self.word in group), len(_STATUSES))

    @property
    def status(self) -> EngineStatus:
        known = (group[self.word] for group in _STATUSES if self.word in group)
        return next(known, EngineStatus(Phase.RUNNING))


class NoImageError(InputError):
    """ML Space does not have the job's image."""


class MlSpaceApi:
    """Submits, finds and deletes the jobs of one region."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self._region = {"region": session.settings.region}

    async def check_workspace(self, workspace: str) -> None:
        """Refuse any other workspace, in which a job would seem never to have existed."""
        if (await self.session.credentials()).workspace != workspace:
            raise SignInError(
                f"The profile {self.session.settings.profile!r} now names another workspace than "
                "the one that has this job. Put the earlier one back."
            )

    async def submit(self, body: dict[str, Any]) -> str:
        response = await self.session.call("POST", "jobs", json=body | self._region, allow=[409])
        if response.status_code == 409:
            raise NoImageError(
                f"ML Space has no image {body['base_image']}: {self.session.error_text(response)}. "
                "Name one of its base images, or one in the workspace's registry, with its tag."
            )
        return str(json_field(response, "job_name"))

    async def job(self, name: str) -> MlSpaceJob:
        response = await self.session.call("GET", f"jobs/{name}")
        status = str(json_field(response, "status")).lower()
        began, ended = map(response.json().get, ("running_at", "completed_at"))
        return MlSpaceJob(name, status, max(0, ended - began) if began and ended else 0)

    async def find(self, tag: str, since: float) -> list[str]:
        """Return the jobs whose description has the tag, trusting neither order nor `count`."""
        query = {**self._region, "start_date": iso_time(since - _DAY), "limit": _PAGE_SIZE}
        described: dict[str, str] = {}
        offset = 0
        while True:
            response = await self.session.call("GET", "jobs", params={**query, "offset": offset})
            page = {
                job["job_name"]: job.get("job_desc") or "" for job in json_field(response, "jobs")
            }
            if page.keys() <= described.keys():
                return [name for name, desc in described.items() if tag in desc]
            described |= page
            offset += len(page)

    async def delete(self, name: str) -> None:
        """The reply is `deleted` whatever happened, so only the status tells."""
        await self.session.call("DELETE", f"jobs/{name}", params=self._region)

    async def log(self, name: str) -> str:
        """Return an ended job's log. With `tail`, the lines would come newest first."""
        text = await self.session.text(f"jobs/{name}/logs", **self._region, tail=0, verbose=True)
        return "" if _NO_LOG.fullmatch(text) else _LINE_PREFIX.sub("", text).strip()
