"""The job service: one process for each home, with the records, the supervisor and the HTTP API."""
