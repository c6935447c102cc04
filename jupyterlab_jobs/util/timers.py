"""Named intervals and timeouts, which tests can shorten so that they need not wait.

Define one as a constant: `HEARTBEAT_SECONDS = timer("heartbeat", 20)`. A test overrides it in the
environment of the processes that it starts: `JUPYTERLAB_JOBS_TEST_TIMERS="heartbeat=1 other=0.1"`.
The bundle of our code carries the overrides to other machines. This is not an option for users.
"""

from __future__ import annotations

import os

TIMERS_VARIABLE = "JUPYTERLAB_JOBS_TEST_TIMERS"


def timer(name: str, seconds: float) -> float:
    """Return `seconds`, unless a test overrides `name`. The last override of a name wins."""
    overrides = dict(each.split("=") for each in os.environ.get(TIMERS_VARIABLE, "").split())
    return float(overrides[name]) if name in overrides else seconds
