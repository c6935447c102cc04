"""The `local` backend: a queue of jobs on the machine where the service runs."""

from jupyterlab_jobs.backends.local.backend import LocalBackend

__all__ = ["LocalBackend"]
