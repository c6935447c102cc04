"""Times the transfer of variables to a job and back, beside plain pickle.

    python benchmarks/state.py [--rows 1000000] [--mib 1024] [--rounds 3]

Each side runs in a process of its own. Starting these is not timed.
"""

from __future__ import annotations

import argparse
import multiprocessing
import pickle
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from jupyterlab_jobs import state
from jupyterlab_jobs.blobs import BlobStore
from jupyterlab_jobs.capture.analysis.cell_names import read_cell

MIB = 1 << 20


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def new_shell() -> Any:
    main = sys.modules["__main__"]
    shell = InteractiveShell.instance(config=Config(HistoryManager={"enabled": False}))
    sys.modules["__main__"] = main  # Where multiprocessing looks for this file's functions.
    return shell


def peak_mib() -> float:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / (MIB if sys.platform == "darwin" else 1024)


def stored_mib(root: Path) -> float:
    return sum(path.stat().st_size for path in root.glob("*/*") if path.is_file()) / MIB


def job(root: Path, ref: str, cell: str) -> tuple[str, float]:
    shell, store = new_shell(), BlobStore(root)
    started = time.perf_counter()
    received = state.receive(shell, ref, store, scratch=root, relocate=str)
    seconds = time.perf_counter() - started
    shell.run_cell(cell, store_history=True).raise_error()
    started = time.perf_counter()
    return received.collect(
        store, work_root=f"{root}/work"
    ), seconds + time.perf_counter() - started


class Trip(NamedTuple):
    """What it cost to take variables to a job and back."""

    seconds: float
    stored_mib: float
    peak_rise_mib: float


def kernel(set_up: str, cells: list[str]) -> list[Trip]:
    shell = new_shell()
    shell.run_cell(set_up).raise_error()
    peak, trips = peak_mib(), []
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        store = BlobStore(root)
        for cell in cells:
            before, started = stored_mib(root), time.perf_counter()
            reads = read_cell(cell, shell).reads
            sent = state.send(shell, store, reads=reads, is_own_module=lambda _: False)
            sending = time.perf_counter() - started
            result, in_job = in_new_process(job, root, sent.ref, cell)
            started = time.perf_counter()
            state.apply(shell, result, store, input_ref=sent.ref, sent=sent, waited=True)
            del sent
            seconds = sending + in_job + time.perf_counter() - started
            trips.append(Trip(seconds, stored_mib(root) - before, peak_mib() - peak))
    return trips


def plain_pickle(set_up: str) -> float:
    """There and back: two dumps and two loads, in memory."""
    namespace: dict[str, Any] = {}
    exec(set_up, namespace)
    started = time.perf_counter()
    there = pickle.loads(pickle.dumps(namespace["data"], 5))
    namespace["data"] = pickle.loads(pickle.dumps(there, 5))
    return time.perf_counter() - started


def compare_array(mib: int) -> None:
    set_up = f"import numpy as np; data = np.arange({mib * MIB // 8})"
    cells = ["x = 1", "x = data[5]", "x = data[6]", "data[0] = 7", "data += 1"]
    plain = in_new_process(plain_pickle, set_up)
    print(f"An array of {mib} MiB, one cell after another. Plain pickle: {plain:.2f} s")
    for cell, trip in zip(cells, in_new_process(kernel, set_up, cells), strict=True):
        print(
            f"  {cell:34} {trip.seconds:5.2f} s, ratio {trip.seconds / plain:.2f}; stored "
            f"{trip.stored_mib:.1f} MiB; kernel's peak +{trip.peak_rise_mib:.0f} MiB"
        )


def compare_dicts(count: int, rounds: int) -> None:
    set_up = f"data = [{{'id': i, 'name': f'row {{i}}', 'score': i / 3}} for i in range({count})]"
    cells = ["x = len(data)", "data[5]['id'] = -1", "for row in data: row['id'] += 1"]
    timed = [
        [
            in_new_process(plain_pickle, set_up),
            *(in_new_process(kernel, set_up, [cell])[0].seconds for cell in cells),
        ]
        for _ in range(rounds)
    ]
    plain, *ours = map(statistics.median, zip(*timed, strict=True))
    print(f"A list of {count:,} dicts, medians of {rounds} rounds. Plain pickle: {plain:.2f} s")
    for cell, seconds in zip(cells, ours, strict=True):
        print(f"  {cell:34} {seconds:5.2f} s, ratio {seconds / plain:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--mib", type=int, default=1024)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if options.mib:
        compare_array(options.mib)
    for count in (options.rows // 4, options.rows) if options.rows else ():
        compare_dicts(count, options.rounds)


if __name__ == "__main__":
    main()
