"""Reads a profile of the `mls` command. No message quotes its files, since they hold the keys."""

from __future__ import annotations

import configparser
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from jupyterlab_jobs.model.errors import SignInError

_KEYS = ("key_id", "key_secret", "x_workspace_id", "x_api_key")
_PASSWORD = "MLS_PASSWORD"


@dataclass(frozen=True, repr=False)
class ProfileKeys:
    """The keys in a profile."""

    key_id: str
    key_secret: str
    workspace: str
    api_key: str


def read_defaults(folder: Path, profile: str) -> dict[str, str]:
    """Return a profile's settings, such as `region` and `endpoint_url`."""
    with suppress(OSError, ValueError, configparser.Error):
        return _section((folder / "config").read_text("utf-8-sig"), profile)
    return {}


def read_credentials(folder: Path, profile: str, environment: Mapping[str, str]) -> ProfileKeys:
    plain, encrypted = folder / "credentials", folder / "credentials.key"
    remedy = f"Run `mls configure --profile {profile}`, or correct the backend's `profile`."
    is_encrypted = encrypted.exists() and (_PASSWORD in environment or not plain.exists())
    path = encrypted if is_encrypted else plain
    try:
        data = path.read_bytes()
        if is_encrypted:
            data = _decrypt(data, environment.get(_PASSWORD, ""), path)
        found = _section(data.decode("utf-8-sig"), profile)
    except OSError as error:
        raise SignInError(f"{path} cannot be read: {error.strerror}. {remedy}") from None
    except configparser.NoSectionError:
        raise SignInError(f"{path} has no profile {profile!r}. {remedy}") from None
    except (ValueError, configparser.Error):
        raise SignInError(f"{path} is not a file of profiles. {remedy}") from None
    for key in _KEYS:
        if not ((value := found.get(key, "")) and value.isascii() and value.isprintable()):
            raise SignInError(f"The profile {profile!r} in {path} has no valid {key}. {remedy}")
    return ProfileKeys(*(found[key] for key in _KEYS))


def _section(text: str, profile: str) -> dict[str, str]:
    parser = configparser.ConfigParser()
    parser.read_string(text)
    return dict(parser.items(profile))


@lru_cache(maxsize=4)
def _decrypt(data: bytes, password: str, path: Path) -> bytes:
    """Decrypt with openssl, whose format `mls configure --encrypt` writes."""
    if not password:
        raise SignInError(f"{path} is encrypted. Set {_PASSWORD} where you submit jobs.")
    command = ["openssl", "aes-256-cbc", "-pbkdf2", "-a", "-d", "-pass", "stdin", "-in", str(path)]
    try:
        done = subprocess.run(command, input=password.encode(), capture_output=True, check=False)
    except FileNotFoundError:
        raise SignInError(f"{path} is encrypted, which takes openssl. Install it.") from None
    if done.returncode:
        raise SignInError(f"{_PASSWORD} does not open {path}. Correct it.")
    return done.stdout
