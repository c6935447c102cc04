"""`%%remote_job`, `%job` and `%jobs`. Their work is imported when one is first used."""

from __future__ import annotations

import random
import shlex
from functools import cached_property
from typing import TYPE_CHECKING, Any

import click
from IPython.core.magic import Magics, cell_magic, line_magic, magics_class, no_var_expand

from jupyterlab_jobs.magics import grammar
from jupyterlab_jobs.magics.completion import Completion
from jupyterlab_jobs.model.errors import InputError
from jupyterlab_jobs.options.definitions import Options, usage_message

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell

    from jupyterlab_jobs.magics.session import Session


@magics_class
class JobMagics(Magics):
    shell: InteractiveShell
    untouched_random: tuple[int, ...] | None = None

    @cached_property
    def session(self) -> Session:
        from jupyterlab_jobs.magics.session import Session
        from jupyterlab_jobs.state import note_initial_random_state

        if self.untouched_random:
            note_initial_random_state(self.untouched_random)
        return Session(self.shell)

    @cached_property
    def completion(self) -> Completion:
        return Completion(self.shell, lambda: self.session.client)

    @no_var_expand
    @cell_magic
    def remote_job(self, line: str, cell: str) -> None:
        from jupyterlab_jobs.magics.remote_cell import run_remote_cell
        from jupyterlab_jobs.magics.scope import expanded

        line = expanded(line, self.shell.user_ns)
        if (given := _parse(grammar.REMOTE_JOB, line)) is not None:
            run_remote_cell(self.session, cell, Options(**given))

    @line_magic
    def job(self, line: str) -> None:
        from jupyterlab_jobs.magics.job_verbs import VERBS

        if (given := _parse(grammar.JOB, line)) is not None:
            VERBS[given.pop("verb")](self.session, **given)

    @line_magic
    def jobs(self, line: str) -> None:
        from jupyterlab_jobs.magics.table import show_jobs

        if (given := _parse(grammar.JOBS, line)) is not None:
            show_jobs(self.session, **given)

    remote_job.__doc__ = grammar.help_text(grammar.REMOTE_JOB)
    job.__doc__ = grammar.help_text(grammar.JOB)
    jobs.__doc__ = grammar.help_text(grammar.JOBS)


def install(shell: InteractiveShell) -> None:
    magics = JobMagics(shell)
    history = "".join(shell.history_manager.input_hist_raw if shell.history_manager else [])
    before = history.rsplit("ext jupyterlab_jobs", 1)[0]
    if "(" not in before and "%run" not in before:
        magics.untouched_random = random.getstate()[1]
    shell.register_magics(magics)
    shell.Completer.custom_matchers.append(magics.completion.matcher)


def uninstall(shell: InteractiveShell) -> None:
    manager = shell.magics_manager
    magics = manager.registry.pop(JobMagics.__name__)
    for kind, table in magics.magics.items():
        for name in table:
            manager.magics[kind].pop(name, None)
    shell.Completer.custom_matchers.remove(magics.completion.matcher)
    if "session" in vars(magics):
        magics.session.close()


def _parse(command: click.Command, line: str) -> dict[str, Any] | None:
    """The options on a magic's line, or None if it asked for help, which is then printed."""
    try:
        given = command.main(_words(line), prog_name=command.name, standalone_mode=False)
    except click.UsageError as error:
        raise InputError(f"{usage_message(error)} `{command.name}?` shows the options.") from None
    return given if isinstance(given, dict) else None


def _words(line: str) -> list[str]:
    """As a shell splits them: a `#` starts a comment only at the start of a word."""
    lexer = shlex.shlex(line, posix=True)
    lexer.whitespace_split, lexer.commenters = True, ""
    words = []
    try:
        while not line[lexer.instream.tell() :].lstrip().startswith("#"):  # type: ignore[attr-defined]
            if (word := lexer.get_token()) is None:
                break
            words.append(word)
    except ValueError as error:
        raise InputError(f"Cannot read the options: {str(error).lower()}.") from None
    return words
