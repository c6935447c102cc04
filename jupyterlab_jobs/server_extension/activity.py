"""Counts jobs that need this machine as activity, so that no culler ends them with the server."""

from __future__ import annotations

import asyncio
from contextlib import suppress
from datetime import datetime, timezone

from jupyter_server.serverapp import ServerApp

from jupyterlab_jobs.model.errors import JobsError
from jupyterlab_jobs.server_extension.upstream import Upstream

_LONGEST_PAUSE = 30


async def report_activity(server: ServerApp, upstream: Upstream) -> None:
    patience = server.shutdown_no_activity_timeout
    while True:
        with suppress(JobsError, OSError, ValueError):
            if await upstream.is_running():
                async with upstream.open("GET", "status") as response:
                    await response.aread()
                if response.json().get("jobs_here"):
                    # A key that ends so counts for the Hub's culler and the server's own.
                    moment = datetime.now(timezone.utc)
                    server.web_app.settings["jupyterlab_jobs_last_activity"] = moment
        await asyncio.sleep(min(_LONGEST_PAUSE, patience / 3) if patience > 0 else _LONGEST_PAUSE)
