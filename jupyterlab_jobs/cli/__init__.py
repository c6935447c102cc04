"""`jupyter jobs`."""

from __future__ import annotations

import gc
import sys

import click

from jupyterlab_jobs._version import __version__
from jupyterlab_jobs.cli import backends, build, job_files, lab, listing, running, service, upkeep
from jupyterlab_jobs.model.errors import (
    ConflictError,
    InputError,
    JobsError,
    NotFoundError,
    explained,
)
from jupyterlab_jobs.options.definitions import Verbs, usage_message


@click.group(cls=Verbs, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, message="%(version)s")
def cli() -> None:
    """Run commands, notebooks and job files as durable jobs, and watch and steer all jobs.

    JOB is an id, the start of one, or a name.
    """


for command in (
    *running.COMMANDS,
    *job_files.COMMANDS,
    *listing.COMMANDS,
    *backends.COMMANDS,
    *upkeep.COMMANDS,
    build.build,
    lab.lab,
    service.service,
):
    cli.add_command(command)


def main() -> None:
    gc.freeze()  # or the exit would walk all that is imported
    try:
        sys.exit(cli.main(prog_name="jupyter jobs", standalone_mode=False))
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(2)
    except click.UsageError as error:
        _fail(usage_message(error), 2)
    except (InputError, NotFoundError, ConflictError) as error:
        _fail(str(error), 2)
    except (JobsError, OSError) as error:
        _fail(explained(error), 1)
    except click.Abort:
        sys.exit(130)


def _fail(message: str, code: int) -> None:
    click.echo(f"Error: {message}", err=True)
    sys.exit(code)
