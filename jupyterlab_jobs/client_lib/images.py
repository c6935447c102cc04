"""Turns ML Space's `base_image` and `conda_env` into a job's options."""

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
from jupyterlab_jobs.options.definitions import BuildOptions
from jupyterlab_jobs.service_client import ServiceClient

NO_IMAGE = "none"
_MARK = "#pip="
_BASE_IMAGE_OPTION = "base-image"  # the option of a backend whose machines are images


@dataclass(frozen=True)
class BaseImage:
    """An image with packages on top. Its name lists them, so that any process can use it later."""

    base: str
    packages: list[str] = field(default_factory=list)  # lines of a requirements file

    @classmethod
    def named(cls, name: str) -> BaseImage:
        if not isinstance(name, str) or not name.strip():
            raise InputError(f"{name!r} is not an image's name. For no image, write {NO_IMAGE!r}.")
        base, mark, packages = name.partition(_MARK)
        return cls(base, [text for _, text in parse_qsl(f"pip={packages}")] if mark else [])

    @property
    def name(self) -> str:
        query = urlencode([("pip", text) for text in self.packages], safe="=<>!~,/[]:@")
        return f"{self.base}#{query}" if query else self.base

    def with_requirements(self, file: str) -> BaseImage:
        read = read_requirements([f"-r {file}"], Path.cwd())
        added = (line for each in read for line in _lines(each))
        return BaseImage(self.base, list(dict.fromkeys((*self.packages, *added))))

    @contextmanager
    def options(
        self, service: ServiceClient, traits: BackendTraits, conda_env: str | None = None
    ) -> Iterator[BuildOptions]:
        """Yield the job options for this image. They are valid only within the context."""
        if _BASE_IMAGE_OPTION in traits.options and self.base != NO_IMAGE:
            base = self._native_options(conda_env)
        else:
            base = self._mapped_options(service, conda_env)
        # `pip` takes the URL of an index only from a requirements file.
        with NamedTemporaryFile("w", encoding="utf-8") as file:
            file.write("\n".join(self.packages))
            file.flush()
            yield {**base, "pip": f"-r {file.name}"}

    def _native_options(self, conda_env: str | None) -> BuildOptions:
        """Return the options for a backend that starts the image itself."""
        if conda_env:
            return {"option": {_BASE_IMAGE_OPTION: self.base}, "conda_env": conda_env}
        return {"image": self.base}

    def _mapped_options(self, service: ServiceClient, conda_env: str | None) -> BuildOptions:
        """Return the options for the image that the configuration maps this one to, if any."""
        names: dict[str, str] = service.configuration()["images"]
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
