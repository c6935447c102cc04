"""pbsdsh -n INDEX -- COMMAND...: as a task that inherits nothing of the script's own variables."""

import os
import subprocess
from pathlib import Path

from .site import Refusal


def main(arguments):
    flag, index, dashes, *command = arguments
    nodes = Path(os.environ["PBS_NODEFILE"]).read_text().split()
    if (flag, dashes) != ("-n", "--") or int(index) >= len(nodes):
        raise Refusal(1, f"cannot spawn a task on node {index}")
    kept = {k: v for k, v in os.environ.items() if k.startswith("PBS_") or k in ("HOME", "LANG")}
    variables = {**kept, "PATH": "/usr/bin:/bin", "PBS_NODENUM": index}
    subprocess.run(command, env=variables, cwd=Path.home(), check=False)
    return 0  # It does not pass the task's status on.
