"""The life of the service: take the home, listen, renew the lease, and leave when idle."""

from __future__ import annotations

import asyncio
import fcntl
import logging
import os
import secrets
import signal
import socket
import sys
import time
from contextlib import suppress
from dataclasses import replace

from tornado.httpserver import HTTPServer
from tornado.netutil import bind_sockets

from jupyterlab_jobs._version import __version__
from jupyterlab_jobs.blobs import BlobStore
from jupyterlab_jobs.model.errors import JobsError, ServiceError, StorageError, explained
from jupyterlab_jobs.model.limits import REQUEST_BYTES
from jupyterlab_jobs.service.base_handler import Context
from jupyterlab_jobs.service.cleaning import Cleaner
from jupyterlab_jobs.service.desk import Desk
from jupyterlab_jobs.service.records import JobRecords
from jupyterlab_jobs.service.routes import create_application
from jupyterlab_jobs.service.schedules import Schedules
from jupyterlab_jobs.service.supervisor import Supervisor
from jupyterlab_jobs.service.updates import Updates
from jupyterlab_jobs.storage.address import Address, live_address, lock_path
from jupyterlab_jobs.storage.layout import HEARTBEAT_SECONDS, Home
from jupyterlab_jobs.storage.records import find_record, write_record
from jupyterlab_jobs.storage.reserve import keep_reserve, with_reserve
from jupyterlab_jobs.util.disk import lock_file
from jupyterlab_jobs.util.host import host_id

log = logging.getLogger(__name__)


def main(*, daemon: bool, port: int) -> int:
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    for chatty in ("tornado.access", "httpx"):
        logging.getLogger(chatty).disabled = True
    try:
        asyncio.run(_serve(Home.default(), daemon, port))
    except (JobsError, OSError) as error:
        print(explained(error), file=sys.stdout if daemon else sys.stderr, flush=True)
        return 1
    return 0


async def _serve(home: Home, daemon: bool, port: int) -> None:
    home.create()
    held = _take(home)
    sockets = bind_sockets(port, "127.0.0.1")
    address = Address(
        url=f"http://127.0.0.1:{sockets[0].getsockname()[1]}",
        token=secrets.token_urlsafe(32),
        pid=os.getpid(),
        host=socket.gethostname(),
        host_id=host_id(),
        version=__version__,
        lock=held,
        config=os.environ.get("JUPYTERLAB_JOBS_CONFIG"),
    )
    records, updates = JobRecords(home), Updates()
    supervisor = Supervisor(home, records, updates)
    desk = Desk(home, records, supervisor, updates)
    schedules = Schedules(home, supervisor, desk, updates)
    cleaner = Cleaner(home, records, supervisor, desk)
    parts = (records, supervisor, desk, updates, schedules, cleaner)
    context = Context(home, address, BlobStore(home.blobs), *parts)
    server = HTTPServer(create_application(context), max_body_size=REQUEST_BYTES)
    server.add_sockets(sockets)
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, context.stopping.set)
    with_reserve(home, lambda: write_record(home.address, address))
    keep_reserve(home)
    log.info("Serving %s at %s", home.root, address.url)
    if daemon:  # The client that started us waits for this pipe to close.
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())

    loops = (supervisor.run(), supervisor.webhook.run(), schedules.run(), cleaner.run())
    tasks = [asyncio.create_task(work) for work in (*loops, _keep_house(context, daemon))]
    await context.stopping.wait()
    server.stop()
    for task in tasks:
        task.cancel()
    await server.close_all_connections()
    await asyncio.gather(*(backend.close() for backend in supervisor.backends.all_open()))
    if _still_ours(context):
        home.address.unlink(missing_ok=True)
    log.info("Stopped")


def _take(home: Home) -> str:
    path = lock_path(home, "service")
    # A client's look at the lock holds it for an instant, so one refusal proves nothing.
    for _ in range(100):
        if lock_file(path, fcntl.LOCK_EX | fcntl.LOCK_NB) is not None:
            with suppress(StorageError):
                last = find_record(Address, home.address)
                if last and last.host_id != host_id():
                    live_address(home)  # raises while the other host's lease is fresh
            return path.name
        time.sleep(0.01)
    raise ServiceError(
        f"A service already runs for {home.root}. See `jupyter jobs service status`."
    )


def _still_ours(context: Context) -> bool:
    with suppress(StorageError):
        if stored := find_record(Address, context.home.address):
            return stored.token == context.address.token
    return context.home.service.exists()


async def _keep_house(context: Context, leaves_when_idle: bool) -> None:
    supervisor = context.supervisor
    while True:
        await asyncio.sleep(
            min(HEARTBEAT_SECONDS, max(0.1, supervisor.backends.settings.idle_exit / 4))
        )
        if context.open_requests or supervisor.active_count or context.schedules.active_count:
            context.last_busy = time.monotonic()
        is_idle = (
            leaves_when_idle
            and time.monotonic() - context.last_busy > supervisor.backends.settings.idle_exit
        )
        if is_idle or not _still_ours(context):
            log.info("Idle" if is_idle else "The home was removed, or another host took it over")
            context.stopping.set()
            return
        keep_reserve(context.home)
        with suppress(OSError):  # A laptop's name can change with its network.
            context.address = replace(context.address, host=socket.gethostname(), host_id=host_id())
            context.home.address.touch()  # The lease holds on a full disk too.
            write_record(context.home.address, context.address)
