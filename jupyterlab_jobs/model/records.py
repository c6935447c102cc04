"""Dataclasses to JSON and back, and the versioned files that hold them."""

from __future__ import annotations

import dataclasses
import enum
import json
import os
import shutil
import types
import typing
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from jupyterlab_jobs.model.disk import replacing, sync_path
from jupyterlab_jobs.model.errors import InputError, StorageError, unknown

FORMAT = 1

T = TypeVar("T")


def to_json(value: Any) -> Any:
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, list):
        return [to_json(item) for item in value]
    if isinstance(value, dict):
        return {key: to_json(item) for key, item in value.items()}
    if dataclasses.is_dataclass(value):
        return to_json(vars(value))
    return value


def from_json(kind: type[T], data: Any, *, strict: bool = False) -> T:
    """Build `kind`, checking every type.

    Unknown keys are refused in a request (`strict`), where one would be an option that is ignored,
    and passed over elsewhere, where they come from a newer writer.
    """
    return typing.cast("T", _convert(kind, data, kind.__name__, strict))


def write_record(path: Path, record: Any, *, sync: bool = False) -> None:
    with replacing(path, sync=sync) as file:
        file.write(json.dumps({"format": FORMAT, **to_json(record)}, indent=1).encode())


def write_folder(folder: Path, records: dict[Path, Any], drafts: Path) -> None:
    """The folder appears whole, and on disk, or not at all. A record that is None has no file."""
    draft = drafts / os.urandom(8).hex()
    draft.mkdir(mode=0o700)
    try:
        for path, record in records.items():
            if record is not None:
                write_record(draft / path.name, record, sync=True)
        draft.rename(folder)
    except BaseException:
        shutil.rmtree(draft, ignore_errors=True)
        raise
    sync_path(folder.parent)


def read_record(kind: type[T], path: Path) -> T:
    try:
        data = json.loads(path.read_bytes())
        if data["format"] > FORMAT:
            raise StorageError(f"{path} is from a newer release. Upgrade jupyterlab-jobs.")
        return from_json(kind, data)
    except (ValueError, LookupError, TypeError, InputError) as error:
        raise StorageError(f"{path} is damaged: {error}") from None


def find_record(kind: type[T], path: Path) -> T | None:
    try:
        return read_record(kind, path)
    except FileNotFoundError:
        return None


_hints = cache(typing.get_type_hints)


def _convert(kind: Any, data: Any, where: str, strict: bool) -> Any:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):  # only ever `X | None`
        return None if data is None else _convert(arguments[0], data, where, strict)
    if origin is list and isinstance(data, list):
        return [_convert(arguments[0], item, f"{where}[]", strict) for item in data]
    if origin is dict and isinstance(data, dict):
        return {k: _convert(arguments[1], v, f"{where}.{k}", strict) for k, v in data.items()}
    if dataclasses.is_dataclass(kind) and isinstance(data, dict):
        return _build(kind, data, where, strict)
    if type(data) is kind or (kind is float and type(data) is int):
        return data
    if isinstance(kind, enum.EnumMeta) and data in [member.value for member in kind]:  # type: ignore[var-annotated]
        return kind(data)
    raise InputError(f"{where} has the wrong type or value: expected {kind.__name__}.")


def _build(kind: Any, data: dict[str, Any], where: str, strict: bool) -> Any:
    hints = _hints(kind)
    if strict and (extra := data.keys() - hints.keys()):
        raise InputError(unknown(f"key in {where}", min(extra), hints))
    for field in dataclasses.fields(kind):
        required = field.default is field.default_factory is dataclasses.MISSING
        if required and field.name not in data:
            raise InputError(f"{where}.{field.name} is required.")
    known = (key for key in data if key in hints)
    return kind(**{key: _convert(hints[key], data[key], f"{where}.{key}", strict) for key in known})
