"""ML Space's enumerations. Wherever one is taken, so is its text."""

from __future__ import annotations

from enum import Enum
from typing import Any, TypeVar

from jupyterlab_jobs.model.errors import InputError, unknown

E = TypeVar("E", bound=Enum)


class Name(str, Enum):
    def __str__(self) -> str:
        return str(self.value)


class JobType(Name):
    horovod = "horovod"
    nogpu = "nogpu"
    pytorch = "pytorch"
    pytorch2 = "pytorch2"
    torchrun = "torchrun"
    pytorch_elastic = "pytorch_elastic"
    binary = "binary"
    spark = "spark"


class JobHealthAction(Name):
    delete = "delete"
    restart = "restart"


class JobHealthSubAction(Name):
    notify = "notify"


class PriorityClass(Name):
    low = "low"
    medium = "medium"
    high = "high"


class JobSharedMemorySizeClass(Name):
    small = "small"
    medium = "medium"
    large = "large"


class ClusterType(Name):
    MT = "MT"


class RegionMT(Name):
    DGX2_MT = "DGX2-MT"
    A100_MT = "A100-MT"
    SR002_MT = "SR002-MT"
    SR003 = "SR003"
    SR004 = "SR004"
    SR005 = "SR005"
    SR006 = "SR006"
    SR008 = "SR008"
    SR009 = "SR009"


def member(kind: type[E], what: str, given: Any) -> E:
    try:
        return kind(given)
    except ValueError:
        raise InputError(unknown(what, str(given), [each.value for each in kind])) from None


def whole(name: str, given: Any, least: int, most: int | None = None) -> int:
    text = str(given)
    if not text.isdecimal() or int(text) < least or (most is not None and int(text) > most):
        span = f"from {least} " + ("up" if most is None else f"to {most}")
        raise InputError(f"{name} must be a whole number {span}, not {given!r}.")
    return int(text)
