"""TensorBoard's writers, which trainers and loggers keep open between calls."""

from __future__ import annotations

import copyreg
from typing import Any

from jupyterlab_jobs.state.kinds.context import Context, Reduced


def reduce_summary_writer(writer: Any, context: Context) -> Reduced:
    """It arrives closed, and starts a new event file in the same folder when it next writes."""
    if context.stores:
        writer.flush()
    state = {**vars(writer), "file_writer": None, "all_writers": None}
    return copyreg.__newobj__, (type(writer),), state  # type: ignore[attr-defined]
