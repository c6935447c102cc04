"""Standalone programs that run under the job's own Python. They import nothing of ours."""
