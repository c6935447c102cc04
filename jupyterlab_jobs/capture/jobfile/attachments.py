"""The datasets and the image that a job file names. Their meaning depends on the backend."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass

from jupyterlab_jobs.capture.jobfile.options import OptionCollector
from jupyterlab_jobs.config.yaml_file import YamlValue
from jupyterlab_jobs.model.job import ResolvedPlacement
from jupyterlab_jobs.model.spec import DATA_FOLDER, PROJECT_DISK, PROJECT_HOME

_ID = re.compile(r"[0-9a-z]{20}")
_BASE_IMAGE = "base-image"


@dataclass(frozen=True)
class NamedData:
    """A dataset, an S3 mount or the project's disk, with the variables that hold its path."""

    key: str
    name: str
    variables: list[str]
    place: YamlValue

    @property
    def link(self) -> str:
        return f"{DATA_FOLDER}/{self.name}"


@dataclass(frozen=True)
class ImageSection:
    """What `env.docker` says."""

    name: str
    place: YamlValue
    credentials: dict[str, YamlValue]  # `username` and `password`
    is_base: bool  # `env.python` is to be built in it

    @property
    def is_system_image(self) -> bool:
        return self.name.startswith("system-") and not self.place.is_mapping


class Attachments:
    """Lists the data and images that the backend can attach, and turns the rest into options."""

    def __init__(
        self, target: ResolvedPlacement, configured: Mapping[str, str], collector: OptionCollector
    ) -> None:
        self.attached: dict[str, str] = {}
        self._attaches = target.attaches
        self._configured = configured
        self._collector = collector

    def path_of(self, data: NamedData) -> str:
        """Make `data` available to the job, and return its path there."""
        if data.key == "flags" and PROJECT_DISK in self._attaches:
            self.attached[PROJECT_DISK] = "true"
            return data.link
        if data.key in self._attaches and _ID.fullmatch(data.name):
            self.attached[data.key] = f"{self.attached.get(data.key, '')},{data.name}".lstrip(",")
            return data.link
        path = self._from_configuration(data)
        if data.key == "flags":
            self._collector.set_variable(PROJECT_HOME, path)
        return path

    def attach_image(self, image: ImageSection) -> bool:
        """Return whether the backend takes `image` as a base, on which Python is built as usual."""
        if _BASE_IMAGE not in self._attaches:
            self._warn_unsupported(image)
            return False
        if user := image.credentials.get("username"):
            self.attached["registry-user"] = user.text()
        if password := image.credentials.get("password"):
            if not (password.is_mapping and password.mapping(["secret-id"])):
                raise password.error(
                    "A password would be stored with the job. Make it a secret of the project, "
                    "and write `password: {secret-id: NAME}`."
                )
            self.attached["registry-secret"] = password.mapping()["secret-id"].text()
        if is_base := image.is_base or image.is_system_image:
            self.attached[_BASE_IMAGE] = image.name
        return is_base

    def _warn_unsupported(self, image: ImageSection) -> None:
        place = image.place
        if image.credentials:  # A pull that needs them fails before the job runs.
            names = " and ".join(f"`env.docker.{key}`" for key in image.credentials)
            remedy = "If the registry is private, sign in to it where the job runs."
            self._collector.notice(place, f"{names} cannot be used. {remedy}")
        elif image.is_system_image:
            instead = "The job runs in the backend's usual surroundings."
            self._collector.notice(place, f"`env.docker` names DataSphere's own image. {instead}")
        elif _ID.fullmatch(image.name) and not place.is_mapping:
            raise place.error(
                "`env.docker` is the id of an image that only DataSphere has. Push it to a "
                "registry and write `docker: {image: REF}`, or give --image REF."
            )

    def _from_configuration(self, data: NamedData) -> str:
        key, name, place, link = data.key, data.name, data.place, data.link
        if not (there := self._configured.get(name)):
            known = f" It has: {', '.join(self._configured)}." if self._configured else ""
            by_id = " Or give its id, of 20 letters and digits." * (key in self._attaches)
            raise place.error(
                f"`{key}` needs {name!r}. Say where that is in jupyter_jobs.yaml, as "
                f"`data: {{{name}: PATH or s3://URL}}`.{known}{by_id}"
            )
        if "://" not in there:
            self._collector.read("mount", place, f"{link}={there}")
            return there if there.startswith("/") else link
        self._collector.read("input", place, f"{link}/={there}")
        if key != "datasets":
            self._collector.notice(
                place,
                f"`{key}`: {there} is copied to {link}, not mounted. What the job writes there "
                "comes back here, and does not go to the bucket.",
            )
        return link
