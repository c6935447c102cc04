"""A throwaway Ray cluster as the default backend, and bare jobs on it. Needs root."""

from __future__ import annotations

import importlib
import json
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import httpx

from jupyterlab_jobs.client.discovery import stop_service
from jupyterlab_jobs.model.layout import Home

CLI = [sys.executable, "-c", "from jupyterlab_jobs.cli import main; main()"]


@contextmanager
def ray_cluster(software: str) -> Iterator[tuple[Any, httpx.Client]]:
    """Gives the cluster and its own API, in an empty folder. `software` is `python` or `wheels`."""
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
    clusters = importlib.import_module("clusters")
    for name in ("PYTHONDONTWRITEBYTECODE", "PYTHONUNBUFFERED", "JUPYTERLAB_JOBS_URL"):
        os.environ.pop(name, None)
    with tempfile.TemporaryDirectory() as scratch, clusters.start("ray") as cluster:
        os.chdir(scratch)
        backend = cluster.backend | {software: getattr(cluster, software)}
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
            with api:
                yield cluster, api
        finally:
            stop_service(Home.default())


def time_bare(api: httpx.Client, entrypoint: str, **keys: Any) -> float:
    """From submission until its log is in hand, asking every 50 ms."""
    start, request = time.perf_counter(), {"entrypoint": entrypoint, **keys}
    job = api.post("/api/jobs/", json=request).raise_for_status().json()["submission_id"]
    while (state := api.get(f"/api/jobs/{job}").json())["status"] in ("PENDING", "RUNNING"):
        time.sleep(0.05)
    if state["status"] != "SUCCEEDED":
        raise RuntimeError(state["message"])
    api.get(f"/api/jobs/{job}/logs").raise_for_status()
    return time.perf_counter() - start
