"""For a caller that knows our Python, and not whether its programs are on PATH."""

from jupyterlab_jobs.cli import main

main()
