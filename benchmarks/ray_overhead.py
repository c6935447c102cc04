"""A trivial command and a trivial cell on Ray, beside the same command as a bare Ray job.

All three run on one throwaway cluster, in alternating rounds, and are timed from submission until
their output is in hand. Our command includes the start of the command line, and our cell goes
through a real kernel. The bare job goes through the REST API, and is polled every 50 ms. Our jobs
use a ready interpreter. Needs root, as the test clusters do.
"""

from __future__ import annotations

import argparse
import importlib
import json
import os
import platform
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import httpx
from latency import execute, kernel_in, time_ours

from jupyterlab_jobs.client.discovery import stop_service
from jupyterlab_jobs.model.layout import Home

COMMAND = ["echo", "hello"]
CLI = [sys.executable, "-c", "from jupyterlab_jobs.cli import main; main()"]
BARE = "bare Ray job"
GOAL_SECONDS = 1


def time_command() -> float:
    start = time.perf_counter()
    said = subprocess.check_output([*CLI, "run", "--quiet", "--", *COMMAND], text=True)
    assert said == "hello\n"
    return time.perf_counter() - start


def time_bare(api: httpx.Client) -> float:
    start = time.perf_counter()
    request = {"entrypoint": shlex.join(COMMAND)}
    job = api.post("/api/jobs/", json=request).raise_for_status().json()["submission_id"]
    while (state := api.get(f"/api/jobs/{job}").json())["status"] in ("PENDING", "RUNNING"):
        time.sleep(0.05)
    assert state["status"] == "SUCCEEDED", state["message"]
    assert "hello" in api.get(f"/api/jobs/{job}/logs").json()["logs"].splitlines()
    return time.perf_counter() - start


def alternate(sides: dict[str, Callable[[], float]], rounds: int) -> dict[str, list[float]]:
    """The first round, which starts the service, does not count. Each begins with another side."""
    names = list(sides)
    timed: dict[str, list[float]] = {name: [] for name in names}
    for number in range(rounds + 1):
        for name in names[number % len(names) :] + names[: number % len(names)]:
            time.sleep(1)  # Ray tidies up after a job, which would slow the next.
            timed[name].append(sides[name]())
    return {name: seconds[1:] for name, seconds in timed.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    rounds = parser.parse_args().rounds
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
    clusters = importlib.import_module("clusters")
    for name in ("PYTHONDONTWRITEBYTECODE", "PYTHONUNBUFFERED", "JUPYTERLAB_JOBS_URL"):
        os.environ.pop(name, None)
    with tempfile.TemporaryDirectory() as scratch, clusters.start("ray") as cluster:
        os.chdir(scratch)
        backend = cluster.backend | {"python": cluster.python}
        config = Path(scratch, "jupyter_jobs.yaml")
        config.write_text(json.dumps({"default-backend": "ray", "backends": {"ray": backend}}))
        os.environ.update(
            JUPYTERLAB_JOBS_HOME=f"{scratch}/home", JUPYTERLAB_JOBS_CONFIG=str(config)
        )
        headers = {"Authorization": f"Bearer {Path(backend['token-file']).read_text()}"}
        api = httpx.Client(
            base_url=backend["address"], headers=headers, trust_env=False, timeout=60
        )
        try:
            with api, kernel_in(Path(scratch)) as kernel:
                execute(kernel, "%load_ext jupyterlab_jobs\na = 1", print)
                sides = {
                    BARE: lambda: time_bare(api),
                    "our command": time_command,
                    "our cell": lambda: time_ours(kernel)[1],
                }
                timed = alternate(sides, rounds)
        finally:
            stop_service(Home.default())

    print(f"Python {platform.python_version()}, {os.cpu_count()} CPUs, medians of {rounds} rounds")
    for name, seconds in timed.items():
        more = statistics.median(seconds) - statistics.median(timed[BARE])
        verdict = f"  {more:+.2f} s, goal {'met' if more <= GOAL_SECONDS else 'missed'}"
        spread = f"{statistics.median(seconds):.2f} s ({min(seconds):.2f} to {max(seconds):.2f})"
        print(f"{name:14}{spread}{'' if name == BARE else verdict}")


if __name__ == "__main__":
    main()
