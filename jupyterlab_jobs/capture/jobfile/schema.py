"""The keys of a job file, as a JSON Schema. The reader takes the valid keys from it."""

from __future__ import annotations

from typing import Any

from jupyterlab_jobs.options.definitions import options_for
from jupyterlab_jobs.options.option import For, Option
from jupyterlab_jobs.options.value_types import Count, KeyValue, SweepAxis, Switch

Schema = dict[str, Any]

# `env` is DataSphere's section, whose `vars` do what --env does.
OPTION_KEYS = {each.key: each for each in options_for(For.COMMAND) if each.name != "env"}

_TEXT, _TEXTS, _SWITCH, _PAIRS, _ENTRIES = (
    {"$ref": f"#/$defs/{name}"} for name in ("text", "texts", "switch", "pairs", "entries")
)


def _either(*forms: Schema) -> Schema:
    return {"anyOf": list(forms)}


def _list(item: Schema) -> Schema:
    return _either({"type": ["array", "null"], "items": item}, item)


def _keys(properties: dict[str, Schema]) -> Schema:
    return {"type": "object", "properties": properties, "additionalProperties": False}


def _described(description: str, schema: Schema) -> Schema:
    return {"description": description, **schema}


def _of_option(option: Option) -> Schema:
    form: Schema
    match option.type:
        case Switch():
            form = _SWITCH
        case Count(minimum):
            form = {"type": "integer", "minimum": minimum}
        case SweepAxis():
            form = _either(_TEXTS, {"type": "object", "additionalProperties": _TEXTS})
        case KeyValue():
            form = _either(_TEXTS, _PAIRS)
        case _:
            form = _TEXTS if option.repeats else _TEXT
    return _described(option.help, form)


VARIABLE = _keys({"var": _TEXT})
_ENTRY = {"type": "object", "additionalProperties": _either(_TEXT, {"type": "null"}, VARIABLE)}
_DEFINITIONS = {
    "text": {"type": ["string", "number", "boolean"]},
    "texts": _list(_TEXT),
    "switch": {"enum": [True, False, "true", "false", "yes", "no"]},
    "pairs": {"type": "object", "additionalProperties": _either(_TEXT, {"type": "null"})},
    "entries": _list(_either(_TEXT, _ENTRY)),
}
PIP = _keys(
    {"index-url": _TEXT, "extra-index-urls": _TEXTS, "trusted-hosts": _TEXTS, "no-deps": _SWITCH}
)
PYTHON = _keys(
    {
        "type": {"enum": ["auto", "manual"]},
        "version": _described("The Python to build on: 3.10.", _TEXT),
        "requirements-file": _described("The packages, in place of those that are found.", _TEXT),
        "local-paths": _described("Modules and packages to send and make importable.", _TEXTS),
        "root-paths": _described("More scripts to send and read for imports.", _TEXTS),
        "pip": _described("Where packages come from.", PIP),
    }
)
DOCKER = _keys({"image": _TEXT, "username": _TEXT, "password": _either(_TEXT, _PAIRS)})
_VARIABLES = _list(_either(_TEXT, _PAIRS))
ENV = _keys(
    {
        "vars": _described("NAME: value, or NAME to copy it from here.", _VARIABLES),
        "docker": _described("A container image to run in.", _either(_TEXT, DOCKER)),
        "python": _either({"const": "auto"}, PYTHON),
    }
)
STORAGE = _keys({"type": {"const": "SSD"}, "size": _TEXT})
SHUTDOWN = _keys({"signal": _TEXT, "timeout": _TEXT})
_DATA = _described("The backend's ids, or names under `data`: ID, or ID: VAR.", _ENTRIES)
JOB_FILE = _keys(
    {
        "cmd": _described("A shell command, in which ${VAR} is filled in.", {"type": "string"}),
        "args": _described("Values for ${VAR}.", _PAIRS),
        "inputs": _described("Files and folders to send: PATH, or PATH: VAR.", _ENTRIES),
        "outputs": _described("Files and folders that it writes: PATH, or PATH: VAR.", _ENTRIES),
        "datasets": _DATA,
        "s3-mounts": _DATA,
        "flags": _list({"const": "attach-project-disk"}),
        "cloud-instance-type": _described("The same as `instance`.", _TEXTS),
        "cloud-instance-types": _described("The same as `instance`.", _TEXTS),
        "working-storage": _described("Its size is the same as `disk`.", _list(STORAGE)),
        "graceful-shutdown": _described(
            "The signal that stops it, and the time to obey.", SHUTDOWN
        ),
        "env": ENV,
        **{key: _of_option(option) for key, option in OPTION_KEYS.items()},
    }
)


def json_schema() -> Schema:
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "A job file of jupyterlab-jobs",
        "required": ["cmd"],
        **JOB_FILE,
        "$defs": _DEFINITIONS,
    }
