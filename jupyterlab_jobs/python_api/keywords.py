"""Keyword arguments to `Options`, by way of the definitions that the command line parses with."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime, timedelta
from numbers import Real
from typing import TYPE_CHECKING, Any, Literal, TypedDict

import click

from jupyterlab_jobs.model.errors import InputError, unknown
from jupyterlab_jobs.options.definitions import Options

if TYPE_CHECKING:
    from jupyterlab_jobs.python_api.job import Job

Location = str | os.PathLike[str]
Locations = Location | Sequence[Location]
Duration = str | float | timedelta
Pairs = Mapping[str, str | float | os.PathLike[str]] | Sequence[str]

# These choose what a call does and returns, so Python has a method for each.
METHODS = {
    "cron": "Call Client.schedule(work, cron).",
    "dry_run": "Call Client.preview(work).",
    "detach": "Client.submit always returns at once.",
}
_LEAST_BYTES = 1 << 20


class _Where(TypedDict, total=False):
    instance: str | Sequence[str] | None
    backend: str | None
    cpus: int | None
    memory: str | int | None
    gpus: int | None
    gpu_type: str | None
    disk: str | int | None
    option: Pairs | None


class RestartOptions(_Where, total=False):
    timeout: Duration | None


class BuildOptions(_Where, total=False):
    pip: Locations | None
    python: Location | None
    conda_env: Location | None
    image: Location | None
    env: Pairs | None
    secret: str | Sequence[str] | None


class JobOptions(BuildOptions, RestartOptions, total=False):
    retries: int | None
    stall: Duration | None
    at: str | datetime | timedelta | None
    after: str | Job | Sequence[str | Job] | None
    timezone: str | None
    name: str | None
    desc: str | None
    quiet: bool
    input: Locations | None
    output: Locations | None
    mount: Locations | None
    no_internet: bool
    workers: int | None
    processes_per_worker: int | None
    launcher: Literal["torchrun", "elastic", "mpi", "spark", "plain"] | None
    min_workers: int | None
    max_restarts: int | None
    executor_memory: str | int | None
    sweep: Mapping[str, Iterable[object]] | str | Sequence[str] | None
    samples: int | None
    max_parallel: int | None


def read_options(given: Mapping[str, Any], definitions: Sequence[click.Option]) -> Options:
    return Options(**read_fields(given, definitions))


def read_fields(given: Mapping[str, Any], definitions: Sequence[click.Option]) -> dict[str, Any]:
    """Each is checked alone, so that a job file can still add to them."""
    known = {each.name: each for each in definitions if each.name and each.name not in METHODS}
    for name in given:
        if name in METHODS:
            raise InputError(f"{name} is not a keyword in Python. {METHODS[name]}")
        if name not in known:
            raise InputError(unknown("option", name, known))
    words = [
        word
        for name, value in given.items()
        if value is not None
        for word in _words(name, known[name], value)
    ]
    try:
        parser = click.Command(None, params=list(known.values()), add_help_option=False)
        return parser.make_context(None, words).params
    except click.BadParameter as error:
        raise InputError(f"{error.param and error.param.name}: {error.message}") from None


def _words(name: str, option: click.Option, value: Any) -> list[str]:
    if option.is_flag:
        if not isinstance(value, bool):
            raise InputError(f"{name} takes True or False, not {value!r}.")
        return option.opts[:1] if value else []
    if name == "sweep" and isinstance(value, Mapping):
        texts = [f"{key}={_expression(each)}" for key, each in value.items()]
    elif option.metavar == "K=V" and isinstance(value, Mapping):
        if odd := [key for key in value if not isinstance(key, str) or "=" in key]:
            raise InputError(f"{name} cannot have the key {odd[0]!r}. Use a name without '='.")
        texts = [f"{key}={plain(f'{name}[{key!r}]', each)}" for key, each in value.items()]
    elif option.multiple and isinstance(value, Iterable) and not isinstance(value, str | Mapping):
        texts = [_text(name, option, each) for each in value]
    else:
        texts = [_text(name, option, value)]
    return [f"{option.opts[0]}={text}" for text in texts]


def _expression(values: Any) -> str:
    if isinstance(values, range | str) or not isinstance(values, Iterable):
        return repr(values)
    return repr([each.item() if hasattr(each, "item") else each for each in values])


def _text(name: str, option: click.Option, value: Any) -> str:
    if name == "after":
        value = getattr(value, "id", value)
    if name == "at" and isinstance(value, datetime):
        return value.isoformat(sep=" ")
    if (option.metavar or "").startswith("TIME") and isinstance(value, timedelta):
        return f"{'+' * (name == 'at')}{value.total_seconds():f}s"
    if name == "python" and isinstance(value, float):
        raise InputError('Give python as text, such as "3.10": as a number, that is 3.1.')
    if option.metavar == "SIZE" and isinstance(value, Real):
        if value < _LEAST_BYTES:
            raise InputError(f'{name}={value} would be {value} bytes. Write it as "{value}GB".')
        return f"{float(value):.0f}B"
    return plain(name, value)


def plain(name: str, value: Any) -> str:
    """Refuses what `str` would turn into something that was not meant, such as None or a list."""
    if isinstance(value, str | os.PathLike):
        text = os.fsdecode(value)
    elif isinstance(value, Real):
        text = str(value)
    else:
        raise InputError(f"{name} takes text, a path or a number, not {type(value).__name__}.")
    if "\0" in text:
        raise InputError(f"{name} holds a NUL character, which no program can be given.")
    return text
