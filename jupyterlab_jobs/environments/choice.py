"""Which Python a job gets, given its own options and its backend's."""

from __future__ import annotations

from typing import NamedTuple

from jupyterlab_jobs.model.software import Site, Software, is_version
from jupyterlab_jobs.model.spec import JobSpec


class Choice(NamedTuple):
    """With none of these, the job runs in what its runner finds around it."""

    image: str | None = None
    conda_env: str | None = None
    interpreter: str | None = None  # an existing one, which is in the image if there is one
    version: str | None = None  # of the Python for an environment built from the pins


def choose(software: Software, site: Site, *, is_remote: bool) -> Choice:
    source = software if software.names_a_base else site
    python = source.python
    if source.image:
        return Choice(image=source.image, interpreter=None if is_version(python) else python)
    if source is site and not (software.python_version or software.adds_packages):
        return Choice()
    if source.conda_env:
        return Choice(conda_env=source.conda_env)
    if python:
        return Choice(version=python) if is_version(python) else Choice(interpreter=python)
    if is_remote:
        return Choice(version=software.python_version)
    return Choice(interpreter=software.interpreter if software.adds_packages else None)


def needs_uv(spec: JobSpec, site: Site) -> bool:
    """Whether a job on another machine may have to install anything."""
    software = spec.software
    choice = choose(software, site, is_remote=True)
    return bool(
        choice.version
        or software.adds_packages
        or (choice.image and software.needs_jupyter)
        or spec.downloads
        or spec.uploads
    )


def needs_building(spec: JobSpec, site: Site) -> bool:
    """Whether `runner build` may have work to do."""
    return needs_uv(spec, site) or bool(choose(spec.software, site, is_remote=True).image)
