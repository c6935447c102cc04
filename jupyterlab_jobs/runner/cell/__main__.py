import gc
import os
import sys

# Collections during imports find nothing. The worker turns them on again.
gc.disable()

# Where our package was sent to another machine, this holds what that Python may lack.
vendor = os.path.realpath(f"{__file__}/../../../../vendor")
if os.path.isdir(f"{vendor}/cloudpickle"):  # noqa: PTH112
    sys.path.append(vendor)

from jupyterlab_jobs.runner.cell.worker import main  # noqa: E402

main(sys.argv[1])
