"""Starts the node program: `python BUNDLE jupyterlab_jobs.backends.node CONFIG [ARGUMENTS]`."""

from __future__ import annotations

import sys
from pathlib import Path

from jupyterlab_jobs.backends.node.program import main

if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
