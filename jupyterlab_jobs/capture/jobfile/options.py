"""Gathers the options that a job file's keys amount to, and remembers the line of each."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import click

from jupyterlab_jobs.capture.jobfile.schema import OPTION_KEYS, Schema
from jupyterlab_jobs.config.yaml_file import YamlValue
from jupyterlab_jobs.model.errors import InputError, NotFoundError
from jupyterlab_jobs.model.settings import Switch
from jupyterlab_jobs.options.definitions import Options

# An option on the command line also replaces those of the file that could not stand beside it.
_DISPLACES = {
    "at": ("cron",),
    "after": ("cron",),
    "cron": ("at", "after"),
    "image": ("python", "conda_env"),
    "python": ("conda_env",),
    "conda_env": ("python", "image"),
}
_IN_WORDS = {"timeout": "time limit"}  # as errors call them


class Gathered:
    """`overrides` are fields of `Options`, and win over the file's."""

    def __init__(self, overrides: Mapping[str, Any]) -> None:
        self.overrides = {
            name: value
            for name, value in overrides.items()
            if value is not None and value is not False and value != []
        }
        self.notices: list[str] = []
        self._values: dict[str, Any] = {}
        self._origins: list[tuple[str, YamlValue]] = []

    def read(self, key: str, place: YamlValue, *texts: str) -> None:
        """Take `place`, or `texts` that stand for it, as the command line would take `--key`."""
        option = OPTION_KEYS[key]
        name = str(option.name)
        if name in self._values and (not option.multiple or name == "instance"):
            raise place.error(f"This sets `{key}`, and so does another key. Keep one.")
        if option.is_flag:
            self._values[name] = place.typed(Switch)
            return
        if texts:
            given = [(text, place) for text in texts]
        elif name == "sweep" and place.is_mapping:
            given = [(f"{k}={_expression(v)}", v) for k, v in place.mapping().items()]
        elif option.metavar == "K=V" and place.is_mapping:
            given = [(f"{k}={v.verbatim()}", v) for k, v in place.mapping().items()]
        else:
            given = [
                (item.text(), item) for item in (place.items() if option.multiple else [place])
            ]
        for text, item in given:
            self._origins += [(repr(text), item), (f"--{key} {text}", item), (f"--{key}", item)]
            self._origins += [(_IN_WORDS[key], item)] if key in _IN_WORDS else []
            context = click.Context(click.Command(key))
            try:
                value = option.process_value(context, (text,) if option.multiple else text)
            except click.BadParameter as error:
                raise item.error(f"`{key}`: {error.message}") from None
            self._values[name] = self._values.get(name, []) + value if option.multiple else value

    def set_variable(self, name: str, value: str) -> None:
        self._values.setdefault("env", []).append(f"{name}={value}")

    def notice(self, place: YamlValue, message: str) -> None:
        self.notices.append(str(place.error(message)))

    def options(self) -> Options:
        displaced = {other for name in self.overrides for other in _DISPLACES.get(name, ())}
        values = {name: value for name, value in self._values.items() if name not in displaced}
        # A variable is either open or secret, and the command line says which.
        named = {
            text.partition("=")[0]
            for key in ("env", "secret")
            for text in self.overrides.get(key, ())
        }
        for key in values.keys() & {"env", "secret"}:
            values[key] = [text for text in values[key] if text.partition("=")[0] not in named]
        for name, value in self.overrides.items():
            adds = isinstance(value, list) and name != "instance"
            values[name] = values.get(name, []) + value if adds else value
        with self.placing_errors():
            return Options(**values)

    @contextmanager
    def placing_errors(self) -> Iterator[None]:
        """Much is checked only once the options are used. Such an error gets its line here."""
        try:
            yield
        except (InputError, NotFoundError) as error:
            said = str(error)
            origins = [origin for origin in self._origins if origin[0] in said]
            overridden = {f"--{name.replace('_', '-')}" for name in self.overrides}
            origins = [origin for origin in origins if origin[0] not in overridden]
            if not origins or ", line " in said:
                raise
            raise max(origins, key=lambda origin: len(origin[0]))[1].error(said) from None


def _expression(place: YamlValue) -> str:
    """A list's items reach the command as they are typed."""
    return repr([item.verbatim() for item in place.items()]) if place.is_list else place.text()


def section(place: YamlValue, form: Schema) -> dict[str, YamlValue]:
    """Its keys, but for those that are left blank."""
    return {k: v for k, v in place.mapping(form["properties"]).items() if not v.is_blank}


def from_here(path: str, folder: Path) -> str:
    """An absolute path would be used in place, and a job file's files are to travel."""
    if not path.startswith(("/", "~")):
        return path
    return os.path.relpath(os.path.expanduser(path), folder) + "/" * path.endswith("/")  # noqa: PTH111


def existing(path: str) -> str:
    if os.path.exists(os.path.expanduser(path)):  # noqa: PTH110, PTH111
        return from_here(path, Path.cwd())
    meant = Path(path.replace("\\", "/")).expanduser()
    beside = os.listdir(meant.parent) if os.path.isdir(meant.parent) else []  # noqa: PTH112, PTH208
    nearest = get_close_matches(meant.name, beside, n=1)
    remedy = (
        f"Did you mean {str(meant.with_name(nearest[0]))!r}?"
        if nearest
        else f"Paths start at the current folder, {Path.cwd()}."
    )
    raise InputError(f"{path!r} does not exist. {remedy}")
