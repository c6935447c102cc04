"""In the notebook: refuse a job whose hardware differs from what something was set up for."""

from __future__ import annotations

from jupyterlab_jobs.model.errors import StateError
from jupyterlab_jobs.state.hardware.expressions import BEST_DEVICE, best_device
from jupyterlab_jobs.state.hardware.plans import Plan


def refuse_doubts(plan: Plan, gpus: int | None) -> None:
    """With None the job's GPUs are not known yet. It checks all doubts itself before it runs."""
    if gpus is None or not plan.doubts:
        return
    here = repr(best_device())
    unfit = [
        str(doubt)
        for doubt in plan.doubts
        if ("cuda" in (doubt.answer if doubt.expression == BEST_DEVICE else here)) != bool(gpus)
        # A test for several GPUs has the same answer for one as for none.
        and not (gpus == 1 and "device_count() > 1" in doubt.expression)
    ]
    if unfit:
        raise StateError("\n".join((*unfit, "Nothing was submitted.")))
