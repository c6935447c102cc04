"""Points out packages that a job lacked, and that are installed here."""

from __future__ import annotations

import re
import sys

from jupyterlab_jobs.environments.installed import Installed
from jupyterlab_jobs.model.spec import JobSpec

_MISSING = re.compile(r"(?:No module named|optional dependency|`Import) '?([\w.]+)")


def missing_package_hints(spec: JobSpec, complaint: str) -> list[str]:
    """For the modules in a failed job's last words."""
    if not (spec.software.is_pinned and (modules := _MISSING.findall(complaint[-10_000:]))):
        return []
    owners = Installed(sys.path).owners(modules)
    found = {each.name: each for group in owners.values() for each in group}
    return [
        f"{name} is installed here, but the job lacked it. "
        f"Add --pip {name}=={each.version.partition('+')[0]}"
        for name, each in found.items()
        if not each.source_folders
    ][:3]
