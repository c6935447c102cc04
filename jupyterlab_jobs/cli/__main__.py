"""`python -m jupyterlab_jobs.cli`, for a caller that cannot rely on PATH."""

from jupyterlab_jobs.cli import main

main()
