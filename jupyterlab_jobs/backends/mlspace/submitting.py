"""Gives ML Space a job once, although its requests have no key by which a repeat would be known."""

from __future__ import annotations

import asyncio
import os
import re
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from jupyterlab_jobs.backends.mlspace.api import Api
from jupyterlab_jobs.backends.mlspace.session import InDoubtError
from jupyterlab_jobs.model.errors import InputError, JobsError, UnreachableError
from jupyterlab_jobs.model.job import Job
from jupyterlab_jobs.storage.records import find_record, write_record

_MOST_TRIES = 3


@dataclass(frozen=True)
class Ticket:
    """On disk before each request, so that the next service knows what may have happened."""

    tag: str  # in the job's description, which is all that can be searched
    workspace: str
    made_at: float
    tries: int = 0  # that may have got through
    in_doubt_since: float | None = None
    fault: str = ""  # of the last try
    name: str | None = None


async def open_ticket(api: Api, path: Path, job: Job) -> Ticket:
    """The job's ticket, which has a name if any earlier try got through."""
    if not (ticket := find_record(Ticket, path)):
        workspace = (await api.session.credentials()).workspace
        return _saved(path, Ticket(f"{job.id}-{os.urandom(4).hex()}", workspace, time.time()))
    settings = api.session.settings
    while ticket.in_doubt_since and not ticket.name:
        # ML Space shows a new job only after a while.
        is_last = time.time() > ticket.in_doubt_since + settings.patience
        await api.expect(ticket.workspace)
        try:
            names = await api.find(ticket.tag, ticket.made_at)
        except InputError as error:
            raise UnreachableError(f"It may have been submitted. {error}") from None
        if names or is_last:
            return _saved(path, replace(ticket, name=min(names, default=None), in_doubt_since=None))
        await asyncio.sleep(settings.poll)
    return ticket


async def submit(api: Api, path: Path, ticket: Ticket, job: Job, body: dict[str, Any]) -> None:
    if ticket.tries >= _MOST_TRIES:
        raise InputError(
            f"It was sent {ticket.tries} times, and ML Space never took it. {ticket.fault} "
            "Check its options, or restart it later."
        )
    await api.expect(ticket.workspace)
    sent = _saved(path, replace(ticket, tries=ticket.tries + 1, in_doubt_since=time.time()))
    try:
        name = await api.submit({**body, "job_desc": _description(job, ticket.tag)})
    except InDoubtError as error:
        _saved(path, replace(sent, in_doubt_since=time.time(), fault=str(error)))
        raise InDoubtError(f"{error} It is looked for there before it is sent again.") from None
    except JobsError:
        _saved(path, ticket)
        raise
    _saved(path, replace(sent, name=name, in_doubt_since=None))


def _description(job: Job, tag: str) -> str:
    """Without the characters that ML Space's firewall may take for an attack."""
    words = re.sub(r"\.\.+|[^\w.,:=+-]+", " ", job.desc or job.name).strip()
    return f"{words[:160]} - jupyterlab-jobs {tag}"


def _saved(path: Path, ticket: Ticket) -> Ticket:
    write_record(path, ticket, sync=True)
    return ticket
