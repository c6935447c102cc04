"""Ray's dashboard, over HTTP."""

from __future__ import annotations

import asyncio
import hashlib
import ssl
from collections.abc import AsyncIterator, Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import httpx
from tornado.httpclient import HTTPClientError, HTTPRequest
from tornado.websocket import WebSocketError, websocket_connect

from jupyterlab_jobs.backends.ray.demands import ACCELERATOR
from jupyterlab_jobs.backends.ray.settings import RaySettings
from jupyterlab_jobs.backends.remote.frames import BEAT_SECONDS
from jupyterlab_jobs.model.backends import Node
from jupyterlab_jobs.model.errors import InputError, SignInError, UnreachableError
from jupyterlab_jobs.model.job import Resources


@dataclass(frozen=True)
class RayJob:
    status: str  # PENDING, RUNNING, SUCCEEDED, FAILED or STOPPED, or ours for none: UNKNOWN
    message: str = ""
    node_ip: str | None = None

    @property
    def ended(self) -> bool:
        return self.status not in ("PENDING", "RUNNING")

    @classmethod
    def of(cls, details: dict[str, Any] | None) -> RayJob:
        if not details:
            return cls("UNKNOWN")
        node_ip = urlsplit(details.get("driver_agent_http_address") or "").hostname
        return cls(details["status"], details.get("message") or "", node_ip)


class Api:
    def __init__(
        self,
        settings: RaySettings,
        environment: Callable[[], Mapping[str, str]],
        on_return: Callable[[], None],
    ) -> None:
        """`on_return` is called when the cluster first answers, and after each outage."""
        self.settings = settings
        self._environment = environment
        self._on_return = on_return
        self._is_up = False
        self._address = settings.address.rstrip("/")
        self._tls = ssl.create_default_context() if self._address.startswith("https") else None
        self._http = httpx.AsyncClient(
            timeout=httpx.Timeout(120, connect=15, pool=None),
            limits=httpx.Limits(max_connections=16),
            trust_env=False,
            verify=self._tls or False,
        )

    async def close(self) -> None:
        await self._http.aclose()

    async def version(self) -> str:
        return str(_json(await self._call("GET", "version"))["ray_version"])

    async def node_resources(self) -> dict[str, dict[str, Any]]:
        """Of the nodes that are alive, by id."""
        listing = _json(await self._call("GET", "v0/nodes?detail=1&limit=10000"))
        return {
            n["node_id"]: n for n in listing["data"]["result"]["result"] if n["state"] == "ALIVE"
        }

    async def is_alive(self, node_ip: str | None) -> bool:
        return any(node["node_ip"] == node_ip for node in (await self.node_resources()).values())

    async def nodes(self) -> list[Node]:
        status = _json(await self._call("GET", "cluster_status"))["data"].get("clusterStatus") or {}
        usage = (status.get("loadMetricsReport") or {}).get("usageByNode") or {}
        nodes = []
        for node_id, node in (await self.node_resources()).items():
            has, used = node["resources_total"], usage.get(node_id)
            models = [key.removeprefix(ACCELERATOR) for key in has if key.startswith(ACCELERATOR)]
            cpus, memory, gpus = (int(has.get(key, 0)) for key in ("CPU", "memory", "GPU"))
            left = {key: int(whole - taken) for key, (taken, whole) in (used or {}).items()}
            free = Resources(left.get("CPU"), left.get("memory"), left.get("GPU"))
            name = f"{node['node_name']} ({node_id[:6]})"
            nodes.append(Node(name, Resources(cpus, memory, gpus, ", ".join(models) or None), free))
        return nodes

    async def package(self, identity: str, content: Callable[[], bytes]) -> str:
        """Its URI. It is uploaded only if Ray lacks it, and asking makes Ray keep it for now."""
        name = f"_ray_pkg_{hashlib.sha256(identity.encode()).hexdigest()[:32]}.zip"
        if (await self._call("GET", f"packages/gcs/{name}", allow=404)).status_code == 404:
            await self._call(
                "PUT", f"packages/gcs/{name}", content=await asyncio.to_thread(content)
            )
        return f"gcs://{name}"

    async def submit(self, submission_id: str, body: dict[str, Any]) -> None:
        body = {**body, "submission_id": submission_id}
        if (response := await self._call("POST", "jobs/", json=body, allow=400)).status_code == 400:
            raise InputError(f"Ray refuses the job: {_last_line(response)}")

    async def job(self, submission_id: str) -> RayJob:
        response = await self._call("GET", f"jobs/{submission_id}", allow=404)
        # A proxy's own 404 must not pass for Ray's.
        if response.status_code == 404 and "does not exist" in response.text:
            return RayJob.of(None)
        return RayJob.of(_json(response))

    async def jobs(self) -> dict[str, RayJob]:
        listing = _json(await self._call("GET", "jobs/"))
        return {job["submission_id"]: RayJob.of(job) for job in listing if job.get("submission_id")}

    async def stop(self, submission_id: str) -> None:
        await self._call("POST", f"jobs/{submission_id}/stop", allow=404)

    async def delete(self, submission_id: str) -> None:
        await self._call("DELETE", f"jobs/{submission_id}", allow=404)

    async def log(self, submission_id: str) -> str:
        """The whole of it. Empty if Ray does not know the job, or its node does not answer."""
        response = await self._call("GET", f"jobs/{submission_id}/logs", allow=(404, 500))
        return str(_json(response)["logs"]) if response.is_success else ""

    async def tail(self, submission_id: str) -> AsyncIterator[str]:
        """The log from its start, until the job has ended or the connection does."""
        url = f"ws{self._address.removeprefix('http')}/api/jobs/{submission_id}/logs/tail"
        request = HTTPRequest(url, headers=self._headers(), ssl_options=self._tls)
        try:
            socket = await websocket_connect(request, max_message_size=1 << 28)
        except (OSError, HTTPClientError, WebSocketError) as error:
            if getattr(error, "code", None) in (404, 500):
                return
            raise self._unreachable(error) from None
        try:
            while text := await asyncio.wait_for(socket.read_message(), 3 * BEAT_SECONDS):
                yield str(text)
        except asyncio.TimeoutError:
            return
        finally:
            socket.close()

    async def _call(
        self, method: str, route: str, *, allow: int | tuple[int, ...] = (), **body: Any
    ) -> httpx.Response:
        url = f"{self._address}/api/{route}"
        try:
            response = await self._http.request(method, url, headers=self._headers(), **body)
        except (httpx.TransportError, httpx.InvalidURL) as error:
            raise self._unreachable(error) from None
        if response.status_code in (401, 403):
            self._is_up = False
            raise SignInError(
                f"{self.settings.name} wants {'a' if response.status_code == 401 else 'another'} "
                "token. Put it in a file, and name that as the backend's `token-file`."
            )
        allowed = allow if isinstance(allow, tuple) else (allow,)
        if not (response.is_success or response.status_code in allowed):
            raise self._unreachable(f"it answers {response.status_code}: {_last_line(response)}")
        if not self._is_up:
            self._is_up = True
            self._on_return()
        return response

    def _headers(self) -> dict[str, str]:
        """With no `token-file`, the token is looked for where Ray's own client looks."""
        environment, named = self._environment(), self.settings.token_file
        token = "" if named else environment.get("RAY_AUTH_TOKEN", "")
        path = Path(named or environment.get("RAY_AUTH_TOKEN_PATH") or "~/.ray/auth_token")
        try:
            token = token or path.expanduser().read_text()
        except OSError as error:
            if named:
                raise SignInError(
                    f"Cannot read the `token-file` {named}: {error.strerror}."
                ) from None
        return {"Authorization": f"Bearer {token.strip()}"} if token.strip() else {}

    def _unreachable(self, cause: object) -> UnreachableError:
        self._is_up = False
        said = (str(cause) or type(cause).__name__).rstrip(".")
        return UnreachableError(
            f"{self.settings.name} cannot be reached at {self._address}: {said}."
        )


def _json(response: httpx.Response) -> Any:
    try:
        return response.json()
    except ValueError:
        raise UnreachableError(f"{response.url} does not answer as Ray's dashboard does.") from None


def _last_line(response: httpx.Response) -> str:
    return response.text.strip().rpartition("\n")[2][:300]
