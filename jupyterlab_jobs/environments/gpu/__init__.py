"""Finds a job's GPUs, the framework builds that suit them, and checks that they work."""
