import sys

from jupyterlab_jobs.runner.cell.worker import main

main(int(sys.argv[1]))
