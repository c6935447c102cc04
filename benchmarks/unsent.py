"""What it costs a job that the runner sees each path that it uses, so as to fetch unsent files.

python benchmarks/unsent.py
"""

from __future__ import annotations

import statistics
from pathlib import Path

from harness import Kernel, empty_home

ROUNDS = 5
# Each is timed inside the job, so the job's own start is left out.
WORK = {
    "os.stat in the job's folder": "for _ in range(10_000): os.stat('.')",
    "os.stat elsewhere": "for _ in range(10_000): os.stat('/usr')",
    "Opening and reading 4 KiB": "for _ in range(10_000): Path(name).read_bytes()",
    "Importing pandas": "subprocess.run([sys.executable, '-c', 'import pandas'], check=True)",
}


def seconds(kernel: Kernel, options: str, work: str) -> float:
    printed: list[str] = []
    clock = "time.perf_counter()"
    kernel.run(
        f"%%remote_job {options}\nstart = {clock}\n{work}\nprint({clock} - start)", printed.append
    )
    return float("".join(printed))


def main() -> None:
    with empty_home(), Kernel() as kernel:
        Path("sample.bin").write_bytes(bytes(4096))
        kernel.run(
            "import os, subprocess, sys, time\nfrom pathlib import Path\nname = 'sample.bin'"
        )
        for title, work in WORK.items():
            rounds = [
                [seconds(kernel, options, work) for options in ("", "--mount .")]
                for _ in range(ROUNDS)
            ]
            ours, plain = map(statistics.median, zip(*rounds, strict=True))
            print(f"{title}: {ours:.4f} s against {plain:.4f} s, a ratio of {ours / plain:.2f}")


if __name__ == "__main__":
    main()
