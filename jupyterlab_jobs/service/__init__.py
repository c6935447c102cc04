"""The job service: one process for each home, which keeps the jobs and serves the HTTP API."""
