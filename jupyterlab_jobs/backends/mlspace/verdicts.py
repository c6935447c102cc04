"""How a job ended. ML Space gives no exit code and no cause, only a status and a log."""

from __future__ import annotations

from dataclasses import replace

from jupyterlab_jobs.backends.mlspace.api import State
from jupyterlab_jobs.backends.remote.frames import without_frames
from jupyterlab_jobs.model.job import Outcome, Reason, Usage

_LAST_WORDS = 1000
_STOPPED = (Reason.KILLED, "It was stopped in ML Space.")
_VERDICTS = {
    **dict.fromkeys(("stopped", "deleted", "aborted"), _STOPPED),
    "terminated": (Reason.PREEMPTED, "ML Space terminated it, as it does to make room for others."),
}


def never_started(state: State, log: str, hint: str) -> Outcome:
    said = without_frames(log)[-_LAST_WORDS:]
    words = f"Its log there ends:\n{said}\n" if said else "It has no log there. "
    message = f"It ended in ML Space before our runner started. {words}{hint}"
    return replace(Outcome.failed(Reason.SETUP_FAILED, message), usage=Usage(state.seconds))


def vanished(state: State, folder: str) -> Outcome:
    message = (
        "Its node ended before its results were saved, as when it runs out of memory. "
        f"What it had written is in {folder} on the region's NFS."
    )
    return replace(Outcome.failed(Reason.LOST, message), usage=Usage(state.seconds))


def judged(outcome: Outcome, state: State, *, is_killed: bool) -> Outcome:
    """What the job did by itself stands, whatever became of its node afterwards."""
    if outcome.results and not outcome.is_lost_or_signalled:
        return outcome
    reason, message = _VERDICTS.get(state.status, (None, None))
    if is_killed:
        reason, message = Reason.KILLED, Outcome.killed().message
    is_stranded = outcome.results_held or (outcome.reason is Reason.LOST and not outcome.results)
    return outcome.with_cause(reason, f"{message} {outcome.message}" if is_stranded else message)
