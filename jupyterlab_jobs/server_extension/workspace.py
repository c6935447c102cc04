"""The routes that touch the server's own files: submit from them, or save a job's there."""

from __future__ import annotations

import asyncio
import json
import os
import shlex
import shutil
import sys
from collections.abc import Awaitable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, TypeVar

from jupyter_client.kernelspec import NoSuchKernel
from jupyter_core.utils import ensure_async
from jupyter_server.auth.decorator import authorized
from jupyter_server.base.handlers import APIHandler
from tornado import web

from jupyterlab_jobs.model.errors import InputError, JobsError, NotFoundError
from jupyterlab_jobs.model.software import PYTHON_PROGRAM
from jupyterlab_jobs.server_extension.access import require
from jupyterlab_jobs.server_extension.upstream import RESOURCE
from jupyterlab_jobs.service_client import ServiceClient
from jupyterlab_jobs.service_client.download import Delivery, bring_files
from jupyterlab_jobs.storage.records import from_json

WORKSPACE_PATH = "jupyterlab-jobs/workspace/"
# Without the working folder on its path, where a user's `random.py` would break it.
_START = "import sys; del sys.path[0]; from jupyterlab_jobs.cli import main; main()"
_INTERPRETERS = {".sh": "bash", ".r": "Rscript", ".jl": "julia"}

T = TypeVar("T")


@dataclass(frozen=True)
class RunRequest:
    path: str
    arguments: str = ""  # a script's, or a notebook's parameters
    kernel: str | None = None  # whose Python captures and runs it
    instance: str | None = None
    timeout: str | None = None
    at: str | None = None
    cron: str | None = None
    timezone: str | None = None


@dataclass(frozen=True)
class LabRequest:
    instance: str | None = None
    timeout: str | None = None
    image: str | None = None
    dir: str | None = None  # where it runs


@dataclass(frozen=True)
class SaveRequest:
    job: str
    folder: str
    path: str | None = None  # of one file, from the job's folder


def root_of(contents_manager: object) -> Path | None:
    """None if the server's files are not on its disk."""
    root = getattr(contents_manager, "root_dir", "")
    return Path(root) if hasattr(contents_manager, "_get_os_path") and root else None


class _WorkspaceHandler(APIHandler):
    auth_resource = RESOURCE

    def parsed(self, kind: type[T]) -> T:
        return from_json(kind, self.get_json_body() or {}, strict=True)

    async def place(self, path: str, action: str) -> Path:
        """Only what the file browser could reach."""
        await require(self, action, "contents")
        if not (root := root_of(self.contents_manager)):
            raise InputError("This server's files are not on its disk, so jobs cannot use them.")
        place = Path(os.path.normpath(root / path.strip("/")))  # noqa: ASYNC240 - it reads no disk
        if not place.is_relative_to(root) or not await asyncio.to_thread(os.path.exists, place):
            raise NotFoundError(f"The file browser has no {path!r}.")
        return place

    async def answer(self, work: Awaitable[dict[str, Any]]) -> None:
        try:
            reply = await work
        except JobsError as error:
            self.set_status(error.http_status)
            reply = {"code": error.code, "message": str(error)}
        await self.finish(json.dumps(reply))


class RunHandler(_WorkspaceHandler):
    @web.authenticated
    @authorized(action="execute")  # type: ignore[untyped-decorator]
    async def post(self) -> None:
        await self.answer(self._run())

    async def _run(self) -> dict[str, Any]:
        request = self.parsed(RunRequest)
        file, python = await self.place(request.path, "read"), await self._python(request.kernel)
        arguments = _cli_arguments(request, file, Path(python).name)
        # A notebook runs in the Python that captures it. A script only names its own.
        capturer = python if file.suffix == ".ipynb" else sys.executable
        return await _submit(capturer, arguments, file.parent, Path(python).parent)

    async def _python(self, kernel: str | None) -> str:
        if not kernel:
            return sys.executable
        try:
            argv = (await ensure_async(self.kernel_spec_manager.get_kernel_spec(kernel))).argv
        except NoSuchKernel:
            raise InputError(f"There is no kernel {kernel!r}. Choose another.") from None
        program, module = argv[0], argv[argv.index("-m") + 1] if "-m" in argv[:-1] else ""
        # A wrapper, such as nb_conda_kernels', would start another Python than its own.
        if not PYTHON_PROGRAM.fullmatch(Path(program).name) or not module.startswith("ipykernel"):
            raise InputError(f"The kernel {kernel} is not a Python with ipykernel. Choose another.")
        # Jupyter too takes a bare `python` for its own.
        return str(shutil.which(program) or program) if "/" in program else sys.executable


class LabHandler(_WorkspaceHandler):
    @web.authenticated
    @authorized(action="execute")  # type: ignore[untyped-decorator]
    async def post(self) -> None:
        await self.answer(self._start())

    async def _start(self) -> dict[str, Any]:
        options = _detached(asdict(self.parsed(LabRequest)))
        root, programs = await self.place("", "read"), Path(sys.executable).parent
        return await _submit(sys.executable, ["lab", *options], root, programs)


async def _submit(
    python: str, arguments: list[str], folder: Path, programs: Path
) -> dict[str, Any]:
    """In a process of its own, since capturing a job depends on the folder and the Python."""
    path = os.pathsep.join((str(programs), os.environ.get("PATH", os.defpath)))
    process = await asyncio.create_subprocess_exec(
        *(python, "-c", _START, *arguments),
        cwd=folder,
        env={**os.environ, "PATH": path},
        stdin=asyncio.subprocess.DEVNULL,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.PIPE,
    )
    printed, said = (out.decode(errors="replace").strip() for out in await process.communicate())
    if "No module named 'jupyterlab_jobs'" in said:
        raise InputError(f"{python} lacks jupyterlab-jobs. Install it there, with pip.")
    if process.returncode:
        raise InputError(said.rpartition("Error: ")[2] if process.returncode == 2 else said)
    return {"id": printed if printed.isalnum() else None, "notices": said.splitlines()}


def _detached(given: dict[str, str | None]) -> list[str]:
    return ["--detach", "--quiet", *(f"--{k}={v}" for k, v in given.items() if v is not None)]


def _cli_arguments(request: RunRequest, file: Path, python: str) -> list[str]:
    given = {key: getattr(request, key) for key in ("instance", "timeout", "at", "cron")}
    given["timezone"] = request.timezone if request.at or request.cron else None
    options = _detached(given)
    try:
        words = shlex.split(request.arguments)
    except ValueError as error:
        raise InputError(f"Cannot read the arguments: {str(error).lower()}.") from None
    name, suffix = f"./{file.name}" if file.name[0] == "-" else file.name, file.suffix.lower()
    if suffix in (".yaml", ".yml"):
        if words:
            raise InputError("A job file takes no arguments. Put them under its `args`.")
        return ["execute", *options, f"--config={name}"]
    if suffix == ".ipynb":
        return ["run", *options, *(f"--param={word}" for word in words), name]
    if not (program := {".py": python, **_INTERPRETERS}.get(suffix)):
        raise InputError(f"{file.name} is no script, notebook or job file.")
    return ["run", *options, "--", program, name, *words]


class SaveHandler(_WorkspaceHandler):
    @web.authenticated
    @authorized(action="execute")  # type: ignore[untyped-decorator]
    async def post(self) -> None:
        await self.answer(self._save())

    async def _save(self) -> dict[str, Any]:
        request = self.parsed(SaveRequest)
        return await asyncio.to_thread(_bring, request, await self.place(request.folder, "write"))


def _bring(request: SaveRequest, folder: Path) -> dict[str, Any]:
    notices: list[str] = []
    client = ServiceClient()
    job, into = client.get(request.job), folder.resolve()
    how = Delivery(into, request.path, again=True)
    written = bring_files(client, job, notices.append, how, quiet=True)
    return {"written": [os.path.relpath(path, into) for path in written], "notices": notices}
