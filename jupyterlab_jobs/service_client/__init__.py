"""Talks to the job service, and starts it when there is none."""

from jupyterlab_jobs.service_client.client import ServiceClient

__all__ = ["ServiceClient"]
