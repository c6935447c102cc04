"""What the magics, the command line, the Python API and the server extension do with jobs.

Each of those only reads its input and shows the outcome. `submit` and `load` do the work.
"""
