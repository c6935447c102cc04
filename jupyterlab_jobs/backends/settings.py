"""The configuration keys that every remote backend has."""

from __future__ import annotations

from dataclasses import dataclass, field

from jupyterlab_jobs.model.errors import InputError
from jupyterlab_jobs.model.settings import BackendSettings, Lifetime, Seconds
from jupyterlab_jobs.model.software import SiteSoftware, is_version

_DAY = 86400


@dataclass(frozen=True, kw_only=True)
class RemoteSettings(BackendSettings):
    """The base class of the settings of a backend on another machine."""

    dir: str = "~/.jupyterlab-jobs"
    keep: Lifetime = 14 * _DAY  # for inputs that no job has used since
    setup: list[str] = field(default_factory=list)
    env: dict[str, str] = field(default_factory=dict)
    python: str | None = None
    conda_env: str | None = None
    image: str | None = None
    wheels: str | None = None
    index_url: str | None = None
    cache: str | None = None

    def __post_init__(self) -> None:
        if self.python and self.conda_env:
            raise InputError("`python` and `conda-env` both name an interpreter. Keep one.")
        if self.keep < _DAY:
            raise InputError("`keep` must be at least 1d, or inputs could go while they are sent.")

    @property
    def remote_dir(self) -> str:
        """`dir`, as the nodes are to read it."""
        return self.dir

    @property
    def has_own_python(self) -> bool:
        return bool(self.image or self.conda_env or (self.python and not is_version(self.python)))

    @property
    def site(self) -> SiteSoftware:
        return SiteSoftware(
            python=self.python,
            conda_env=self.conda_env,
            image=self.image,
            wheels=self.wheels,
            index_url=self.index_url,
            cache=self.cache,
        )


@dataclass(frozen=True, kw_only=True)
class StoreSettings(RemoteSettings):
    """The settings of a backend whose data may travel through an object store."""

    store: str | None = None
    poll: Seconds = 10
