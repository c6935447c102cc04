"""The options of a job.

`definitions` has each option once. Everything else derives from it: the flags of the command line
and the magics (`flags`), the Python keywords, the keys of job files (`capture.jobfile`), and the
command line and job file that a job's page shows (`export`).
"""
