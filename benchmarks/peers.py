"""submitit, papermill and jupyter-scheduler, each at its best."""

from __future__ import annotations

import json
import os
import secrets
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import httpx
import submitit
from harness import SETTLE_SECONDS

from jupyterlab_jobs.util.host import free_port

# Apart from ours, since jupyter-scheduler pins old versions of much that we use.
_PACKAGES = ("papermill==2.7.0", "jupyter-scheduler==2.12.1", "ipykernel")
_POLL_SECONDS = 0.005
_PAPERMILL = """
import sys, time, papermill
for _ in sys.stdin:
    start = time.perf_counter()
    papermill.execute_notebook("trivial.ipynb", "out.ipynb", progress_bar=False)
    print(time.perf_counter() - start, flush=True)
"""


class Submitit:
    """Its `LocalExecutor`, polled every 5 ms and not once a second."""

    def __init__(self) -> None:
        self._executor = submitit.LocalExecutor(
            Path.cwd().with_name("submitit"), max_pickle_size_gb=2
        )

    def time(self, function: Callable[..., object], *arguments: object) -> tuple[float, float]:
        """Until it has printed hello, and until its result is in hand."""
        time.sleep(SETTLE_SECONDS)
        start = time.perf_counter()
        job = self._executor.submit(function, *arguments)
        while "hello" not in (job.stdout() or "") and not job.done():
            time.sleep(_POLL_SECONDS)
        first_output = time.perf_counter() - start
        _result(job)
        return first_output, time.perf_counter() - start

    def run_many(self, count: int, function: Callable[..., object], *arguments: object) -> None:
        for job in [self._executor.submit(function, *arguments) for _ in range(count)]:
            _result(job)


@contextmanager
def papermill() -> Iterator[Callable[[], float]]:
    """Gives what times one notebook. Its API is imported already."""
    _write_notebook()
    command = [_python(), "-c", _PAPERMILL]
    with subprocess.Popen(
        command, env=_environment(), stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
    ) as process:

        def time_one() -> float:
            assert process.stdin
            assert process.stdout
            process.stdin.write(b"\n")
            return float(process.stdout.readline())

        time_one()
        yield time_one


@contextmanager
def jupyter_scheduler() -> Iterator[Callable[[], None]]:
    """Gives what runs one notebook through its REST API, asking every 50 ms."""
    _write_notebook()
    port, token = free_port(), secrets.token_hex()
    command = [_python(), "-m", "jupyter_server", "--allow-root", "--log-level=ERROR"]
    command += ["--ip=127.0.0.1", f"--port={port}", "--port-retries=0"]
    url, headers = f"http://127.0.0.1:{port}/scheduler", {"Authorization": f"token {token}"}
    with (
        subprocess.Popen(command, env={**_environment(), "JUPYTER_TOKEN": token}) as server,
        httpx.Client(base_url=url, headers=headers, trust_env=False, timeout=60) as api,
    ):

        def run_one() -> None:
            request = {"input_uri": "trivial.ipynb", "name": "trivial", "output_formats": ["ipynb"]}
            reply = api.post("jobs", json={**request, "runtime_environment_name": ""})
            job = f"jobs/{reply.raise_for_status().json()['job_id']}"
            while (state := api.get(job).json())["status"] != "COMPLETED":
                if state["status"] == "FAILED":
                    raise RuntimeError(state["status_message"])
                time.sleep(0.05)

        try:
            while server.poll() is None and not _answers(api):
                time.sleep(0.1)
            run_one()
            yield run_one
        finally:
            server.terminate()


def _result(job: Any) -> None:
    while not job.done():
        time.sleep(_POLL_SECONDS)
    job.result()


def _answers(api: httpx.Client) -> bool:
    with suppress(httpx.TransportError):
        return api.get("jobs").is_success
    return False


@cache
def _python() -> str:
    folder = Path(sys.prefix, "peers")
    python = str(folder / "bin" / "python")
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    subprocess.run([python, "-m", "pip", "install", "-qq", *_PACKAGES], check=True)
    return python


def _environment() -> dict[str, str]:
    path = f"{Path(_python()).parent}:{os.environ['PATH']}"
    return {**os.environ, "PATH": path, "JUPYTER_DATA_DIR": str(Path.cwd().with_name("data"))}


def _write_notebook() -> None:
    cell = {"cell_type": "code", "id": "a", "source": "print('hello')", "execution_count": None}
    kernel = {"name": "python3", "display_name": "Python", "language": "python"}
    notebook = {
        "nbformat": 4,
        "nbformat_minor": 5,
        "metadata": {"kernelspec": kernel},
        "cells": [{**cell, "metadata": {}, "outputs": []}],
    }
    Path("trivial.ipynb").write_text(json.dumps(notebook))
