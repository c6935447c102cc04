"""How a job ended, from what its relay said and what Ray says."""

from __future__ import annotations

import re

from jupyterlab_jobs.backends.ray.api import RayJob
from jupyterlab_jobs.backends.remote.frames import End, without_frames
from jupyterlab_jobs.model.job import Outcome, Reason

_VERDICTS = {
    Reason.OUT_OF_MEMORY: r"(?i)out of memory|low on memory|\bOOM killer terminated",
    Reason.PREEMPTED: r"(?i)preempt",
}


def gave_up_waiting(status: RayJob) -> bool:
    """For room, after 15 minutes by default. A job that has had a node never runs again."""
    return not status.node_ip and "failed to start within" in status.message


def judged(status: RayJob, end: End | None, *, has_started: bool) -> Outcome:
    said = without_frames(status.message)[-1000:]
    if status.status == "UNKNOWN":
        said = "Ray no longer knows it, as after a restart of the cluster's head."
    elif status.status == "SUCCEEDED":
        said = "It ended, but its node is gone with its results. A `store` would have kept them."
    never_ran = status.status == "FAILED" and not has_started
    outcome = (
        end.outcome
        if end
        else Outcome.failed(Reason.SETUP_FAILED if never_ran else Reason.LOST, said)
    )
    if (end and not outcome.is_lost_or_signalled) or outcome.results_held:
        return outcome
    if status.status == "STOPPED":
        return outcome.with_cause(Reason.KILLED, "It was stopped in Ray.")
    reason = next((reason for reason, words in _VERDICTS.items() if re.search(words, said)), None)
    return outcome.with_cause(reason, said)
