"""The HTTP API. Handlers only translate; the desk and the supervisor do the work."""

from __future__ import annotations

import asyncio
from dataclasses import dataclass

from tornado import web

from jupyterlab_jobs.blobs import digest_of
from jupyterlab_jobs.model.errors import InputError, NotFoundError, unknown
from jupyterlab_jobs.model.job import Job, Status
from jupyterlab_jobs.model.spec import Kill, PlacementQuery, Private, Restart, Submission
from jupyterlab_jobs.service.base_handler import BaseHandler, Context, UnknownRoute
from jupyterlab_jobs.service.index import Filter
from jupyterlab_jobs.service.page_routes import PAGE_ROUTES
from jupyterlab_jobs.service.placement import place
from jupyterlab_jobs.service.streams import LogHandler, OutputHandler, UpdatesHandler
from jupyterlab_jobs.service.sweep_routes import TrialsHandler
from jupyterlab_jobs.service.upkeep_routes import UPKEEP_ROUTES

_PAGE, _LARGEST_PAGE = 100, 1000


class StatusHandler(BaseHandler):
    keeps_the_service_up = False

    def get(self) -> None:
        address = self.context.address
        shown = {key: getattr(address, key) for key in ("version", "pid", "url", "host")}
        live = self.context.supervisor.live_jobs()
        counts = {"active_jobs": len(live), "jobs_here": sum(j.needs_this_machine for j in live)}
        self.reply({**shown, "home": str(self.context.home.root), **counts})


class ActiveHandler(BaseHandler):
    def get(self) -> None:
        self.reply({"ids": [job.id for job in self.context.supervisor.live_jobs()]})


class ShutdownHandler(BaseHandler):
    async def post(self) -> None:
        await self.finish("{}")
        self.context.stopping.set()


class InstancesHandler(BaseHandler):
    async def get(self) -> None:
        self.reply({"instances": await self.context.supervisor.backends.instances()})


class PlacementHandler(BaseHandler):
    async def post(self) -> None:
        self.reply(await place(self.body(PlacementQuery), self.context.supervisor.backends))


class ConfigurationHandler(BaseHandler):
    def get(self) -> None:
        settings = self.context.supervisor.backends.reload()
        types = {name: backend.type for name, backend in settings.backends.items()}
        self.reply(
            {
                "files": settings.files,
                "backends": types,
                "traits": settings.traits,
                "default": settings.default_backend,
                "data": settings.data,
                "images": settings.images,
            }
        )


class BackendsHandler(BaseHandler):
    async def get(self) -> None:
        backends = self.context.supervisor.backends
        states = await asyncio.gather(*map(backends.state, backends.reload().backends))
        self.reply({"backends": states})


class CheckHandler(BaseHandler):
    async def post(self, name: str) -> None:
        backends = self.context.supervisor.backends
        backends.reload().backend(name)
        self.reply({"checks": await backends.check(name, self.body(Private))})


class SignInHandler(BaseHandler):
    def get(self, name: str) -> None:
        backends = self.context.supervisor.backends
        backends.reload()
        self.reply(backends.named(name).sign_in())


class _JobRoute(BaseHandler):
    def reply_with(self, job: Job) -> None:
        self.reply(self.context.supervisor.view(job))


class JobsHandler(_JobRoute):
    def get(self) -> None:
        statuses = [each.value for each in Status]
        if (status := self.text_argument("status")) and status not in statuses:
            raise InputError(unknown("status", status, statuses))
        wanted = Filter(
            status=status,
            backend=self.text_argument("backend"),
            search=self.text_argument("search"),
            active=self.flag("active") or None,
            notebook=self.text_argument("notebook"),
            folder=self.text_argument("folder"),
            sweep=None if self.flag("trials", default=True) else "",
        )
        limit = min(self.number_argument("limit") or _PAGE, _LARGEST_PAGE)
        ids = self.context.records.index.find(
            wanted, before=self.text_argument("cursor"), limit=limit + 1
        )
        found = self.context.records.read_all(ids[:limit], damaged_too=True)
        cursor = self.context.records.index.position_of(ids[limit - 1]) if ids[limit:] else None
        self.reply({"jobs": list(map(self.context.supervisor.view, found)), "next": cursor})

    async def post(self) -> None:
        submission = self.body(Submission)
        self.check_complete(submission.spec, submission.private)
        self.reply_with(await self.context.desk.submit(submission))


class JobHandler(_JobRoute):
    def get(self, name: str) -> None:
        self.reply_with(self.context.records.resolve(name))

    async def delete(self, name: str) -> None:
        job = self.context.records.resolve(name)
        await self.context.cleaner.delete(job, force=self.flag("force"))
        self.set_status(204)


class SpecHandler(BaseHandler):
    def get(self, name: str) -> None:
        self.reply(self.context.records.spec(self.context.records.resolve(name).id))


class KillHandler(_JobRoute):
    def post(self, name: str) -> None:
        job = self.context.records.resolve(name)
        self.reply_with(self.context.supervisor.kill(job, force=self.body(Kill).force))


class RestartHandler(_JobRoute):
    async def post(self, name: str) -> None:
        job = self.context.records.resolve(name)
        changes = self.body(Restart)
        if changes.spec:
            self.check_complete(changes.spec, self.context.desk.private_after(job, changes))
        self.reply_with(await self.context.desk.restart(job, changes))


class LinkHandler(BaseHandler):
    async def get(self, name: str) -> None:
        job = self.context.records.resolve(name)
        self.reply({"url": await self.context.supervisor.tunnels.url(job)})


class PulledHandler(_JobRoute):
    def post(self, name: str) -> None:
        self.reply_with(self.context.desk.mark_pulled(self.context.records.resolve(name)))


class FetchHandler(_JobRoute):
    async def post(self, name: str) -> None:
        job = self.context.records.resolve(name)
        self.reply_with(await self.context.desk.fetch_held(job, self.body(Private)))


@dataclass(frozen=True)
class Refs:
    refs: list[str]


class MissingBlobsHandler(BaseHandler):
    def post(self) -> None:
        self.reply(
            {"missing": [ref for ref in self.body(Refs).refs if not self.context.blobs.claim(ref)]}
        )


class BlobHandler(BaseHandler):
    async def get(self, ref: str) -> None:
        if not self.context.blobs.has(ref):
            raise NotFoundError(f"The service does not have {ref}.")
        self.set_header("Content-Type", "application/octet-stream")
        self.write(await asyncio.to_thread(self.context.blobs.read_chunk, ref))

    async def put(self, ref: str) -> None:
        if self.context.blobs.path(ref).name != digest_of(self.request.body, like=ref):
            raise InputError(f"The body's digest is not {ref}.")
        await asyncio.to_thread(self.context.blobs.put_chunk, self.request.body, like=ref)
        self.set_status(204)


ROUTES: dict[str, type[BaseHandler]] = {
    "status": StatusHandler,
    "active": ActiveHandler,
    "shutdown": ShutdownHandler,
    "instances": InstancesHandler,
    "configuration": ConfigurationHandler,
    "backends": BackendsHandler,
    "backends/([^/]+)/check": CheckHandler,
    "backends/([^/]+)/sign-in": SignInHandler,
    "placement": PlacementHandler,
    "updates": UpdatesHandler,
    "jobs": JobsHandler,
    "jobs/([^/]+)": JobHandler,
    "jobs/([^/]+)/spec": SpecHandler,
    "jobs/([^/]+)/kill": KillHandler,
    "jobs/([^/]+)/restart": RestartHandler,
    "jobs/([^/]+)/fetch": FetchHandler,
    "jobs/([^/]+)/pulled": PulledHandler,
    "jobs/([^/]+)/trials": TrialsHandler,
    "jobs/([^/]+)/link": LinkHandler,
    "jobs/([^/]+)/output": OutputHandler,
    "jobs/([^/]+)/log": LogHandler,
    "blobs/missing": MissingBlobsHandler,
    "blobs/([^/]+)": BlobHandler,
    **PAGE_ROUTES,
    **UPKEEP_ROUTES,
}


def create_application(context: Context) -> web.Application:
    routes = [web.url(f"/api/v1/{path}", handler) for path, handler in ROUTES.items()]
    return web.Application(list(routes), default_handler_class=UnknownRoute, context=context)
