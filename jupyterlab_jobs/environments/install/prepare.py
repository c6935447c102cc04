"""Prepares the environment that a job and its backend ask for, and returns it as a `Runtime`."""

from __future__ import annotations

import os
import shutil
import sys
from collections.abc import Mapping
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from jupyterlab_jobs.environments.choice import EnvironmentChoice
from jupyterlab_jobs.environments.containers import Container
from jupyterlab_jobs.environments.context import SetupContext
from jupyterlab_jobs.environments.gpu.builds import framework_of
from jupyterlab_jobs.environments.gpu.targets import Target
from jupyterlab_jobs.environments.install import conda, overlay, venv
from jupyterlab_jobs.environments.install.build_selector import UnexpectedGpuError
from jupyterlab_jobs.environments.install.installer import Installer, names_asked_for, versions_in
from jupyterlab_jobs.environments.interpreter import Interpreter, probe_command
from jupyterlab_jobs.environments.runtime import Runtime
from jupyterlab_jobs.model.errors import JobsError
from jupyterlab_jobs.model.software import Role, Software, minor_version, public_version
from jupyterlab_jobs.model.text.units import format_list


def prepare(
    installer: Installer,
    software: Software,
    choice: EnvironmentChoice,
    container: Container | None,
    target: Target,
) -> Runtime:
    installer = installer.with_index(software.index)
    if choice.version:
        try:
            return _use_venv(installer, software, choice.version, target)
        except UnexpectedGpuError:
            if target.needs_gpu:
                raise
        installer.context.warn(
            f"It sees {target.gpu}, but runs with packages for the CPU, since no others could be "
            "fetched on its node. To use the GPU, ask for it with --gpus."
        )
        return _use_venv(installer, software, choice.version, replace(target, gpu=None))
    runtime = Runtime(container=container)
    python = choice.interpreter and os.path.expanduser(choice.interpreter)  # noqa: PTH111
    if container:
        assert choice.image
        container.pull(choice.image, installer.variables, installer.context, installer.cache)
        container.mount(installer.cache.root)
    elif choice.conda_env:
        runtime = conda.activate(choice.conda_env, installer.inherited, installer.context)
        python = f"{runtime.env['CONDA_PREFIX']}/bin/python"
    if software.python_version:
        where = choice.image or choice.conda_env or str(choice.interpreter)
        _use_existing(installer, software, runtime, python, where, target)
    return runtime


def python_with_s3fs(installer: Installer, job: Runtime) -> tuple[Runtime, str]:
    """Return a Python that has s3fs: the runner's, else the job's, else a new environment."""
    if find_spec("s3fs"):
        return Runtime(), sys.executable
    if job.python and not job.container:
        check = "import importlib.util as u; raise SystemExit(not u.find_spec('s3fs'))"
        if not installer.run(job, [job.python, "-c", check]).code:
            return job, job.python
    version = f"{sys.version_info.major}.{sys.version_info.minor}"
    tools = Software(pip=["s3fs>=2024.2"])
    folder, _ = venv.build_venv(installer, tools, version, Target(), what="the tools for S3")
    return Runtime(is_isolated=True), str(folder / "bin/python")


def _use_venv(installer: Installer, software: Software, version: str, target: Target) -> Runtime:
    _check_version(software, version, "the environment that was asked for")
    folder, built = venv.build_venv(installer, software, version, target, what="the environment")
    context = installer.context
    if builds := [f"{n} {v}" for n, v in built.packages.items() if framework_of(n)]:
        context.log(f"For {target.gpu or 'a job with no GPU'}, it has {', '.join(sorted(builds))}.")
    if built.left_out:
        context.log(f"These are optional, and could not be had: {', '.join(built.left_out)}.")
    present = [package for package in software.packages if package.name in built.packages]
    got = replace(software, packages=present)
    _report_differences(
        got, built.packages, "the job's environment", context, has_gpu=target.needs_gpu
    )
    runtime = Runtime(str(folder / "bin/python"), is_isolated=True)
    runtime.env["VIRTUAL_ENV"] = str(folder)
    runtime.put_first("PATH", str(folder / "bin"))
    return runtime


def _use_existing(
    installer: Installer,
    software: Software,
    runtime: Runtime,
    python: str | None,
    where: str,
    target: Target,
) -> None:
    try:
        base = _describe(installer, runtime, python, where)
    except JobsError:
        if python or software.needs_jupyter or software.adds_packages:
            raise
        return  # A command that only seemed to use Python may run in an image without one.
    _check_version(software, base.version, where)
    runtime.python = base.executable
    versions = dict(base.packages)
    # /usr/bin must not overtake what the site's setup put first.
    folder = str(Path(base.executable).parent)
    if folder not in ("/usr/bin", "/bin"):
        runtime.put_first("PATH", folder)
    if added := overlay.build_overlay(installer, software, runtime, base, target):
        runtime.overlay = str(added)
        runtime.put_first("PYTHONPATH", str(added))
        runtime.put_first("PATH", str(added / "bin"))
        versions |= versions_in(added)
    _report_differences(software, versions, where, installer.context, has_gpu=target.needs_gpu)


def _describe(
    installer: Installer, runtime: Runtime, python: str | None, where: str
) -> Interpreter:
    for name in [python] if python else ["python", "python3"]:
        if runtime.container or shutil.which(name, path=installer.inherited.get("PATH")):
            if not (done := installer.run(runtime, probe_command(name))).code:
                return Interpreter.from_probe(done.stdout)
            cause = done.error_text
        else:
            cause = f"There is no such program as {name}."
    raise JobsError(
        f"Python could not be started in {where}: {cause} Name one that is there with --python."
    )


def _check_version(software: Software, version: str, where: str) -> None:
    """Refuse another minor version for a cell, since pickled code can crash it."""
    if software.has_shell and minor_version(version) != software.python_version:
        raise JobsError(
            f"The notebook runs Python {software.python_version}, and {where} has Python "
            f"{minor_version(version)}. Variables cannot travel between them. Use the same on "
            f"both sides: --python {software.python_version} builds an environment with it."
        )


def _report_differences(
    software: Software,
    there: Mapping[str, str],
    where: str,
    context: SetupContext,
    *,
    has_gpu: bool,
) -> None:
    """Report versions that differ from the submitter's. Only those the job uses get a warning."""
    asked = names_asked_for(software)
    used: list[str] = []
    others: list[str] = []
    for package in software.packages:
        name, found = package.name, there.get(package.name)
        if name in asked or package.is_own or package.platform:
            continue
        if not found or public_version(found) != public_version(package.version):
            state = f"is {found}, not {package.version}" if found else "is missing"
            (used if package.role is Role.USED else others).append(f"{name} {state}")
        # Frameworks are left to the GPU check.
        if has_gpu and found and found.endswith("+cpu") and not framework_of(name):
            context.warn(f"{name} in {where} is {found}, which cannot use the job's GPU.")
    if used:
        context.warn(
            f"In {where}, {format_list(used, 8)}. To get the version that you have, add "
            "--pip NAME==VERSION."
        )
    if others:
        context.log(f"Of the packages that it may need indirectly, {', '.join(others)}.")
