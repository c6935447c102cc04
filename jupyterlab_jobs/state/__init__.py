"""Python state to blobs and back: sent by need, and returned by change."""

from jupyterlab_jobs.model.results import Variable
from jupyterlab_jobs.state.apart import has_light_value, load_apart, load_input
from jupyterlab_jobs.state.applying import apply
from jupyterlab_jobs.state.process.adapters import Adapter, register_adapter
from jupyterlab_jobs.state.process.generators import keep_unseeded_apart, note_untouched_random
from jupyterlab_jobs.state.receiving import Received, receive
from jupyterlab_jobs.state.reports import Applied, Mentions, Problem
from jupyterlab_jobs.state.results import changed_names, withheld_names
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
    "has_light_value",
    "keep_unseeded_apart",
    "load_apart",
    "load_input",
    "note_untouched_random",
    "receive",
    "register_adapter",
    "send",
    "withheld_names",
]
