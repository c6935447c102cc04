"""`python -m jupyterlab_jobs.runner.cell SCRATCH`: a cell that was not pre-forked."""

import gc
import os
import sys

# Collecting during imports only costs time. It is turned on again before the cell runs.
gc.disable()

# Where our package was sent to another machine, this holds what that Python may lack.
vendor = os.path.realpath(f"{__file__}/../../../../vendor")
if os.path.isdir(f"{vendor}/cloudpickle"):  # noqa: PTH112
    sys.path.append(vendor)

from jupyterlab_jobs.runner.cell.execute import main  # noqa: E402

main(sys.argv[1])
