"""The options of a job. Each has one definition, shared by the magics and the command line."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from keyword import iskeyword
from typing import Any

import click

from jupyterlab_jobs.model.distributed import WorkerGroup
from jupyterlab_jobs.model.errors import InputError, unknown
from jupyterlab_jobs.model.job import iso_time
from jupyterlab_jobs.model.spec import Placement, PlacementQuery, Restart, Stall
from jupyterlab_jobs.model.text.units import parse_duration, parse_size


@dataclass(frozen=True)
class Options:
    instance: list[str] = field(default_factory=list)
    backend: str | None = None
    cpus: int | None = None
    memory: int | None = None
    gpus: int | None = None
    gpu_type: str | None = None
    disk: int | None = None
    option: list[str] = field(default_factory=list)
    timeout: float | None = None
    retries: int | None = None
    stall: Stall | None = None
    at: str | None = None
    cron: str | None = None
    timezone: str | None = None
    after: list[str] = field(default_factory=list)
    name: str | None = None
    desc: str | None = None
    detach: bool = False
    quiet: bool = False
    dry_run: bool = False
    input: list[str] = field(default_factory=list)
    output: list[str] = field(default_factory=list)
    mount: list[str] = field(default_factory=list)
    env: list[str] = field(default_factory=list)
    secret: list[str] = field(default_factory=list)
    pip: list[str] = field(default_factory=list)
    python: str | None = None
    conda_env: str | None = None
    image: str | None = None
    no_internet: bool = False
    workers: int | None = None
    processes_per_worker: int | None = None
    launcher: str | None = None
    min_workers: int | None = None
    max_restarts: int | None = None
    executor_memory: int | None = None
    sweep: list[str] = field(default_factory=list)
    samples: int | None = None
    max_parallel: int | None = None
    into: str | None = None
    new: bool = False
    send: list[str] = field(default_factory=list)
    skip: list[str] = field(default_factory=list)
    returns: list[str] = field(default_factory=list)
    no_return: bool = False
    failed: bool = False

    def __post_init__(self) -> None:
        if self.cron and (self.at or self.after):
            raise InputError("--cron says when a job starts, so --at and --after cannot.")
        if self.timezone and not (self.at or self.cron):
            raise InputError("--timezone has no use without --at or --cron.")
        for name in ("samples", "max_parallel", "into"):
            if getattr(self, name) is not None and not self.sweep:
                raise InputError(f"--{name.replace('_', '-')} has no use without --sweep.")
        if self.into is not None and (not self.into.isidentifier() or iskeyword(self.into)):
            raise InputError(f"--into takes the name of a variable, not {self.into!r}.")

    @property
    def team(self) -> WorkerGroup | None:
        own = (self.min_workers, self.max_restarts, self.executor_memory)
        if all(
            each is None for each in (self.launcher, self.workers, self.processes_per_worker, *own)
        ):
            return None
        return WorkerGroup(
            self.launcher or WorkerGroup.launcher,
            self.workers or 1,
            self.processes_per_worker,
            *own,
        )

    @property
    def query(self) -> PlacementQuery:
        brings_software = bool(self.pip or self.python or self.conda_env or self.image)
        return PlacementQuery(
            self.placement, timeout=self.timeout, team=self.team, brings_software=brings_software
        )

    @property
    def detaches(self) -> bool:
        return bool(self.detach or self.at or self.after)

    @property
    def zone(self) -> str:
        from jupyterlab_jobs.model.text.times import zone_named

        return zone_named(self.timezone).key

    @property
    def start_at(self) -> str | None:
        if not self.at:
            return None
        from jupyterlab_jobs.model.text.times import parse_moment, zone_named

        return iso_time(parse_moment(self.at, zone_named(self.timezone), time.time()))

    @property
    def placement(self) -> Placement:
        sizes = (self.cpus, self.memory, self.gpus, self.gpu_type, self.disk)
        return Placement(self.instance, self.backend, *sizes, pairs("--option", self.option))

    @property
    def restart(self) -> Restart:
        return Restart(placement=self.placement, timeout=self.timeout, failed=self.failed)


def pairs(option: str, given: list[str]) -> dict[str, str]:
    if odd := [text for text in given if text.startswith("=") or "=" not in text]:
        raise InputError(f"{option} takes NAME=VALUE, not {odd[0]!r}.")
    return {name: value for name, _, value in (text.partition("=") for text in given)}


def parse_stall(text: str) -> Stall:
    """`20m`, or with an action, `20m:kill`. The time may hold colons of its own."""
    duration, _, action = text.rpartition(":")
    if duration and action.strip().isalpha():
        return Stall(parse_duration(duration), action.strip().lower())
    return Stall(parse_duration(text))


class Parsed(click.ParamType):  # type: ignore[type-arg]  # generic only in the newest click
    name = "value"

    def __init__(self, parse: Callable[[str], Any]) -> None:
        self._parse = parse

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self._parse(value)
        except InputError as error:
            self.fail(str(error), param, ctx)


def _value(flag: str, metavar: str, text: str, kind: Any = str) -> click.Option:
    return click.Option([flag], metavar=metavar, help=text, type=kind)


def flag(name: str, text: str) -> click.Option:
    return click.Option([name], is_flag=True, help=text)


def _repeated(flags: str, metavar: str, text: str, *, commas: bool = False) -> click.Option:
    def flatten(_: click.Context, __: click.Parameter, values: tuple[str, ...]) -> list[str]:
        if not commas:
            return list(values)
        return [word.strip() for value in values for word in value.split(",") if word.strip()]

    return click.Option(flags.split(), metavar=metavar, help=text, multiple=True, callback=flatten)


# What a restart may change.
RESTART_OPTIONS = [
    _repeated("--instance", "NAME[,NAME]", "Where to run, in order of preference.", commas=True),
    _value("--backend", "NAME", "The backend, in place of the instance's."),
    _value("--cpus", "N", "CPUs, in place of the instance's.", click.IntRange(min=1)),
    _value("--memory", "SIZE", "Memory, in place of the instance's: 16GB.", Parsed(parse_size)),
    _value("--gpus", "N", "GPUs, in place of the instance's.", click.IntRange(min=0)),
    _value("--gpu-type", "MODEL", "The GPUs' model, as the backend names it: a100."),
    _value("--disk", "SIZE", "Scratch space on the node: 100GB.", Parsed(parse_size)),
    _repeated("--option", "K=V", "A backend's own setting, such as partition or queue."),
    _value(
        "--timeout", "TIME", "Stop the job after running this long: 2h.", Parsed(parse_duration)
    ),
]

SOFTWARE_OPTIONS = [
    _repeated("--pip", "SPEC", "A package to add: a requirement, a wheel or a requirements file."),
    _value("--python", "VERSION|PATH", "The Python to build on, or an existing one to use."),
    _value("--conda-env", "NAME", "An existing conda environment to use, by name or path."),
    _value("--image", "REF", "A container image to run in."),
]

_TEAM_OPTIONS = [
    click.Option(
        ["--workers", "--max-workers"],
        metavar="N",
        help="Nodes, each with the instance's resources. They start together.",
        type=click.IntRange(min=1),
    ),
    _value("--processes-per-worker", "N", "By default, one for each GPU.", click.IntRange(min=1)),
    _value("--launcher", "NAME", "torchrun (the default), elastic, mpi, spark or plain."),
    _value(
        "--min-workers", "N", "elastic: the fewest with which it goes on.", click.IntRange(min=1)
    ),
    _value(
        "--max-restarts", "N", "elastic: how often its ranks start again.", click.IntRange(min=0)
    ),
    _value("--executor-memory", "SIZE", "spark: the memory of each executor.", Parsed(parse_size)),
]

_SWEEP_OPTIONS = [
    _repeated(
        "--sweep", "NAME=EXPR", "Run once for each value: 'lr=[0.1, 0.01]'. Several make a grid."
    ),
    _value("--samples", "N", "Run only N random combinations of the grid.", click.IntRange(min=1)),
    _value("--max-parallel", "N", "At most N trials at a time.", click.IntRange(min=1)),
]

JOB_OPTIONS = [
    *RESTART_OPTIONS,
    _value("--retries", "N", "Run it again up to N times if it fails.", click.IntRange(min=0)),
    _value(
        "--stall",
        "TIME[:ACTION]",
        "If it prints nothing for this long: notify (the default), kill or restart.",
        Parsed(parse_stall),
    ),
    _value("--at", "TIME", "Start no sooner, and detach: 22:00, '2027-01-31 03:00', +2h."),
    _repeated("--after", "JOB", "Start when this job has completed, and detach.", commas=True),
    _value("--cron", "EXPR", "Run it on a schedule: '0 3 * * *'."),
    _value("--timezone", "ZONE", "That of --at or --cron, if not this machine's: Europe/Prague."),
    _value("--name", "TEXT", "The job's name."),
    _value("--desc", "TEXT", "A longer description."),
    flag("--detach", "Return at once, and bring the results later."),
    flag("--quiet", "No card and no progress lines. Warnings are still shown."),
    flag("--dry-run", "Show what would travel, why, and its size. Submit nothing."),
    _repeated("--input", "PATH", "A file, folder, glob or [PATH=]s3://URL, beyond those found."),
    _repeated("--output", "PATH", "A file, folder, glob or [PATH=]s3://URL that it is to write."),
    _repeated("--mount", "PATH[=THERE]", "Data to link into the job, and never copy."),
    _repeated("--env", "K=V", "Set an environment variable."),
    _repeated(
        "--secret", "K", "Pass this environment variable privately, and mask it.", commas=True
    ),
    *SOFTWARE_OPTIONS,
    flag("--no-internet", "Cut the job off from the network, once its packages are in place."),
    *_TEAM_OPTIONS,
    *_SWEEP_OPTIONS,
]

_FOR_BUILDS = ("detach", "dry_run", "env", "secret")
BUILD_OPTIONS = [
    *(option for option in RESTART_OPTIONS if option.name != "timeout"),
    *SOFTWARE_OPTIONS,
    *(option for option in JOB_OPTIONS if option.name in _FOR_BUILDS),
]

_FOR_LABS = ("name", "desc", "detach", "dry_run", "quiet", "mount", "env", "secret")
LAB_OPTIONS = [
    *RESTART_OPTIONS,
    *SOFTWARE_OPTIONS,
    *(option for option in JOB_OPTIONS if option.name in _FOR_LABS),
]

RANK_OPTION = _value("--rank", "N", "Only the output of this rank.", click.IntRange(min=0))
FAILED_OPTION = flag("--failed", "Of a sweep, only the trials that did not complete.")

CELL_OPTIONS = [
    *JOB_OPTIONS,
    _value("--into", "NAME", "The variable for a sweep's trials, if not `sweep`."),
    flag("--new", "Start another job even if an identical one is live."),
    _repeated("--send", "A,B", "Variables to send, beyond those found.", commas=True),
    _repeated("--skip", "A,B", "Variables to leave behind.", commas=True),
    _repeated("--return returns", "A,B", "Bring back only these variables.", commas=True),
    flag("--no-return", "Bring back no variables."),
]


def usage_message(error: click.UsageError) -> str:
    """One sentence or two, with the nearest valid name where a name was wrong."""
    if isinstance(error, click.NoSuchOption) and error.ctx:
        parameters = error.ctx.command.get_params(error.ctx)
        valid = [name for option in parameters for name in option.opts if name.startswith("--")]
        return unknown("option", error.option_name, valid)
    return error.format_message()


class Verbs(click.Group):
    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if (
            args[0] not in self.commands
            and not args[0].startswith("-")
            and not ctx.resilient_parsing
        ):
            raise click.UsageError(unknown("verb", args[0], self.commands), ctx)
        return super().resolve_command(ctx, args)
