"""Steps of the doctor that several backends take."""

from __future__ import annotations

import shutil
import tempfile
from pathlib import Path

from jupyterlab_jobs.model.backends import Check
from jupyterlab_jobs.model.text.units import format_size

_LEAST_FREE = 100 << 20


def folder_check(folder: Path) -> Check:
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            file.write(b"\0" * 4096)
        free = shutil.disk_usage(folder).free
    except OSError as error:
        return Check("Folder", passed=False, detail=f"Cannot write in {folder}: {error.strerror}.")
    remedy = "" if free >= _LEAST_FREE else ". Make room, or choose another folder."
    return Check("Folder", not remedy, f"{folder}, {format_size(free)} free{remedy}")
