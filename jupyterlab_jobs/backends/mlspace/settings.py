"""The keys of an `mlspace` backend, the options of its jobs, and the `mls` profile that it names.

No message quotes a profile's files, since they hold the keys.
"""

from __future__ import annotations

import configparser
import os
import subprocess
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from jupyterlab_jobs.backends.node.home import variables_in
from jupyterlab_jobs.backends.settings import StoreSettings
from jupyterlab_jobs.model.errors import InputError, SignInError, unknown
from jupyterlab_jobs.model.settings import AbsolutePath, Seconds, one_of

NFS_HOME = "/home/jovyan"  # where the nodes see their region's NFS
_ENDPOINT = "https://api.ai.cloud.ru/public/v2"
INSTANCE_TYPE, BASE_IMAGE = "instance-type", "base-image"
_KEYS = ("key_id", "key_secret", "x_workspace_id", "x_api_key")
_PASSWORD = "MLS_PASSWORD"


def _names(text: str) -> list[str]:
    return text.replace(",", " ").split()


# Each is the field of that name in ML Space's request.
_OPTION_PARSERS: dict[str, Callable[[str], Any]] = {
    INSTANCE_TYPE: str,
    BASE_IMAGE: str,
    "allocation-name": str,
    "queue-name": str,
    "priority-class": one_of("low", "medium", "high", "shared-low", "shared-medium"),
    "shm-size-class": one_of("small", "medium", "large"),
    "tmp-storage": str,
    "logs-dir": str,
    "include-nodes": _names,
    "exclude-nodes": _names,
}
OPTION_NAMES = tuple(_OPTION_PARSERS)


def request_fields(options: Mapping[str, str]) -> dict[str, Any]:
    """Convert options to the fields of a request. One that is empty is left to ML Space."""
    if extra := options.keys() - OPTION_NAMES:
        raise InputError(unknown("option", min(extra), OPTION_NAMES))
    fields = {}
    for name in filter(options.get, options):
        try:
            fields[name.replace("-", "_")] = _OPTION_PARSERS[name](options[name])
        except InputError as error:
            raise InputError(f"The option {name}: {error}") from None
    return fields


@dataclass(frozen=True, kw_only=True)
class MlSpaceSettings(StoreSettings):
    """The settings of an `mlspace` backend."""

    region: str = ""
    endpoint: str = ""
    profile: str = field(default_factory=lambda: os.environ.get("MLS_PROFILE_DEFAULT", "default"))
    profile_dir: AbsolutePath = field(default_factory=lambda: str(Path.home() / ".mls"))
    nfs: AbsolutePath | None = None  # where this machine sees the region's /home/jovyan
    options: dict[str, str] = field(default_factory=dict)
    patience: Seconds = 120  # for ML Space to show a new job, or to end one whose work is done

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (self.region and self.endpoint):
            # Settled now, so that a job is sought where it was sent even if the profile changes.
            usual = read_defaults(Path(self.profile_dir), self.profile)
            object.__setattr__(self, "region", self.region or usual.get("region", ""))
            endpoint = self.endpoint or usual.get("endpoint_url") or _ENDPOINT
            object.__setattr__(self, "endpoint", endpoint)
        if urlsplit(self.endpoint).scheme not in ("https", *["http"] * self.is_on_loopback):
            raise InputError(
                f"ML Space's address, {self.endpoint!r}, must start with https://, since your "
                "keys go there. Correct `endpoint`, or the profile's endpoint_url."
            )
        if self.store and not self.store.startswith("s3://"):
            raise InputError("`store` is an s3:// URL. For a mounted NFS, use `nfs`.")
        if self.store and self.nfs:
            raise InputError("`nfs` and `store` each say how files reach a job. Keep one.")
        if variables_in(self.dir):
            raise InputError("`dir` cannot hold a variable on ML Space. Write the path out.")
        if not (self.poll and self.patience):
            raise InputError("`poll` and `patience` must be above zero.")
        request_fields(self.options)

    @property
    def is_on_loopback(self) -> bool:
        return urlsplit(self.endpoint).hostname in ("127.0.0.1", "::1", "localhost")

    @property
    def remote_dir(self) -> str:
        """`dir`, in which `~` is the NFS, since an image's own home is lost with the job."""
        return os.path.normpath(Path(NFS_HOME, self.dir.removeprefix("~/").removesuffix("~")))

    @property
    def has_catalogue(self) -> bool:
        return True

    @property
    def aliases(self) -> tuple[str, ...]:
        return (self.region,) if self.region else ()

    @property
    def option_names(self) -> tuple[str, ...]:
        return OPTION_NAMES

    @property
    def place(self) -> tuple[str | None, ...]:
        account = (self.endpoint, self.profile_dir, self.profile)
        return (self.type, *account, self.region, self.dir, self.nfs, self.store)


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
