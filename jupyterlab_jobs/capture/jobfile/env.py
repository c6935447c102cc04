"""The `env` section of a job file: variables, the image and Python."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, field

from jupyterlab_jobs.capture.inputs.paths import existing_path
from jupyterlab_jobs.capture.inputs.requirements import index_address
from jupyterlab_jobs.capture.jobfile import schema as keys
from jupyterlab_jobs.capture.jobfile.attachments import ImageSection
from jupyterlab_jobs.capture.jobfile.options import OptionCollector, section
from jupyterlab_jobs.config.yaml_file import YamlValue
from jupyterlab_jobs.model.errors import InputError, unknown
from jupyterlab_jobs.model.settings import Switch, one_of
from jupyterlab_jobs.model.software import PackageIndex, is_version, minor_version
from jupyterlab_jobs.secrets.patterns import looks_secret


@dataclass(frozen=True)
class PythonSection:
    """The settings in `env.python` for which there is no option."""

    index: PackageIndex = field(default_factory=PackageIndex)
    lists_packages: bool = False
    local_paths: list[str] = field(default_factory=list)
    root_paths: list[str] = field(default_factory=list)


def read_env(
    place: YamlValue, collector: OptionCollector
) -> tuple[PythonSection, ImageSection | None]:
    env = section(place, keys.ENV)
    if "vars" in env:
        _read_variables(env["vars"], collector)
    python, image = env.get("python"), None
    if "docker" in env and "image" not in collector.overrides:
        is_base = bool(python or collector.overrides.keys() & {"python", "conda_env"})
        image = _read_image(env["docker"], collector, is_base=is_base)
    if python and python.is_mapping:
        return _read_python(section(python, keys.PYTHON), collector), image
    if python and python.text().lower() != "auto":
        raise python.error(
            f"`env.python` is `auto` or a section, not {python.text()!r}. Write it like "
            "`python: {type: manual, version: 3.10, requirements-file: requirements.txt}`."
        )
    return PythonSection(), image


def _read_variables(place: YamlValue, collector: OptionCollector) -> None:
    seen, overridden = set(), collector.overridden_variables("env")
    for item in place.items():
        for name, value in item.mapping().items() if item.is_mapping else [(item.text(), None)]:
            if re.search(r"[=:\s]", name):
                raise (value or item).error("Write a variable as `NAME: value`, or as `NAME`.")
            if name in seen:
                raise (value or item).error(f"The variable {name} is given twice. Keep one.")
            seen.add(name)
            if value:
                collector.set_variable(name, value.verbatim())
            elif name not in overridden:
                _copy_variable(name, item, collector)


def _copy_variable(name: str, place: YamlValue, collector: OptionCollector) -> None:
    if name not in os.environ:
        raise place.error(f"{name} is not set here. Set it, or write `{name}: value`.")
    if looks_secret(name, os.environ[name]):
        collector.read("secret", place)
    else:
        collector.set_variable(name, os.environ[name])


def _read_image(place: YamlValue, collector: OptionCollector, *, is_base: bool) -> ImageSection:
    docker = section(place, keys.DOCKER) if place.is_mapping else {"image": place}
    if not (name := docker.pop("image", None)):
        raise place.error("`env.docker` needs the key `image`.")
    image = ImageSection(name.text(), place, docker, is_base)
    if not image.is_system_image:
        collector.read("image", name)
    return image


def _read_python(python: dict[str, YamlValue], collector: OptionCollector) -> PythonSection:
    if kind := python.get("type"):
        kind.parsed(lambda text: one_of("auto", "manual")(text.lower()))
    if version := python.get("version"):
        collector.read("python", version, minor := version.parsed(_minor_version))
        if minor != version.text():
            collector.notice(version, f"The job gets some release of Python {minor}.")
    if listing := python.get("requirements-file"):
        collector.read("pip", listing, f"-r {listing.parsed(existing_path)}")
    paths: dict[str, list[str]] = {"local-paths": [], "root-paths": []}
    for key, found in paths.items():
        for item in python[key].items() if key in python else ():
            found.append(item.parsed(existing_path))
            collector.read("input", item, found[-1])
    index = _read_index(python["pip"]) if "pip" in python else PackageIndex()
    return PythonSection(index, bool(listing), paths["local-paths"], paths["root-paths"])


def _minor_version(text: str) -> str:
    if not is_version(text):
        raise InputError(f"{text!r} is not a version of Python. Write one such as 3.10.")
    return minor_version(text)


def _read_index(place: YamlValue) -> PackageIndex:
    remedy = "Packages go in a `requirements-file`, or under `pip:` at the top level of the file."
    if not place.is_mapping:
        raise place.error(f"`env.python.pip` only says where packages come from. {remedy}")
    for key, value in place.mapping().items():
        if key not in keys.PIP["properties"]:
            raise value.error(f"{unknown('key', key, keys.PIP['properties'])} {remedy}")
    pip = section(place, keys.PIP)
    extra = pip["extra-index-urls"].items() if "extra-index-urls" in pip else []
    hosts = pip["trusted-hosts"].items() if "trusted-hosts" in pip else []
    return PackageIndex(
        pip["index-url"].parsed(index_address) if "index-url" in pip else None,
        [item.parsed(index_address) for item in extra],
        [item.text() for item in hosts],
        "no-deps" in pip and pip["no-deps"].typed(Switch),
    )
