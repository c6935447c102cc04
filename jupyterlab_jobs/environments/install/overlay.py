"""Puts packages on top of an existing interpreter or an image, which stays as it is."""

from __future__ import annotations

import platform
import shutil
from dataclasses import replace
from pathlib import Path

from jupyterlab_jobs.environments.cache import contains
from jupyterlab_jobs.environments.gpu.builds import Build
from jupyterlab_jobs.environments.gpu.targets import Target
from jupyterlab_jobs.environments.install.build_selector import BuildSelector, torch_options
from jupyterlab_jobs.environments.install.installer import Installer
from jupyterlab_jobs.environments.interpreter import Interpreter, probe_command
from jupyterlab_jobs.environments.probe import PLACEHOLDER
from jupyterlab_jobs.environments.runtime import Runtime
from jupyterlab_jobs.model.errors import JobsError
from jupyterlab_jobs.model.software import Software
from jupyterlab_jobs.storage.records import to_json

# The first major version of each that will do.
_NEEDS = {
    "cell": {"ipython": 8, "matplotlib-inline": 0, "cloudpickle": 3},
    "notebook": {"nbclient": 0, "ipykernel": 6},
    "lab": {"jupyterlab": 4},
}
# Beside our package, where it was sent to another machine.
VENDOR = Path(__file__).resolve().parents[3] / "vendor"


def layer(
    installer: Installer, software: Software, runtime: Runtime, base: Interpreter, target: Target
) -> Path | None:
    """A folder with just what the base lacks, or has in a version that will not do."""
    work = "lab" if software.runs_lab else "notebook" if software.runs_notebook else "cell"
    shell = _lacking(base, _NEEDS[work] if software.needs_jupyter else {})
    if not (shell or software.adds_packages):
        return None
    asked = to_json([shell, software.pip, software.pip_wheels])
    image = runtime.container and runtime.container.image

    def recipe(build: Build) -> list[object]:
        system = [platform.machine(), image, base.executable, base.version, base.packages]
        return [*system, asked, installer.sources(), build.lines, build.torch_index]

    def make(folder: Path) -> None:
        needs = f" A {work} needs {', '.join(shell)} there." if shell else ""
        try:
            uv = installer.uv
        except JobsError as error:
            raise JobsError(f"{base.executable} lacks packages.{needs} {error}") from None
        if runtime.container:
            runtime.container.show(uv, installer.wheels)
        # uv takes these for the packages themselves, so it keeps each one that will do.
        packages = folder / "packages"
        packages.mkdir()
        done = installer.run(runtime, [*probe_command(base.executable), str(packages)])
        if not done.code:
            options = [f"--python={base.executable}", f"--target={packages}"]
            options += torch_options(chosen.torch_index)
            wanted = [*shell, *installer.asked_for(software, folder), *chosen.lines.values()]
            done = installer.install(runtime, folder, options, requirements=wanted)
        if done.code:
            raise JobsError(
                f"Packages could not be added to {image or base.executable}: {done.complaint}"
                f"{needs} Check the names, and the backend's `index-url:` or `wheels:`."
            )
        for mark in list(packages.glob(f"*.dist-info/{PLACEHOLDER}")):
            shutil.rmtree(mark.parent)

    shelf, is_whole = installer.shelf, contains("packages")
    fitting = BuildSelector(
        installer, replace(software, packages=[]), base.version, target, base.packages
    )
    chosen = fitting.choose(lambda build: is_whole(shelf.place(recipe(build))))
    return shelf.get("the added packages", recipe(chosen), make, is_whole) / "packages"


def _lacking(base: Interpreter, needed: dict[str, int]) -> list[str]:
    versions = dict(base.packages)
    if (VENDOR / "cloudpickle").is_dir():
        versions.setdefault("cloudpickle", "3")
    return [
        f"{name}>={least}" if least else name
        for name, least in needed.items()
        if name not in versions or int(versions[name].partition(".")[0]) < least
    ]
