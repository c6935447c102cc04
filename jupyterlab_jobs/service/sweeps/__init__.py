"""Sweeps. A sweep is a job that runs nothing itself, and starts one job for each trial."""
