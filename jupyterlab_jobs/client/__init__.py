"""Talks to the job service, and starts it when there is none."""

from jupyterlab_jobs.client.service_client import ServiceClient

__all__ = ["ServiceClient"]
