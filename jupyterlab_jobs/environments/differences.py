"""Says where the packages that a job got are not those that it was submitted with."""

from __future__ import annotations

from collections.abc import Mapping

from jupyterlab_jobs.environments.builds import framework_of
from jupyterlab_jobs.environments.errands import Errands
from jupyterlab_jobs.environments.installer import names_asked_for
from jupyterlab_jobs.model.software import Role, Software
from jupyterlab_jobs.model.units import listed


def report_differences(
    software: Software, there: Mapping[str, str], where: str, errands: Errands, *, has_gpu: bool
) -> None:
    """Only what the job's own code uses is worth a warning. The rest goes to the log."""
    asked = names_asked_for(software)
    used: list[str] = []
    others: list[str] = []
    for package in software.packages:
        name, found = package.name, there.get(package.name)
        if name in asked or package.is_own or package.platform:
            continue
        if not found or _public(found) != _public(package.version):
            state = f"is {found}, not {package.version}" if found else "is missing"
            (used if package.role is Role.USED else others).append(f"{name} {state}")
        # A framework is tried on the card itself.
        if has_gpu and found and found.endswith("+cpu") and not framework_of(name):
            errands.warn(f"{name} in {where} is {found}, which cannot use the job's GPU.")
    if used:
        errands.warn(
            f"In {where}, {listed(used, 8)}. To get the version that you have, add "
            "--pip NAME==VERSION."
        )
    if others:
        errands.say(f"Of the packages that it may need indirectly, {', '.join(others)}.")


def _public(version: str) -> str:
    return version.partition("+")[0]
