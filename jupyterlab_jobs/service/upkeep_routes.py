"""The routes for schedules, consumption and the disk."""

from __future__ import annotations

import asyncio
import math

from jupyterlab_jobs.model.maintenance import GcRequest
from jupyterlab_jobs.model.schedule import ScheduleRequest
from jupyterlab_jobs.model.spec import PlacementQuery
from jupyterlab_jobs.service import usage
from jupyterlab_jobs.service.base_handler import BaseHandler
from jupyterlab_jobs.service.index import Filter
from jupyterlab_jobs.service.placement import place


class SchedulesHandler(BaseHandler):
    def get(self) -> None:
        self.reply({"schedules": self.context.schedules.all()})


class ScheduleHandler(BaseHandler):
    def get(self, name: str) -> None:
        self.reply(self.context.schedules.resolve(name))

    async def put(self, name: str) -> None:
        request = self.body(ScheduleRequest)
        self.check_complete(request.spec, request.private)
        query = PlacementQuery.of(request.spec, request.private)
        await place(query, self.context.supervisor.backends)
        self.reply(self.context.schedules.put(name, request))

    def delete(self, name: str) -> None:
        self.context.schedules.delete(self.context.schedules.resolve(name).id)
        self.set_status(204)


class ScheduleSpecHandler(BaseHandler):
    def get(self, name: str) -> None:
        self.reply(self.context.schedules.spec(self.context.schedules.resolve(name).id))


class PauseHandler(BaseHandler):
    def post(self, name: str, verb: str) -> None:
        schedules = self.context.schedules
        self.reply(schedules.pause(schedules.resolve(name).id, paused=verb == "pause"))


class UsageHandler(BaseHandler):
    async def get(self) -> None:
        records, by = self.context.records, (self.text_argument("by") or "instance").split(",")
        since, until = self.number_argument("since") or 0, self.number_argument("until") or math.inf
        jobs = records.read_each(records.index.find(Filter()))
        totals = await asyncio.to_thread(usage.totals, self.context.home, jobs, by, since, until)
        self.reply({"totals": totals})


class CleaningHandler(BaseHandler):
    async def post(self) -> None:
        self.reply(await self.context.cleaner.clean(self.body(GcRequest)))


UPKEEP_ROUTES: dict[str, type[BaseHandler]] = {
    "schedules": SchedulesHandler,
    "schedules/([^/]+)": ScheduleHandler,
    "schedules/([^/]+)/spec": ScheduleSpecHandler,
    "schedules/([^/]+)/(pause|resume)": PauseHandler,
    "usage": UsageHandler,
    "gc": CleaningHandler,
}
