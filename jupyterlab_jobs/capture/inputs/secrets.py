"""Moves the secrets that are written in a spec to `Private`, and leaves placeholders."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from dataclasses import replace
from itertools import count

from jupyterlab_jobs.model.errors import InputError
from jupyterlab_jobs.model.spec import JobSpec
from jupyterlab_jobs.secrets.patterns import secrets_in
from jupyterlab_jobs.secrets.placeholders import (
    PLACEHOLDER,
    map_strings,
    placeholder,
    secrets_pattern,
)
from jupyterlab_jobs.secrets.scan import secrets_in_spec
from jupyterlab_jobs.storage.records import from_json, to_json

# The fields of a spec that hold the user's own text. The runner puts the secrets back into them.
_FREE_TEXT_FIELDS = (
    *("name", "desc", "command", "notebook_arguments", "cell.source", "template.cmd"),
    *("template.args", "sweep.values", "sweep.given", "sweep.literals", "software.index.url"),
    "software.index.extra_urls",
)


class SecretRedactor:
    """Replaces secrets in text with placeholders.

    `values` maps variable names to secrets, and gains each new one that is found. The names in
    `taken` belong to secrets whose values are unknown here.
    """

    def __init__(self, values: dict[str, str], taken: Iterable[str] = ()) -> None:
        self._values = values
        self._taken = set(taken)

    def register(self, found: Iterable[str]) -> None:
        for value in found:
            if value and not re.search(PLACEHOLDER, value):
                self._name_of(value)

    def redact_spec(self, spec: JobSpec) -> JobSpec:
        for name, value in spec.placement.options.items():
            if any(secrets_in(value)):
                raise InputError(
                    f"--option {name} holds a secret, which the backend and the job's record "
                    "would show. Pass it in a variable, with --secret NAME."
                )
        self.register(secrets_in_spec(spec))
        if not self._values:
            return spec
        data = to_json(spec)
        for place in _FREE_TEXT_FIELDS:
            *outer, key = place.split(".")
            part = data
            for step in outer:
                part = part[step]
            if part:
                part[key] = map_strings(part[key], self.redact)
        # uv fills in these itself, so that the lists kept with an environment hold no password.
        software = data["software"]
        software["pip"] = list(map(self._as_variable, software["pip"]))
        for package in software["packages"]:
            package["url"] = package["url"] and self._as_variable(package["url"])
        return replace(from_json(JobSpec, data), secrets=sorted({*self._values, *self._taken}))

    def redact(self, text: str) -> str:
        forms = {
            form for value in self._values.values() for form in _quoted_forms(value) if form in text
        }
        if not forms:
            return text
        return re.sub(
            f"(?P<kept>{PLACEHOLDER})|{secrets_pattern(forms)}",
            lambda found: found["kept"] or placeholder(self._name_of(found[0])),
            text,
        )

    def _as_variable(self, requirement: str) -> str:
        if "://" not in requirement:
            return requirement
        return re.sub(PLACEHOLDER, r"${\1}", self.redact(requirement))

    def _name_of(self, value: str) -> str:
        for name, known in self._values.items():
            if known == value and re.fullmatch(r"[A-Z0-9_]+", name):  # as uv needs it
                return name
        names = (f"JOB_SECRET_{number}" for number in count(1))
        name = next(name for name in names if name not in {*self._values, *self._taken})
        self._values[name] = value
        return name


def _quoted_forms(value: str) -> set[str]:
    """Return `value` as it is, and as it looks within the quotes of a shell, Python and JSON."""
    in_python = {repr(value)[1:-1], repr(f'"{value}')[2:-1]}
    in_json = {json.dumps(each)[1:-1] for each in in_python}
    return {value, value.replace("'", "'\"'\"'"), *in_python, *in_json}
