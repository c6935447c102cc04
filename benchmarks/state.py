"""Times the transfer of variables to a job and back, beside plain pickle.

    python benchmarks/state.py [--rows 1000000] [--mib 1024]

Each side runs in a process of its own. Starting these is not timed.
"""

from __future__ import annotations

import argparse
import multiprocessing
import pickle
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from jupyterlab_jobs import state
from jupyterlab_jobs.blobs import BlobStore
from jupyterlab_jobs.capture.names import read_cell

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
    return received.collect(store), seconds + time.perf_counter() - started


def kernel(set_up: str, cells: list[str]) -> None:
    shell = new_shell()
    shell.run_cell(set_up).raise_error()
    peak = peak_mib()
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
            applying = time.perf_counter() - started
            print(
                f"  {cell:34} {sending + in_job + applying:6.2f} s (send {sending:.2f}, job "
                f"{in_job:.2f}, apply {applying:.2f}); stored {stored_mib(root) - before:.1f} MiB; "
                f"kernel peak +{peak_mib() - peak:.0f} MiB",
                flush=True,
            )


def plain_pickle(set_up: str) -> None:
    namespace: dict[str, Any] = {}
    exec(set_up, namespace)
    started = time.perf_counter()
    there = pickle.loads(pickle.dumps(namespace["data"], 5))
    one_way = time.perf_counter() - started
    namespace["data"] = pickle.loads(pickle.dumps(there, 5))
    both = time.perf_counter() - started
    print(f"  {'plain pickle, there and back':34} {both:6.2f} s (there {one_way:.2f})", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--mib", type=int, default=1024)
    options = parser.parse_args()

    if options.mib:
        print(f"An array of {options.mib} MiB", flush=True)
        set_up = f"import numpy as np; data = np.arange({options.mib * MIB // 8})"
        in_new_process(
            kernel, set_up, ["x = 1", "x = data[5]", "x = data[6]", "data[0] = 7", "data += 1"]
        )
    for count in (options.rows // 4, options.rows) if options.rows else ():
        print(f"A list of {count:,} dicts", flush=True)
        set_up = (
            f"data = [{{'id': i, 'name': f'row {{i}}', 'score': i / 3}} for i in range({count})]"
        )
        in_new_process(plain_pickle, set_up)
        cells = ["x = len(data)", "data[5]['id'] = -1", "for row in data: row['id'] += 1"]
        in_new_process(kernel, set_up, cells)


if __name__ == "__main__":
    main()
