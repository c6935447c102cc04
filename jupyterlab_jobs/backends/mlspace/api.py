"""ML Space's calls about jobs."""

from __future__ import annotations

import re
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from jupyterlab_jobs.backends.mlspace.session import Session, json_of
from jupyterlab_jobs.model.errors import InputError, SignInError
from jupyterlab_jobs.model.job import iso_time

NOT_FOUND = "job not found"  # the status of an unknown job, and at first of a new one

_PAGE = 500
_DAY = 86400
_NO_LOG = re.compile(r"[^\n]*(in queue\. Try later|No such job)[^\n]*\s*")
_LINE_PREFIX = re.compile(r"(?m)^(\d{4}-\S+ )?(\[\d+,\d+\]<std(out|err)>:)?")


class Phase(IntEnum):
    """The greater of two is the more alive."""

    ENDED = 0
    ENDING = 1
    UNKNOWN = 2  # It may be new.
    WAITING = 3
    RUNNING = 4


_PHASES = {
    NOT_FOUND: Phase.UNKNOWN,
    **dict.fromkeys(("pending", "inqueue"), Phase.WAITING),
    **dict.fromkeys(("completing", "terminating", "aborting"), Phase.ENDING),
    **dict.fromkeys(("completed", "succeeded", "failed"), Phase.ENDED),
    **dict.fromkeys(("stopped", "deleted", "terminated", "aborted"), Phase.ENDED),
}


@dataclass(frozen=True)
class State:
    name: str
    status: str
    seconds: float = 0  # for which it ran, once it has ended

    @property
    def phase(self) -> Phase:
        """A status that is new to us may well be costing money."""
        return _PHASES.get(self.status, Phase.RUNNING)


class NoImageError(InputError):
    pass


class Api:
    def __init__(self, session: Session) -> None:
        self.session = session
        self._region = {"region": session.settings.region}

    async def expect(self, workspace: str) -> None:
        """In any other workspace, a job would seem never to have existed."""
        if (await self.session.credentials()).workspace != workspace:
            raise SignInError(
                f"The profile {self.session.settings.profile!r} now names another workspace than "
                "the one that has this job. Put the earlier one back."
            )

    async def submit(self, body: dict[str, Any]) -> str:
        response = await self.session.call("POST", "jobs", json=body | self._region, allow=[409])
        if response.status_code == 409:
            raise NoImageError(
                f"ML Space has no image {body['base_image']}: {self.session.said(response)}. "
                "Name one of its base images, or one in the workspace's registry, with its tag."
            )
        return str(json_of(response, "job_name"))

    async def state(self, name: str) -> State:
        response = await self.session.call("GET", f"jobs/{name}")
        status = str(json_of(response, "status")).lower()
        began, ended = map(response.json().get, ("running_at", "completed_at"))
        return State(name, status, max(0, ended - began) if began and ended else 0)

    async def find(self, tag: str, since: float) -> list[str]:
        """The jobs whose description has the tag. Neither the order nor `count` is relied on."""
        query = {**self._region, "start_date": iso_time(since - _DAY), "limit": _PAGE}
        described: dict[str, str] = {}
        offset = 0
        while True:
            response = await self.session.call("GET", "jobs", params={**query, "offset": offset})
            page = {job["job_name"]: job.get("job_desc") or "" for job in json_of(response, "jobs")}
            if page.keys() <= described.keys():
                return [name for name, desc in described.items() if tag in desc]
            described |= page
            offset += len(page)

    async def delete(self, name: str) -> None:
        """The reply is `deleted` whatever happened, so only the status tells."""
        await self.session.call("DELETE", f"jobs/{name}", params=self._region)

    async def log(self, name: str) -> str:
        """Of a job that has ended. With `tail`, the lines would come newest first."""
        text = await self.session.text(f"jobs/{name}/logs", **self._region, tail=0, verbose=True)
        return "" if _NO_LOG.fullmatch(text) else _LINE_PREFIX.sub("", text).strip()
