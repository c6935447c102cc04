"""Runs one job folder: a small supervising parent, with the user's process under it.

`run.py` is the place to start reading. Everything here uses only the standard library, except what
runs under the job's own Python: `cell/` and `scripts/`.
"""
