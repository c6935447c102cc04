"""What each magic's line may hold. Parsing one gives its options as a dict."""

from __future__ import annotations

from functools import partial

import click

from jupyterlab_jobs.options.definitions import (
    CELL_OPTIONS,
    FAILED_OPTION,
    RANK_OPTION,
    RESTART_OPTIONS,
    Verbs,
    flag,
)


def _count(name: str, text: str, least: int, default: int | None = None) -> click.Option:
    return click.Option([name], type=click.IntRange(least), default=default, metavar="N", help=text)


def _verb(name: str, text: str, *params: click.Parameter) -> click.Command:
    job = click.Argument(["job"], required=False)
    return click.Command(name, help=text, params=[job, *params], callback=partial(dict, verb=name))


REMOTE_JOB = click.Command(
    "%%remote_job",
    help="Run the cell as a job, with the variables, modules and files that it needs. "
    "Its output streams in, and what it assigns, changes or writes comes back. "
    "An interrupt detaches from the job and never kills it.",
    params=list(CELL_OPTIONS),
    callback=dict,
)

JOB = Verbs(
    "%job",
    help="Act on one job: an id, the start of one, or a name. By default, this notebook's latest.",
    no_args_is_help=False,
    subcommand_metavar="VERB [JOB]",
    commands=[
        _verb("status", "Show the job."),
        _verb(
            "logs",
            "Print its output so far.",
            flag("--follow", "Go on until the job ends."),
            _count("--tail", "Start at the last N lines.", 0),
            flag("--verbose", "Add the runner's own lines."),
            click.Option(["--attempt"], metavar="N|all", help="By default, the latest."),
            RANK_OPTION,
        ),
        _verb(
            "attach",
            "Replay its output, follow it, and load its results.",
            flag("--force", "Also load variables and files that you have changed since."),
            flag("--quiet", "No card and no progress lines."),
        ),
        _verb(
            "pull",
            "Load its results, or only the variables named after the job.",
            click.Argument(["names"], nargs=-1),
            flag("--force", "Also load variables and files that you have changed since."),
        ),
        _verb("undo", "Put back the files that it replaced or deleted, and remove those it added."),
        _verb("kill", "Stop it.", flag("--force", "Skip the grace period.")),
        _verb(
            "restart",
            "Run it again from the same inputs, stopping it first.",
            *RESTART_OPTIONS,
            FAILED_OPTION,
        ),
    ],
)

JOBS = click.Command(
    "%jobs",
    help="List jobs, newest first. In a notebook the table is live.",
    params=[
        flag("--active", "Only jobs that have not ended."),
        _count("--limit", "At most N jobs.", 1, 20),
    ],
    callback=dict,
)


def help_text(command: click.Command) -> str:
    return command.get_help(click.Context(command, info_name=command.name, terminal_width=96))
