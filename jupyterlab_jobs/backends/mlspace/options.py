"""ML Space's own settings for a job, which `--option` takes."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from jupyterlab_jobs.model.errors import InputError, unknown
from jupyterlab_jobs.model.settings import one_of

INSTANCE_TYPE, BASE_IMAGE = "instance-type", "base-image"


def _names(text: str) -> list[str]:
    return text.replace(",", " ").split()


# Each is the field of that name in ML Space's request.
_PARSERS: dict[str, Callable[[str], Any]] = {
    INSTANCE_TYPE: str,
    BASE_IMAGE: str,
    "allocation-name": str,
    "queue-name": str,
    "priority-class": one_of("low", "medium", "high", "shared-low", "shared-medium"),
    "shm-size-class": one_of("small", "medium", "large"),
    "tmp-storage": str,
    "logs-dir": str,
    "include-nodes": _names,
    "exclude-nodes": _names,
}
NAMES = tuple(_PARSERS)


def as_fields(options: Mapping[str, str]) -> dict[str, Any]:
    """One that is empty is left to ML Space."""
    if extra := options.keys() - NAMES:
        raise InputError(unknown("option", min(extra), NAMES))
    fields = {}
    for name in filter(options.get, options):
        try:
            fields[name.replace("-", "_")] = _PARSERS[name](options[name])
        except InputError as error:
            raise InputError(f"The option {name}: {error}") from None
    return fields
