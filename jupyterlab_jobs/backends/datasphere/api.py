"""DataSphere's gRPC calls, and its storage. No message shows a token or a signed URL."""

from __future__ import annotations

import asyncio
import hashlib
import random
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, suppress
from typing import Any, BinaryIO, TypeAlias, cast

import httpx

from jupyterlab_jobs.backends.allocation import Allocation
from jupyterlab_jobs.backends.datasphere import protos
from jupyterlab_jobs.backends.datasphere.credentials import Credentials
from jupyterlab_jobs.backends.datasphere.protos import Operation, calls, grpc, jobs
from jupyterlab_jobs.backends.datasphere.settings import DataSphereSettings
from jupyterlab_jobs.backends.remote.tracked import BackendContext
from jupyterlab_jobs.backends.remote.transport import in_thread
from jupyterlab_jobs.model.errors import InputError, JobsError, SignInError, UnreachableError

Code: TypeAlias = grpc.StatusCode

_DATASPHERE = "datasphere.api.cloud.yandex.net:443"
_OPERATIONS = "operation.api.cloud.yandex.net:443"
_IAM = "iam.api.cloud.yandex.net:443"
_CHANNEL = {
    "grpc.enable_retries": 0,  # Whether a call bears repeating is decided here.
    "grpc.max_receive_message_length": -1,
    "grpc.initial_reconnect_backoff_ms": 200,
    "grpc.max_reconnect_backoff_ms": 5000,
    "grpc.keepalive_time_ms": 360_000,  # or a stream on a dead link would wait for ever
    "grpc.primary_user_agent": "jupyterlab-jobs",
}
_PROTOCOL = ("x-client-version", "datasphere=0.10.0")  # the client whose calls these follow
_CALL_SECONDS = 60
_PAUSES = (0.2, 0.6)
_PAGE_SIZE = 50
_TRANSIENT = {
    Code.UNAVAILABLE,
    Code.DEADLINE_EXCEEDED,
    Code.CANCELLED,
    Code.ABORTED,
    Code.INTERNAL,
    Code.UNKNOWN,
    Code.RESOURCE_EXHAUSTED,
}
_REMEDIES = {
    Code.PERMISSION_DENIED: "The account needs the Developer role in the project, and access to "
    "the instance type and to all that the job attaches.",
    Code.NOT_FOUND: "Check `project` in the configuration, and the ids that the job names.",
    Code.INVALID_ARGUMENT: "Check the job's instance and options.",
    Code.FAILED_PRECONDITION: "Check the project's billing account and limits in DataSphere.",
    Code.RESOURCE_EXHAUSTED: "If this lasts, check the project's quotas in DataSphere.",
}


class RefusedError(InputError):
    """DataSphere did nothing, and would do nothing if it were asked again."""

    def __init__(self, message: str, *, is_missing: bool = False) -> None:
        super().__init__(message)
        self.is_missing = is_missing


class ExpiredUrlError(UnreachableError):
    """A signed URL is no longer honoured."""


class DataSphereApi:
    """A temporary fault raises `UnreachableError`, and any other a `RefusedError`."""

    def __init__(self, context: BackendContext[DataSphereSettings]) -> None:
        self._context = context
        self._channels: dict[str, grpc.aio.Channel] = {}
        self._http = httpx.AsyncClient(timeout=120, trust_env=not self.settings.is_on_loopback)
        self.reset_credentials()

    @property
    def settings(self) -> DataSphereSettings:
        return self._context.settings

    def reset_credentials(self) -> None:
        self.credentials = Credentials(self._context, self._exchange)

    async def close(self) -> None:
        await self._http.aclose()
        for channel in self._channels.values():
            await channel.close()

    async def project(self) -> tuple[str, str]:
        """Return the project's name, and its community's id."""
        stub = protos.ProjectServiceStub(self._channel(_DATASPHERE))
        request = protos.projects.GetProjectRequest(project_id=self.settings.project)
        project = await self._call(stub.Get, request, f"show the project {self.settings.project}")
        return project.name, project.community_id

    async def create(self, request: calls.CreateProjectJobRequest) -> Operation:
        """Try only once, since a call whose answer is lost may have made a job."""
        made = await self._call(self._jobs.Create, request, "create the job", pauses=())
        return cast("Operation", made)

    async def created(self, operation: Operation) -> calls.CreateProjectJobResponse:
        pause = 0.05
        while not operation.done:
            await asyncio.sleep(pause := min(pause * 2, self.settings.poll))
            operation = await self.operation(operation.id)
        if operation.HasField("error"):
            code = next((c for c in Code if c.value[0] == operation.error.code), Code.UNKNOWN)
            raise self._error(code, operation.error.message, "create the job")
        operation.response.Unpack(response := calls.CreateProjectJobResponse())
        return response

    async def execute(self, job_id: str) -> Operation:
        """A second call for the same job returns the first one's operation."""
        request = calls.ExecuteProjectJobRequest(job_id=job_id)
        return cast("Operation", await self._call(self._jobs.Execute, request, "start the job"))

    async def operation(self, operation_id: str) -> Operation:
        stub = protos.OperationServiceStub(self._channel(_OPERATIONS))
        request = protos.operations.GetOperationRequest(operation_id=operation_id)
        return cast("Operation", await self._call(stub.Get, request, "show the job's operation"))

    async def job(self, job_id: str) -> jobs.Job:
        request = calls.GetProjectJobRequest(job_id=job_id)
        return cast("jobs.Job", await self._call(self._jobs.Get, request, f"show job {job_id}"))

    async def all_jobs(self) -> AsyncGenerator[jobs.Job]:
        request = calls.ListProjectJobRequest(
            project_id=self.settings.project, page_size=_PAGE_SIZE
        )
        while True:
            page = await self._call(self._jobs.List, request, "list the project's jobs")
            for job in page.jobs:
                yield job
            if not page.next_page_token:
                return
            request.page_token = page.next_page_token

    async def cancel(self, job_id: str, *, graceful: bool) -> None:
        request = calls.CancelProjectJobRequest(job_id=job_id, graceful=graceful)
        await self._call(self._jobs.Cancel, request, f"cancel job {job_id}")

    async def delete(self, job_id: str) -> None:
        request = calls.DeleteProjectJobRequest(job_id=job_id)
        await self._call(self._jobs.Delete, request, f"delete job {job_id}")

    async def delete_data(self, job_id: str) -> None:
        request = calls.DeleteProjectJobDataRequest(job_id=job_id)
        await self._call(self._jobs.DeleteData, request, f"delete the data of job {job_id}")

    async def withdraw(self, allocation: Allocation) -> None:
        """Remove an allocation's job, which was never executed. One that stays costs nothing."""
        name, found = allocation.details.get("name"), [allocation.details.get("job_id")]
        if name and not any(found):
            with suppress(RefusedError):
                found = [job.id async for job in self.all_jobs() if job.name == name]
        for job_id in filter(None, found):
            with suppress(RefusedError):
                await self.cancel(job_id, graceful=False)
            with suppress(RefusedError):
                await self.delete(job_id)

    async def upload(
        self, url: str, size: int, pieces: Iterator[bytes], count: Callable[[int], None]
    ) -> None:
        async def body() -> AsyncIterator[bytes]:
            async for piece in in_thread(pieces):
                yield piece
                count(len(piece))

        async with self._request("PUT", url, content=body(), headers={"Content-Length": str(size)}):
            pass

    async def download(
        self, job_id: str, file: jobs.File, target: BinaryIO, count: Callable[[int], None]
    ) -> None:
        request = calls.DownloadProjectJobFilesRequest(job_id=job_id, files=[file])
        reply = await self._call(self._jobs.DownloadJobFiles, request, "give the job's results")
        if not reply.download_files:
            raise UnreachableError(f"{self.settings.name} gives no address for the job's results.")
        digest = hashlib.sha256()
        async with self._request("GET", reply.download_files[0].url) as response:
            async for piece in response.aiter_bytes(1 << 20):
                digest.update(piece)
                target.write(piece)
                count(len(piece))
        if file.sha256 and file.sha256.lower() != digest.hexdigest():
            raise UnreachableError(f"A file from {self.settings.name} was damaged on its way.")

    async def logs(
        self, job_id: str, offset: int
    ) -> AsyncGenerator[calls.ReadProjectJobLogsResponse]:
        """Yield the replies of one stream, which may end or break at any time."""
        token = await self.credentials.token()
        request = calls.ReadProjectJobLogsRequest(job_id=job_id, offset=offset)
        stream = self._jobs.ReadLogs(request, metadata=_metadata(token))
        try:
            async for reply in stream:
                yield reply
        except grpc.aio.AioRpcError as error:
            raise self._error(error.code(), error.details(), "give the job's log") from None
        finally:
            stream.cancel()

    @property
    def _jobs(self) -> Any:
        return protos.ProjectJobServiceStub(self._channel(_DATASPHERE))

    def _channel(self, usual: str) -> grpc.aio.Channel:
        target = (self.settings.endpoint or usual).rpartition("/")[2]
        if target not in self._channels:
            options = list(_CHANNEL.items())
            self._channels[target] = (
                grpc.aio.insecure_channel(target, [*options, ("grpc.enable_http_proxy", 0)])
                if self.settings.is_on_loopback
                else grpc.aio.secure_channel(target, grpc.ssl_channel_credentials(), options)
            )
        return self._channels[target]

    async def _call(
        self, method: Any, request: Any, purpose: str, pauses: tuple[float, ...] = _PAUSES
    ) -> Any:
        left, is_renewed = list(pauses), False
        while True:
            token = await self.credentials.token()
            try:
                return await method(request, metadata=_metadata(token), timeout=_CALL_SECONDS)
            except grpc.aio.AioRpcError as error:
                code, details = error.code(), error.details()
            if code is Code.UNAUTHENTICATED:
                self.credentials.refuse(token)
            if code is Code.UNAUTHENTICATED and not is_renewed:
                is_renewed = True
            elif code in _TRANSIENT and left:
                await asyncio.sleep(left.pop(0) * random.uniform(0.7, 1.3))
            else:
                raise self._error(code, details, purpose)

    @asynccontextmanager
    async def _request(
        self, method: str, url: str, **request: Any
    ) -> AsyncIterator[httpx.Response]:
        what = f"The storage of {self.settings.name}"
        try:
            async with self._http.stream(method, url, **request) as response:
                code = response.status_code
                answer = f"{what} answers {code} {response.reason_phrase}."
                if code == httpx.codes.FORBIDDEN:
                    raise ExpiredUrlError(answer)
                if code in (408, 429) or response.is_server_error:
                    raise UnreachableError(answer)
                if not response.is_success:
                    raise InputError(f"{answer} Check the project's limits in DataSphere.")
                yield response
        except httpx.HTTPError as error:
            raise UnreachableError(f"{what} does not answer ({type(error).__name__}).") from None

    async def _exchange(self, jwt: str) -> tuple[str, float]:
        stub: Any = protos.IamTokenServiceStub(self._channel(_IAM))
        try:
            reply = await stub.Create(
                protos.iam.CreateIamTokenRequest(jwt=jwt), timeout=_CALL_SECONDS
            )
        except grpc.aio.AioRpcError as error:
            code = error.code() if error.code() in _TRANSIENT else Code.UNAUTHENTICATED
            details = (error.details() or "").replace(jwt, "********")
            raise self._error(code, details, "give a token") from None
        return reply.iam_token, reply.expires_at.ToSeconds() - time.time()

    def _error(self, code: Code, details: str | None, purpose: str) -> JobsError:
        name, credentials = self.settings.name, self.credentials
        text = credentials.without_secrets(" ".join((details or "").split()))[:400].rstrip(".")
        cause = f"{text or 'no reason was given'} ({code.name}). {_REMEDIES.get(code, '')}".strip()
        if code is Code.UNAUTHENTICATED:
            refusal = f"{name} refuses the credentials from {credentials.source}"
            return SignInError(f"{refusal}: {cause} {credentials.remedy}")
        if code in _TRANSIENT:
            return UnreachableError(f"{name} does not {purpose} for now: {cause}")
        is_missing = code is Code.NOT_FOUND
        return RefusedError(f"{name} refuses to {purpose}: {cause}", is_missing=is_missing)


def _metadata(token: str) -> tuple[tuple[str, str], ...]:
    return (("authorization", f"Bearer {token}"), _PROTOCOL)
