"""`<secret.NAME>`, which stands in a job's record for a value that only `Private` holds."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from jupyterlab_jobs.model.spec import JobSpec
from jupyterlab_jobs.storage.records import from_json, to_json

PLACEHOLDER = r"<secret\.(\w+)>"
MASK = "********"
_SHORT = 5


def placeholder(name: str) -> str:
    return f"<secret.{name}>"


def secrets_pattern(secrets: Iterable[str]) -> str:
    """Return a regex for the secrets. A short one must be a whole word, to avoid chance hits."""
    longest_first = sorted(secrets, key=len, reverse=True)  # One may hold another.
    return "|".join(
        re.escape(each) if len(each) > _SHORT else rf"(?<![^\W_]){re.escape(each)}(?![^\W_])"
        for each in longest_first
    )


def reveal_secrets(spec: JobSpec, secrets: Mapping[str, str]) -> JobSpec:
    """Replace the placeholders with their values. The result is only run, and never stored."""
    if not secrets:
        return spec

    def reveal(text: str) -> str:
        return re.sub(PLACEHOLDER, lambda found: secrets.get(found[1], found[0]), text)

    return from_json(JobSpec, map_strings(to_json(spec), reveal))


def map_strings(value: Any, change: Callable[[str], str]) -> Any:
    """Apply `change` to each string in JSON data, except the keys."""
    if isinstance(value, list):
        return [map_strings(item, change) for item in value]
    if isinstance(value, dict):
        return {key: map_strings(item, change) for key, item in value.items()}
    return change(value) if isinstance(value, str) else value
