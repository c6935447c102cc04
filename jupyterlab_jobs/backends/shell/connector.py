"""Keeps one link to a backend. It never prompts, and never tries a refused sign-in again."""

from __future__ import annotations

import asyncio
import os
import re
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from jupyterlab_jobs.backends.remote.wire import Hello
from jupyterlab_jobs.backends.schedulers.base import ShellSettings
from jupyterlab_jobs.backends.schedulers.login import submission_defaults
from jupyterlab_jobs.backends.shell import bootstrap
from jupyterlab_jobs.backends.shell.link import Link
from jupyterlab_jobs.backends.shell.ssh import Ssh, never_connected, quiet_environment, was_refused
from jupyterlab_jobs.model.errors import SignInError, UnreachableError
from jupyterlab_jobs.storage.layout import Home
from jupyterlab_jobs.storage.records import from_json

# With no ssh between, a batch job would inherit the kernel's variables and secrets.
_OF_A_LOGIN = re.compile(
    r"HOME|USER|LOGNAME|SHELL|PATH|LANG|LC_\w+|TZ|KRB5\w+|SLURM_(CONF\w*|CLUSTERS)"
    r"|PBS_(CONF\w*|DEFAULT|SERVER|EXEC)|(?i:(https?|no)_proxy)"
)
_LONGEST_PAUSE = 60
# Past ssh's limit for connecting, and short of its limit for an answer.
_SIGN_IN_SECONDS = 30
_UNANSWERED_TRIES = 2  # One may be a network that dropped at that moment.


class Connected(NamedTuple):
    link: Link
    hello: Hello


class Connector:
    def __init__(
        self, settings: ShellSettings, home: Home, refusal: Path, on_open: Callable[[], None]
    ) -> None:
        """`refusal` is a file that outlasts the service, and says why a sign-in was refused."""
        self._settings = settings
        self._refusal = refusal
        self._on_open = on_open
        self.ssh = Ssh(settings.ssh, settings.ssh_config, home.root) if settings.ssh else None
        self._attempt: asyncio.Task[Connected] | None = None
        self._failed_at = self._pause = 0.0
        self._useless_master: bytes | None = None
        self._unanswered = 0

    async def connect(self, environment: Mapping[str, str], *, now: bool) -> Connected:
        """All callers share one attempt. After a failure, only `now` cuts the pause short."""
        if self._is_spent(now=now):
            self._attempt = asyncio.create_task(self._open(environment))
        assert self._attempt
        return await asyncio.shield(self._attempt)

    def defaults_of(self, submitters: Mapping[str, str] | None) -> dict[str, str]:
        """The submitter's variables for the scheduler. Another machine has its own."""
        return {} if self.ssh else submission_defaults(submitters or {})

    def forget_refusal(self) -> None:
        self._refusal.unlink(missing_ok=True)

    def retire(self) -> None:
        """Close the link, now or when it has opened. Whoever uses it tries again elsewhere."""
        if self._attempt:
            self._attempt.add_done_callback(_close)

    def _is_spent(self, *, now: bool) -> bool:
        if not (self._attempt and self._attempt.done()):
            return self._attempt is None
        if self._attempt.exception():
            return now or time.monotonic() > self._failed_at + self._pause
        return not self._attempt.result().link.is_open

    async def _open(self, environment: Mapping[str, str]) -> Connected:
        try:
            link = await self._open_link(environment)
            try:
                hello = from_json(Hello, await link.ask("hello", settings=self._settings))
            except BaseException:
                link.close()
                raise
        except Exception as error:
            # Looking for a sign-in asks only a local socket.
            longest = 2 if isinstance(error, SignInError) else _LONGEST_PAUSE
            self._failed_at, self._pause = time.monotonic(), min(self._pause * 1.5 + 0.4, longest)
            raise
        self._pause = 0
        self._on_open()
        return Connected(link, hello)

    async def _open_link(self, environment: Mapping[str, str]) -> Link:
        name, script = (
            self._settings.name,
            await asyncio.to_thread(bootstrap.script, self._settings),
        )
        if not self.ssh:
            login = {key: value for key, value in os.environ.items() if _OF_A_LOGIN.fullmatch(key)}
            return await Link.open(name, ["sh"], login, script)
        environment = quiet_environment(environment)
        master = None
        if self._refusal.exists():
            master = await _master(self.ssh, environment)
            if master in (None, self._useless_master):
                raise SignInError(self._refusal.read_text())
        stuck = asyncio.create_task(_is_stuck_at_sign_in(self.ssh, environment))
        try:
            link = await Link.open(name, self.ssh.shell(), environment, script)
        except UnreachableError as error:
            # A push or a key's touch is waited for in silence, and each try would ask anew.
            was_waiting = stuck.done() and stuck.result() and not never_connected(str(error))
            self._unanswered = self._unanswered + 1 if was_waiting else 0
            if not was_refused(str(error)) and self._unanswered < _UNANSWERED_TRIES:
                raise
            # When a shared connection has no session to spare, ssh signs in by itself.
            self._useless_master = master
            cause = str(error).partition(". ")[2]
            message = f"{name} needs sign-in: run `jupyter jobs login {name}`. SSH said: {cause}"
            with suppress(OSError):
                self._refusal.write_text(message)
            raise SignInError(message) from None
        finally:
            stuck.cancel()
        self._unanswered = 0
        self.forget_refusal()
        return link


def _close(attempt: asyncio.Task[Connected]) -> None:
    if not (attempt.cancelled() or attempt.exception()):
        attempt.result().link.close()


async def _is_stuck_at_sign_in(ssh: Ssh, environment: Mapping[str, str]) -> bool:
    """ssh shares its connection once it has signed in, so a slow profile is told apart."""
    await asyncio.sleep(_SIGN_IN_SECONDS)
    return await _master(ssh, environment) is None


async def _master(ssh: Ssh, environment: Mapping[str, str]) -> bytes | None:
    """What the shared connection says of itself, which includes its process id."""
    process = await asyncio.create_subprocess_exec(
        *ssh.is_signed_in(),
        stdin=asyncio.subprocess.DEVNULL,
        stderr=asyncio.subprocess.PIPE,
        env=environment,
    )
    _, said = await process.communicate()
    return None if process.returncode else said
