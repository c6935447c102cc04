"""The service's side of every backend on another machine.

An `Engine` gets a machine, and a `Transport` moves a job's data to it and back. `run_job` composes
the two for one job, and `RemoteBackend` runs that for all jobs until each has an outcome.
"""
