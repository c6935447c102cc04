"""A trivial command and a trivial cell on Ray, beside the same command as a bare Ray job.

All three run on one throwaway cluster, in alternating rounds, and are timed from submission until
their output is in hand. Our command includes the start of the command line, and our cell goes
through a real kernel. The bare job goes through the REST API, and is polled every 50 ms. Our jobs
use a ready interpreter. Needs root, as the test clusters do.
"""

from __future__ import annotations

import argparse
import os
import platform
import shlex
import statistics
import subprocess
import time
from collections.abc import Callable

from harness import CLI, TRIVIAL, Kernel
from on_cluster import ray_cluster, time_bare

COMMAND = ["echo", "hello"]
BARE = "bare Ray job"
GOAL_SECONDS = 1


def time_command() -> float:
    start = time.perf_counter()
    said = subprocess.check_output([*CLI, "run", "--quiet", "--", *COMMAND], text=True)
    assert said == "hello\n"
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
    with ray_cluster() as (_, api), Kernel() as kernel:
        sides = {
            BARE: lambda: time_bare(api, shlex.join(COMMAND)),
            "our command": time_command,
            "our cell": lambda: kernel.time(TRIVIAL)[1],
        }
        timed = alternate(sides, rounds)

    print(f"Python {platform.python_version()}, {os.cpu_count()} CPUs, medians of {rounds} rounds")
    for name, seconds in timed.items():
        more = statistics.median(seconds) - statistics.median(timed[BARE])
        verdict = f"  {more:+.2f} s, goal {'met' if more <= GOAL_SECONDS else 'missed'}"
        spread = f"{statistics.median(seconds):.2f} s ({min(seconds):.2f} to {max(seconds):.2f})"
        print(f"{name:14}{spread}{'' if name == BARE else verdict}")


if __name__ == "__main__":
    main()
