"""The client side of the service's HTTP API: finds or starts it, calls it, and downloads files."""

from jupyterlab_jobs.service_client.client import ServiceClient

__all__ = ["ServiceClient"]
