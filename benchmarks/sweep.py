"""A sweep of CPU-bound trials beside Ray Tune, and what a large sweep stores.

Each trial spends two seconds of CPU time, and both sides run one for each core. Ours is a cell on
`local`, timed in a real kernel. Tune is timed around `fit`, on a cluster that is already up. That
needs root and `scripts/install-clusters tune`.
"""

from __future__ import annotations

import argparse
import os
import shlex
import tempfile
import time
from pathlib import Path

from latency import execute, kernel_in
from on_ray import ray_cluster

from jupyterlab_jobs.client.discovery import stop_service
from jupyterlab_jobs.model.layout import Home
from jupyterlab_jobs.model.units import format_size

TRIALS, SECONDS, SHARED_BYTES = 24, 2, 64 << 20
CORES = os.cpu_count() or 1
WORK = f"""import time
def work(x):
    end = time.process_time() + {SECONDS}
    while time.process_time() < end:
        sum(range(1000))
    return {{"loss": x}}
"""
TUNE = f"""{WORK}
import ray
from ray import tune
ray.init(address="auto")
start, limit = time.perf_counter(), tune.TuneConfig(max_concurrent_trials={CORES})
space = {{"x": tune.grid_search(list(range({TRIALS})))}}
grid = tune.Tuner(lambda config: work(config["x"]), param_space=space, tune_config=limit).fit()
assert grid.get_best_result("loss", "min").config["x"] == 0
print("took", time.perf_counter() - start)
"""


def time_ours(large: int) -> tuple[float, float, int]:
    """The seconds of the small sweep and of the large one, and the bytes that the latter stored."""
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["JUPYTERLAB_JOBS_HOME"] = f"{scratch}/home"
        try:
            with kernel_in(Path(scratch)) as kernel:

                def timed(source: str) -> float:
                    start = time.perf_counter()
                    execute(kernel, source, print)
                    return time.perf_counter() - start

                timed(f"%load_ext jupyterlab_jobs\n{WORK}")
                timed("%%remote_job\npass")
                small = timed(f"%%remote_job --sweep x=range({TRIALS})\nwork(x)")
                timed("assert sweep.best('loss').params == {'x': 0}")
                timed(f"import os\ndata = os.urandom({SHARED_BYTES})")
                many = timed(f"%%remote_job --sweep x=range({large})\ndata[x]")
                timed(f"assert bytes(trial.value for trial in sweep) == data[:{large}]")
        finally:
            stop_service(Home.default())
        return small, many, sum(path.stat().st_size for path in Home.default().blobs.glob("*/*"))


def time_tune() -> float:
    with ray_cluster("python") as (_, api):
        request = {"entrypoint": f"python -c {shlex.quote(TUNE)}"}
        job = api.post("/api/jobs/", json=request).raise_for_status().json()["submission_id"]
        while api.get(f"/api/jobs/{job}").json()["status"] in ("PENDING", "RUNNING"):
            time.sleep(2)
        log = api.get(f"/api/jobs/{job}/logs").json()["logs"]
    times = [line.split()[1] for line in log.splitlines() if line.startswith("took ")]
    if not times:
        raise RuntimeError(log[-2000:])
    return float(times[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--large", type=int, default=1000, help="trials of the second sweep")
    large = parser.parse_args().large
    for name in ("PYTHONDONTWRITEBYTECODE", "PYTHONUNBUFFERED", "JUPYTERLAB_JOBS_URL"):
        os.environ.pop(name, None)
    ours, many, stored = time_ours(large)
    tune, ideal = time_tune(), TRIALS * SECONDS / CORES
    print(f"{TRIALS} trials on {CORES} cores: ours {ours:.1f} s, Tune {tune:.1f} s")
    print(
        f"ratio {ours / tune:.2f}; of the ideal speed-up {ideal / ours:.0%} and {ideal / tune:.0%}"
    )
    print(f"{large} trials that share {format_size(SHARED_BYTES)}: {many:.0f} s, ", end="")
    print(f"{format_size(stored)} stored, or {stored / SHARED_BYTES:.2f} times the shared data")


if __name__ == "__main__":
    main()
