"""The system's `ssh`, with the user's own configuration and one shared connection."""

from __future__ import annotations

import hashlib
import os
import re
import stat
from collections.abc import Mapping
from pathlib import Path

from jupyterlab_jobs.model.backends import SignIn
from jupyterlab_jobs.model.errors import InputError
from jupyterlab_jobs.util.disk import atomic_write

_REFUSED = re.compile(
    r"Permission denied \(|Host key verification failed|Too many authentication failures"
    r"|Authentication failed|password has expired|Password change required"
    r"|account has expired"
)
_UNCONNECTED = re.compile(r"connect to host|banner exchange|resolve hostname|kex_exchange_ident")
_DEFAULTS = """
Host *
  ControlPath {sockets}-%C
  ServerAliveInterval 15
  ServerAliveCountMax 3
  ConnectTimeout 20
"""
# What the user's configuration may set for their own sessions would break ours.
_PLAIN_SESSION = ("-T", "-oRemoteCommand=none", "-oClearAllForwardings=yes", "-oForwardX11=no")


class Ssh:
    def __init__(self, host: str, config: str | None, home: Path) -> None:
        self._host = host
        self._includes = [config] if config else ["~/.ssh/config", "/etc/ssh/ssh_config"]
        self._config = config
        self._name = hashlib.sha256(ascii((home, config)).encode()).hexdigest()[:8]

    def shell(self) -> list[str]:
        """Without a master from `sign_in`, this session is one until it ends."""
        sharing = ("-oControlMaster=auto", "-oControlPersist=no")
        return self._command(*_PLAIN_SESSION, *sharing, "--", self._host, "sh", prompts=False)

    def forward(self, address: str) -> list[str]:
        """Joins its stdin and stdout to HOST:PORT, as the far side reaches that."""
        sharing = ("-oControlMaster=no", "-oRemoteCommand=none")
        return self._command(*sharing, "-W", address, "--", self._host, prompts=False)

    def is_signed_in(self) -> list[str]:
        """A command that asks only the local socket."""
        return self._command("-O", "check", "--", self._host, prompts=False)

    def sign_in(self) -> SignIn:
        sharing = ("-oControlMaster=auto", "-oControlPersist=24h")
        return SignIn(
            self._command(*_PLAIN_SESSION, *sharing, "--", self._host, "true", prompts=True),
            self._command("-O", "exit", "--", self._host, prompts=False),
        )

    def _command(self, *arguments: str, prompts: bool) -> list[str]:
        """The settings go in a file, since only that reaches the ssh of a jump host."""
        if self._config and not Path(self._config).is_file():
            raise InputError(f"The `ssh-config` {self._config} does not exist.")
        folder = _private_folder()
        lines = [] if prompts else ["BatchMode yes"]
        lines += [f'Include "{path}"' for path in self._includes]
        path = folder / f"{self._name}.{'prompts' if prompts else 'batch'}"
        with atomic_write(path) as file:
            file.write(
                os.fsencode("\n".join(lines) + _DEFAULTS.format(sockets=folder / self._name))
            )
        return ["ssh", "-F", str(path), *arguments]


def was_refused(complaint: str) -> bool:
    return bool(_REFUSED.search(complaint))


def never_connected(complaint: str) -> bool:
    return bool(_UNCONNECTED.search(complaint))


def quiet_environment(environment: Mapping[str, str]) -> dict[str, str]:
    return {**environment, "SSH_ASKPASS_REQUIRE": "never"}


def _private_folder() -> Path:
    """In /tmp, because a socket's path must be short and not on NFS."""
    folder = Path(f"/tmp/jupyterlab-jobs-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    status = folder.lstat()
    if status.st_uid != os.getuid() or not stat.S_ISDIR(status.st_mode) or status.st_mode & 0o077:
        raise InputError(f"{folder} is open to other users, so SSH cannot use it. Remove it.")
    return folder
