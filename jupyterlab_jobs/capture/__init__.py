"""Turns what the user wants to run into a `JobSpec`, and stores the inputs that it needs.

Each kind of `draft.Work` (in `work/` and `jobfile/`) reads its code with `analysis/`, selects what
to send with `inputs/`, and returns a `draft.Draft`. Nothing here talks to the service.
"""
