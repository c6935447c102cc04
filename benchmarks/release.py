"""A trivial cell against the same in another checkout, in a small folder and in large ones.

python benchmarks/release.py OTHER/.venv/bin/python
"""

from __future__ import annotations

import statistics
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import jupyterlab_jobs

ROUNDS = 60
# Each as its number of subfolders, and of files in each. With none, they lie beside the notebook.
FOLDERS = {"10 files": (0, 10), "50,000 files": (0, 50_000), "50,000 in 500 folders": (500, 100)}


def serve(subfolders: int, files: int) -> None:
    """Time a cell for each line that is read, with the package that this Python has."""
    # Each checkout's own harness knows its modules' names.
    sys.path.insert(0, str(Path(jupyterlab_jobs.__file__).parents[1] / "benchmarks"))
    from harness import TRIVIAL, Kernel, empty_home

    with empty_home():
        for folder in [Path(f"data/{number}") for number in range(subfolders)] or [Path()]:
            folder.mkdir(parents=True, exist_ok=True)
            for number in range(files):
                (folder / f"{number}.txt").write_text("x")
        with Kernel() as kernel:
            for _ in sys.stdin:
                print(kernel.time(TRIVIAL)[1], flush=True)


def compare(other: str, shape: tuple[int, int]) -> list[float]:
    """The medians of alternating rounds: ours, and the other's."""
    with ExitStack() as stack:
        sides = [
            stack.enter_context(
                subprocess.Popen(
                    [python, __file__, "--serve", *map(str, shape)],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    text=True,
                )
            )
            for python in (sys.executable, other)
        ]
        rounds = [list(map(_time_once, sides)) for _ in range(ROUNDS + 2)][2:]
    return list(map(statistics.median, zip(*rounds, strict=True)))


def _time_once(side: subprocess.Popen[str]) -> float:
    assert side.stdin
    assert side.stdout
    print(file=side.stdin, flush=True)
    return float(side.stdout.readline())


def main() -> None:
    if sys.argv[1] == "--serve":
        serve(int(sys.argv[2]), int(sys.argv[3]))
        return
    for name, shape in FOLDERS.items():
        ours, theirs = compare(sys.argv[1], shape)
        print(f"{name}: {ours:.4f} s against {theirs:.4f} s, a ratio of {ours / theirs:.2f}")


if __name__ == "__main__":
    main()
