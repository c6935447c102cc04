"""ML Space's parameters and enumerations. Wherever a member is accepted, so is its text."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from enum import Enum
from typing import Any, ClassVar, TypeVar

from jupyterlab_jobs.model.errors import InputError, unknown
from jupyterlab_jobs.options.definitions import JobOptions, PathArg

E = TypeVar("E", bound=Enum)
DEFAULT = "default"
MINUTE: float = 60


class _TextEnum(str, Enum):
    """An enumeration that prints as its value."""

    def __str__(self) -> str:
        return str(self.value)


class JobType(_TextEnum):
    """How a job's script is started."""

    horovod = "horovod"
    nogpu = "nogpu"
    pytorch = "pytorch"
    pytorch2 = "pytorch2"
    torchrun = "torchrun"
    pytorch_elastic = "pytorch_elastic"
    binary = "binary"
    spark = "spark"


class JobHealthAction(_TextEnum):
    """What is done to a job that has stalled."""

    delete = "delete"
    restart = "restart"


_ON_A_STALL = {None: "notify", JobHealthAction.delete: "kill", JobHealthAction.restart: "restart"}


class JobHealthSubAction(_TextEnum):
    """What else is done when a job has stalled."""

    notify = "notify"


class PriorityClass(_TextEnum):
    """A job's priority in ML Space's queue."""

    low = "low"
    medium = "medium"
    high = "high"


class JobSharedMemorySizeClass(_TextEnum):
    """The size of a job's shared memory on ML Space."""

    small = "small"
    medium = "medium"
    large = "large"


class ClusterType(_TextEnum):
    """The kind of ML Space cluster. Only that for training is supported."""

    MT = "MT"


class RegionMT(_TextEnum):
    """ML Space's regions for training."""

    DGX2_MT = "DGX2-MT"
    A100_MT = "A100-MT"
    SR002_MT = "SR002-MT"
    SR003 = "SR003"
    SR004 = "SR004"
    SR005 = "SR005"
    SR006 = "SR006"
    SR008 = "SR008"
    SR009 = "SR009"


def enum_member(kind: type[E], what: str, given: Any) -> E:
    try:
        return kind(given)
    except ValueError:
        raise InputError(unknown(what, str(given), [each.value for each in kind])) from None


def whole_number(name: str, given: Any, least: int, most: int | None = None) -> int:
    text = str(given)
    if not text.isdecimal() or int(text) < least or (most is not None and int(text) > most):
        span = f"from {least} " + ("up" if most is None else f"to {most}")
        raise InputError(f"{name} must be a whole number {span}, not {given!r}.")
    return int(text)


@dataclass
class JobHealthParams:
    """What to do with a job that has printed nothing for `log_period` minutes."""

    log_period: int = 720
    action: JobHealthAction | str | None = None
    sub_actions: Sequence[JobHealthSubAction | str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.log_period = whole_number("log_period", self.log_period, 20, 720)
        if self.action is not None:
            self.action = enum_member(JobHealthAction, "action", self.action)
        named = [self.sub_actions] if isinstance(self.sub_actions, str) else self.sub_actions or []
        self.sub_actions = [enum_member(JobHealthSubAction, "sub-action", each) for each in named]
        if not (self.action or self.sub_actions):
            raise InputError("JobHealthParams needs an action, sub_actions or both.")


def recovery_options(
    max_retry: int | None, stop_timer: int, health: JobHealthParams | Mapping[str, Any] | None
) -> JobOptions:
    """Convert `max_retry`, `stop_timer` and `health_params` to a job's options."""
    minutes = whole_number("stop_timer", stop_timer or 0, 0)
    options: JobOptions = {"timeout": minutes * MINUTE or None}
    if max_retry is not None:
        options["retries"] = whole_number("max_retry", max_retry, 3, 100) - 1
    if health is not None:
        # Made anew, since a field may have been set after the check.
        checked = JobHealthParams(**(health if isinstance(health, Mapping) else vars(health)))
        action = JobHealthAction(checked.action) if checked.action else None
        options["stall"] = f"{checked.log_period * MINUTE:f}s:{_ON_A_STALL[action]}"
    return options


@dataclass(eq=False, repr=False)
class JobParameters:
    """The parameters of a training job, as ML Space names them."""

    Type: ClassVar = JobType

    script: PathArg
    base_image: str
    instance_type: str
    _: KW_ONLY
    region: str | None = None
    type: str = JobType.horovod
    job_desc: str | None = None
    n_workers: int = 1
    processes_per_worker: int | str = DEFAULT
    flags: Mapping[str, Any] | None = None
    env_variables: Mapping[str, Any] | None = None
    conda_env: str | None = None
    pytorch_use_env: bool = False
    elastic_min_workers: int | str = DEFAULT
    elastic_max_workers: int | str = DEFAULT
    elastic_max_restarts: int = 5
    spark_executor_memory: float | None = None
    stop_timer: int = 0
    internet: bool | None = True
    forbid_internet: bool = False
    max_retry: int | None = None
    checkpoints_dir: PathArg | None = None
    checkpoint_dir: PathArg | None = None  # ML Space has spelt it both ways
    health_params: JobHealthParams | Mapping[str, Any] | None = None
    detached: bool = True
    priority_class: str | None = None
    queue_name: str | None = None
    allocation_name: str | None = None
    include_nodes: Sequence[str] | None = None
    exclude_nodes: Sequence[str] | None = None
    shm_size_class: str | None = None
    tmp_storage: str | None = None
    logs_dir: PathArg | None = None
    preflight_check: bool | None = None
    forbid_s3: bool = False
