"""`max_retry`, `stop_timer` and `health_params` as a job's options."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from jupyterlab_jobs.client_lib.names import JobHealthAction, JobHealthSubAction, member, whole
from jupyterlab_jobs.model.errors import InputError
from jupyterlab_jobs.python_api.keywords import JobOptions

MINUTE: float = 60
_ON_A_STALL = {None: "notify", JobHealthAction.delete: "kill", JobHealthAction.restart: "restart"}


@dataclass
class JobHealthParams:
    """What to do with a job that has printed nothing for `log_period` minutes."""

    log_period: int = 720
    action: JobHealthAction | str | None = None
    sub_actions: Sequence[JobHealthSubAction | str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.log_period = whole("log_period", self.log_period, 20, 720)
        if self.action is not None:
            self.action = member(JobHealthAction, "action", self.action)
        named = [self.sub_actions] if isinstance(self.sub_actions, str) else self.sub_actions or []
        self.sub_actions = [member(JobHealthSubAction, "sub-action", each) for each in named]
        if not (self.action or self.sub_actions):
            raise InputError("JobHealthParams needs an action, sub_actions or both.")


def recovery_options(
    max_retry: int | None, stop_timer: int, health: JobHealthParams | Mapping[str, Any] | None
) -> JobOptions:
    options: JobOptions = {"timeout": whole("stop_timer", stop_timer or 0, 0) * MINUTE or None}
    if max_retry is not None:
        options["retries"] = whole("max_retry", max_retry, 3, 100) - 1
    if health is not None:
        # Made anew, since a field may have been set after the check.
        checked = JobHealthParams(**(health if isinstance(health, Mapping) else vars(health)))
        action = JobHealthAction(checked.action) if checked.action else None
        options["stall"] = f"{checked.log_period * MINUTE:f}s:{_ON_A_STALL[action]}"
    return options
