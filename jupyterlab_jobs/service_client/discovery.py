"""Finds the service, starts it, or replaces one that is out of date."""

from __future__ import annotations

import fcntl
import os
import signal
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from jupyterlab_jobs._version import __version__
from jupyterlab_jobs.model.envvars import JOB_ID
from jupyterlab_jobs.model.errors import ServiceError
from jupyterlab_jobs.storage.address import Address, live_address, lock_path
from jupyterlab_jobs.storage.layout import Home
from jupyterlab_jobs.util.disk import lock_file

_CONFIG = "JUPYTERLAB_JOBS_CONFIG"


@dataclass(frozen=True)
class Endpoint:
    url: str
    token: str = field(repr=False)
    is_ours: bool = True  # it serves our home, so it reads the blobs that we write

    @property
    def headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self.token}"} if self.token else {}


def running_service(home: Home) -> Endpoint | None:
    if endpoint := _service_elsewhere():
        return endpoint
    address = live_address(home)
    return Endpoint(address.url, address.token) if address else None


def _service_elsewhere() -> Endpoint | None:
    if url := os.environ.get("JUPYTERLAB_JOBS_URL"):
        if not url.startswith(("http://", "https://")):
            raise ServiceError(f"JUPYTERLAB_JOBS_URL must start with http:// or https://: {url!r}.")
        token = os.environ.get("JUPYTERLAB_JOBS_TOKEN", "").strip()
        return Endpoint(url.rstrip("/"), token, is_ours=False)
    return None


def ensure_service(home: Home, *, check_config: bool = False) -> Endpoint:
    """With `check_config`, a service that reads another file than the one we name is replaced."""
    if endpoint := _service_elsewhere():
        return endpoint
    if (address := live_address(home)) and not _is_outdated(address, check_config):
        return Endpoint(address.url, address.token)
    try:
        home.create()
        turn = lock_file(lock_path(home, "start"), fcntl.LOCK_EX)
    except OSError as error:
        message = (
            f"Cannot keep jobs in {home.root}: {error}. Set JUPYTERLAB_JOBS_HOME to another folder."
        )
        raise ServiceError(message) from None
    assert turn is not None
    try:
        if _is_outdated(live_address(home), check_config):
            stop_service(home)
        complaint = "" if live_address(home) else _spawn(home)
        if endpoint := running_service(home):
            return endpoint
        raise ServiceError(complaint or f"The job service did not start. See {home.service_log}.")
    finally:
        os.close(turn)


def stop_service(home: Home) -> bool:
    """Returns when it is gone. False if none was running."""
    if not (address := live_address(home)):
        return False
    with suppress(ProcessLookupError):
        os.kill(address.pid, signal.SIGTERM)
    freed = lock_file(home.service / address.lock, fcntl.LOCK_SH)
    assert freed is not None
    os.close(freed)
    return True


def service_command(*arguments: str) -> list[str]:
    return [sys.executable, "-m", "jupyterlab_jobs.service", *arguments]


def service_environment(home: Home) -> dict[str, str]:
    """Ours, but for a job's mark, and with paths that hold in another folder."""
    environment = {name: value for name, value in os.environ.items() if name != JOB_ID}
    environment["JUPYTERLAB_JOBS_HOME"] = str(home.root)
    if config := _named_config():
        environment[_CONFIG] = config
    return environment


def _named_config() -> str | None:
    named = os.environ.get(_CONFIG)
    return os.path.abspath(Path(named).expanduser()) if named else None  # noqa: PTH100


def _is_outdated(address: Address | None, check_config: bool) -> bool:
    if address is None:
        return False
    if check_config and _named_config() not in (None, address.config):
        return True
    if address.version == __version__:
        return False
    from packaging.version import Version

    return Version(address.version) < Version(__version__)


def _spawn(home: Home) -> str:
    """Returns when the service listens or has given up, with what it said if it did."""
    with home.service_log.open("ab") as log:
        started = subprocess.run(
            service_command("--daemon"),
            cwd=home.root,
            env=service_environment(home),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=log,
            start_new_session=True,
            check=False,
        )
    return started.stdout.decode(errors="replace").strip()
