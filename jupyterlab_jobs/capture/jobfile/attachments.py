"""The data and the image that a job file names. What they are depends on where it runs."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass

from jupyterlab_jobs.capture.jobfile.options import Gathered
from jupyterlab_jobs.config.yaml_file import YamlValue
from jupyterlab_jobs.model.job import ResolvedPlacement
from jupyterlab_jobs.model.spec import DATA_FOLDER, PROJECT_DISK, PROJECT_HOME

_ID = re.compile(r"[0-9a-z]{20}")
_BASE_IMAGE = "base-image"


@dataclass(frozen=True)
class Data:
    key: str
    name: str
    variables: list[str]
    place: YamlValue

    @property
    def link(self) -> str:
        return f"{DATA_FOLDER}/{self.name}"


@dataclass(frozen=True)
class Image:
    name: str
    place: YamlValue
    sign_in: dict[str, YamlValue]  # `username` and `password`
    is_base: bool  # `env.python` is to be built in it

    @property
    def is_the_systems(self) -> bool:
        return self.name.startswith("system-") and not self.place.is_mapping


class Held:
    """A backend attaches what it holds itself. For the rest, `gathered` gets further options."""

    def __init__(
        self, grant: ResolvedPlacement, configured: Mapping[str, str], gathered: Gathered
    ) -> None:
        self.attached: dict[str, str] = {}
        self._attaches = grant.attaches
        self._configured = configured
        self._gathered = gathered

    def path_of(self, data: Data) -> str:
        """Where the job finds it."""
        if data.key == "flags" and PROJECT_DISK in self._attaches:
            self.attached[PROJECT_DISK] = "true"
            return data.link
        if data.key in self._attaches and _ID.fullmatch(data.name):
            self.attached[data.key] = f"{self.attached.get(data.key, '')},{data.name}".lstrip(",")
            return data.link
        path = self._from_configuration(data)
        if data.key == "flags":
            self._gathered.set_variable(PROJECT_HOME, path)
        return path

    def takes_as_base(self, image: Image) -> bool:
        """Whether the image is only the system, and the job's Python is built as usual."""
        if _BASE_IMAGE not in self._attaches:
            self._do_without(image)
            return False
        if user := image.sign_in.get("username"):
            self.attached["registry-user"] = user.text()
        if password := image.sign_in.get("password"):
            if not (password.is_mapping and password.mapping(["secret-id"])):
                raise password.error(
                    "A password would be stored with the job. Make it a secret of the project, "
                    "and write `password: {secret-id: NAME}`."
                )
            self.attached["registry-secret"] = password.mapping()["secret-id"].text()
        if is_base := image.is_base or image.is_the_systems:
            self.attached[_BASE_IMAGE] = image.name
        return is_base

    def _do_without(self, image: Image) -> None:
        place = image.place
        if image.sign_in:  # A pull that needs them fails before the job runs.
            names = " and ".join(f"`env.docker.{key}`" for key in image.sign_in)
            remedy = "If the registry is private, sign in to it where the job runs."
            self._gathered.notice(place, f"{names} cannot be used. {remedy}")
        elif image.is_the_systems:
            instead = "The job runs in the backend's usual surroundings."
            self._gathered.notice(place, f"`env.docker` names DataSphere's own image. {instead}")
        elif _ID.fullmatch(image.name) and not place.is_mapping:
            raise place.error(
                "`env.docker` is the id of an image that only DataSphere has. Push it to a "
                "registry and write `docker: {image: REF}`, or give --image REF."
            )

    def _from_configuration(self, data: Data) -> str:
        key, name, place, link = data.key, data.name, data.place, data.link
        if not (there := self._configured.get(name)):
            known = f" It has: {', '.join(self._configured)}." if self._configured else ""
            by_id = " Or give its id, of 20 letters and digits." * (key in self._attaches)
            raise place.error(
                f"`{key}` needs {name!r}. Say where that is in jupyter_jobs.yaml, as "
                f"`data: {{{name}: PATH or s3://URL}}`.{known}{by_id}"
            )
        if "://" not in there:
            self._gathered.read("mount", place, f"{link}={there}")
            return there if there.startswith("/") else link
        self._gathered.read("input", place, f"{link}/={there}")
        if key != "datasets":
            self._gathered.notice(
                place,
                f"`{key}`: {there} is copied to {link}, not mounted. What the job writes there "
                "comes back here, and does not go to the bucket.",
            )
        return link
