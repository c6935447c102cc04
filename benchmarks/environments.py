"""An environment with NumPy and pandas, built by us and by Ray's `runtime_env`.

Both are jobs on one throwaway Ray cluster, and install the same versions from the same wheel folder
with empty caches. Each job imports pandas, so bytecode that one side leaves for later is paid for.
Jobs are timed from submission to their end, ours with the start of the command line. Needs root, as
the test clusters do.
"""

from __future__ import annotations

import argparse
import os
import platform
import re
import statistics
import subprocess
import time
from importlib.metadata import version
from typing import Any

import httpx
from harness import CLI
from on_cluster import ray_cluster, time_bare

PINS = [f"{name}=={version(name)}" for name in ("numpy", "pandas")]
# Spelled so that nothing is pinned beyond PINS, which is all that Ray is asked for.
CODE = "print(__import__('pan' + 'das').__version__)"


def time_ours(*options: str, code: str = CODE) -> tuple[float, float]:
    """The whole job, and the build alone as its log states it."""
    command = ["run", "--name=timed", "--quiet", *options, "--", "python", "-c", code]
    start = time.perf_counter()
    subprocess.run([*CLI, *command], check=True, stdout=subprocess.DEVNULL)
    whole = time.perf_counter() - start
    log = subprocess.run([*CLI, "logs", "--verbose", "timed"], check=True, capture_output=True)
    built = re.search(rb"Built the environment in ([\d.]+)s", log.stderr)
    subprocess.run([*CLI, "delete", "timed"], check=True, capture_output=True)
    return whole, float(built[1]) if built else 0


def time_ray(api: httpx.Client, runtime_env: dict[str, Any], code: str = CODE) -> float:
    return time_bare(api, f'python -c "{code}"', runtime_env=runtime_env)


def one_round(cluster: Any, api: httpx.Client, number: int) -> dict[str, float]:
    cluster.run("rm -rf ~/.cache ~/.jupyterlab-jobs/environments")
    pins = [f"--pip={pin}" for pin in PINS]
    ours, build = time_ours(*pins)
    # Ray keeps an environment for each list of packages, so an option makes each round's new.
    options = ["--no-index", f"--find-links={cluster.wheels}", "--no-cache-dir"]
    pip = {"packages": PINS, "pip_install_options": [*options, f"--timeout={100 + number}"]}
    theirs = time_ray(api, {"pip": pip})
    return {
        "ours, first job": ours,
        "ours, the build alone": build,
        "ours, second job": time_ours(*pins)[0],
        "Ray, first job": theirs,
        "Ray, second job": time_ray(api, {"pip": pip}),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    with ray_cluster("wheels") as (cluster, api):
        # These start the service, bring uv over, and wake Ray's workers.
        time_ours(code="pass")
        time_ray(api, {}, code="pass")
        timed = [one_round(cluster, api, number) for number in range(rounds)]

    print(f"Python {platform.python_version()}, {os.cpu_count()} CPUs, medians of {rounds} rounds")
    median = {name: statistics.median(each[name] for each in timed) for name in timed[0]}
    for name, seconds in median.items():
        print(f"{name:24}{seconds:6.2f} s")
    first, second = (
        [median[f"{s}, {job} job"] for s in ("ours", "Ray")] for job in ("first", "second")
    )
    print(f"ratio of the first jobs: {first[0] / first[1]:.2f}")
    ratio = (first[0] - second[0]) / (first[1] - second[1])
    print(f"ratio of what a first job takes longer than a second: {ratio:.2f}")


if __name__ == "__main__":
    main()
