"""A trivial cell beside submitit's LocalExecutor, and the delay of a job's output.

Both run in one process on one interpreter, in alternating rounds. Ours goes through a real kernel,
as a notebook's cell does. submitit's result and log are polled every 5 ms, not once a second.
"""

from __future__ import annotations

import argparse
import os
import platform
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import submitit
from jupyter_client.blocking.client import BlockingKernelClient
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import KernelManager

from jupyterlab_jobs.client.discovery import stop_service
from jupyterlab_jobs.model.layout import Home

SETTLE_SECONDS = 0.5  # so that neither side pays for what the other does after its job
TRIVIAL = "%%remote_job\nprint('hello')\nresult = a + 1"
STAMPS = """%%remote_job --quiet
import random, time
for _ in range({count}):
    time.sleep(random.uniform(0.02, 0.08))
    print(time.time())
"""


@contextmanager
def kernel_in(folder: Path) -> Iterator[BlockingKernelClient]:
    manager = KernelManager(
        kernel_spec_manager=KernelSpecManager(kernel_dirs=[]), transport="ipc", ip=f"{folder}/k"
    )
    manager.start_kernel(cwd=str(folder))
    client = manager.client()
    client.start_channels()
    try:
        client.wait_for_ready(timeout=60)
        yield client
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def execute(kernel: BlockingKernelClient, source: str, on_text: Callable[[str], object]) -> None:
    def on_message(message: dict[str, Any]) -> None:
        if message["msg_type"] == "stream" and message["content"]["name"] == "stdout":
            on_text(message["content"]["text"])

    reply = kernel.execute_interactive(source, output_hook=on_message, timeout=120)["content"]
    if reply["status"] != "ok":
        raise RuntimeError(f"{reply['ename']}: {reply['evalue']}")


def time_ours(kernel: BlockingKernelClient) -> tuple[float, float]:
    time.sleep(SETTLE_SECONDS)
    start, seen = time.perf_counter(), []
    execute(kernel, TRIVIAL, lambda _: seen.append(time.perf_counter()))
    return seen[0] - start, time.perf_counter() - start


def time_submitit(executor: Any) -> tuple[float, float]:
    def trivial(a: int) -> int:
        print("hello", flush=True)
        return a + 1

    time.sleep(SETTLE_SECONDS)
    start = time.perf_counter()
    job = executor.submit(trivial, 1)
    while "hello" not in (job.stdout() or ""):
        time.sleep(0.005)
    first_output = time.perf_counter() - start
    while not job.done():
        time.sleep(0.005)
    job.result()
    return first_output, time.perf_counter() - start


def output_delays(kernel: BlockingKernelClient, count: int) -> list[float]:
    """From a `print` in the job to its arrival at the kernel's client."""
    delays: list[float] = []
    source = STAMPS.format(count=count)
    execute(
        kernel, source, lambda text: delays.extend(time.time() - float(t) for t in text.split())
    )
    return delays


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=20)
    rounds = parser.parse_args().rounds
    for name in ("PYTHONDONTWRITEBYTECODE", "PYTHONUNBUFFERED", "JUPYTERLAB_JOBS_URL"):
        os.environ.pop(name, None)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        os.environ["JUPYTERLAB_JOBS_HOME"] = str(folder / "home")
        executor = submitit.LocalExecutor(folder / "submitit")
        try:
            with kernel_in(folder) as kernel:
                execute(kernel, "%load_ext jupyterlab_jobs\na = 1", print)
                cold, *timed = [
                    (time_ours(kernel), time_submitit(executor)) for _ in range(rounds + 1)
                ]
                delays = output_delays(kernel, 200)
        finally:
            stop_service(Home.default())

    print(f"Python {platform.python_version()}, {os.cpu_count()} CPUs, medians of {rounds} rounds")
    for index, measure in enumerate(("to first output", "to results")):
        ours, theirs = (statistics.median(pair[side][index] for pair in timed) for side in (0, 1))
        print(f"{measure:16} ours {ours:.3f} s  submitit {theirs:.3f} s  ratio {ours / theirs:.2f}")
    print(f"first job, with the service's start: {cold[0][1]:.3f} s")
    median, p95 = (1000 * statistics.quantiles(delays, n=20)[at] for at in (9, 18))
    print(f"output delay of {len(delays)} lines: median {median:.1f} ms, p95 {p95:.1f} ms")


if __name__ == "__main__":
    main()
