import gc
import sys

# Collections during imports find nothing. The worker turns them on again.
gc.disable()

from jupyterlab_jobs.runner.cell.worker import main  # noqa: E402

main(int(sys.argv[1]))
