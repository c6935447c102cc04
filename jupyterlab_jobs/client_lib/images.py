"""What `base_image` and `conda_env` mean here."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from tempfile import NamedTemporaryFile
from urllib.parse import parse_qsl, urlencode

from jupyterlab_jobs.capture.inputs.requirements import read_requirements
from jupyterlab_jobs.model.backends import BackendTraits
from jupyterlab_jobs.model.errors import InputError
from jupyterlab_jobs.model.software import PackageIndex
from jupyterlab_jobs.python_api.client import Client
from jupyterlab_jobs.python_api.keywords import BuildOptions

NO_IMAGE = "none"
_MARK = "#pip="
_AS_IT_IS = "base-image"  # the option of a backend whose machines are images


@dataclass(frozen=True)
class Image:
    """Its name spells out the packages on top, so any process can use it, at any later time."""

    base: str
    packages: list[str] = field(default_factory=list)  # lines of a requirements file

    @classmethod
    def named(cls, name: str) -> Image:
        if not isinstance(name, str) or not name.strip():
            raise InputError(f"{name!r} is not an image's name. For no image, write {NO_IMAGE!r}.")
        base, mark, packages = name.partition(_MARK)
        return cls(base, [text for _, text in parse_qsl(f"pip={packages}")] if mark else [])

    @property
    def name(self) -> str:
        query = urlencode([("pip", text) for text in self.packages], safe="=<>!~,/[]:@")
        return f"{self.base}#{query}" if query else self.base

    def with_requirements(self, file: str) -> Image:
        read = read_requirements([f"-r {file}"], Path.cwd())
        added = (line for each in read for line in _lines(each))
        return Image(self.base, list(dict.fromkeys((*self.packages, *added))))

    @contextmanager
    def options(
        self, client: Client, traits: BackendTraits, conda_env: str | None = None
    ) -> Iterator[BuildOptions]:
        takes_it = _AS_IT_IS in traits.options and self.base != NO_IMAGE
        base = self._as_it_is(conda_env) if takes_it else self._base(client, conda_env)
        # Only a file may name an index.
        with NamedTemporaryFile("w", encoding="utf-8") as file:
            file.write("\n".join(self.packages))
            file.flush()
            yield {**base, "pip": f"-r {file.name}"}

    def _as_it_is(self, conda_env: str | None) -> BuildOptions:
        """For a backend that starts the image itself, so that names can be looked up inside."""
        if conda_env:
            return {"option": {_AS_IT_IS: self.base}, "conda_env": conda_env}
        return {"image": self.base}

    def _base(self, client: Client, conda_env: str | None) -> BuildOptions:
        """Another image, or none, takes its place only if the configuration says so."""
        names: dict[str, str] = client._service.configuration()["images"]
        fitting = (to for pattern, to in names.items() if fnmatchcase(self.base, pattern))
        image = names.get(self.base) or next(fitting, self.base)
        if image == NO_IMAGE:
            return {"conda_env": conda_env}
        if conda_env and not conda_env.startswith("/"):
            raise InputError(
                f"conda_env={conda_env!r} cannot be looked up inside an image. Give its path "
                f"there, such as /opt/conda/envs/{conda_env}."
            )
        return {"image": image, "python": conda_env and f"{conda_env.rstrip('/')}/bin/python"}


def _lines(entry: str | Path | PackageIndex) -> list[str]:
    if not isinstance(entry, PackageIndex):
        return [str(entry)]
    return [
        *([f"--index-url={entry.url}"] if entry.url else []),
        *(f"--extra-index-url={url}" for url in entry.extra_urls),
        *(f"--trusted-host={host}" for host in entry.trusted_hosts),
        *["--no-deps"] * entry.no_deps,
    ]
