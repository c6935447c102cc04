"""Python state to blobs and back: sent by need, and returned by change."""

from jupyterlab_jobs.model.results import Variable
from jupyterlab_jobs.state.applying import apply
from jupyterlab_jobs.state.process.adapters import Adapter, register_adapter
from jupyterlab_jobs.state.process.generators import note_untouched_random
from jupyterlab_jobs.state.receiving import Received, receive
from jupyterlab_jobs.state.reports import Applied, Mentions, Problem
from jupyterlab_jobs.state.results import changed_names
from jupyterlab_jobs.state.sending import Sent, send

__all__ = [
    "Adapter",
    "Applied",
    "Mentions",
    "Problem",
    "Received",
    "Sent",
    "Variable",
    "apply",
    "changed_names",
    "note_untouched_random",
    "receive",
    "register_adapter",
    "send",
]
