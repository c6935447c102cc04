"""ML Space's calls about jobs."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

from jupyterlab_jobs.backends.allocation import EngineStatus, Phase
from jupyterlab_jobs.backends.mlspace.session import Session, json_field
from jupyterlab_jobs.model.errors import InputError, SignInError
from jupyterlab_jobs.model.job import Reason, iso_time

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
