"""From the modules and programs that a job uses to the packages that give them, with versions."""

from __future__ import annotations

import re
import sys
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace

from packaging.requirements import Requirement

from jupyterlab_jobs.blobs import BlobStore
from jupyterlab_jobs.environments.builds import GPU_LIBRARY
from jupyterlab_jobs.environments.frameworks import find_frameworks
from jupyterlab_jobs.environments.installed import Distribution, Installed
from jupyterlab_jobs.environments.interpreter import Interpreter, describe
from jupyterlab_jobs.environments.repacking import is_pure, repack
from jupyterlab_jobs.model.software import (
    PYTHON_PROGRAM,
    Package,
    Role,
    Software,
    canonical,
    minor_version,
)
from jupyterlab_jobs.model.spec import JobSpec

_US = "jupyterlab-jobs"
_SHELL = ("ipython", "matplotlib-inline", "cloudpickle")
_STRENGTH = (Role.INDIRECT, Role.OPTIONAL, Role.USED, Role.SHELL)
_LINUX = {"sys_platform": "linux", "platform_system": "Linux", "platform_machine": "x86_64"}
_FOR_DEVELOPERS = re.compile(
    r"(.*-)?(dev|devel|develop|development|tests?|testing|docs?|documentation|lint|linting|typing"
    r"|types|mypy|check|checks|quality|style|build|release|benchmarks?|examples?|tutorials?|ci"
    r"|cover|coverage|maintenance|install)(-.*)?"
)
_EVERYTHING = ("all", "full", "complete")
# What these load on demand without saying so in their metadata.
_UNDECLARED = {
    "torch": ("numpy",),
    "keras": ("tensorflow", "jax", "torch"),
    "scikit-learn": ("pandas", "matplotlib"),
    "nbclient": ("ipykernel",),
    "nbconvert": ("ipykernel",),
}


@dataclass(frozen=True)
class Pinned:
    software: Software
    notices: list[str]


def pin(
    software: Software,
    python: Interpreter,
    store: BlobStore,
    *,
    is_cell: bool,
    own: Collection[str] = (),
    plugins: Iterable[str] = (),
) -> Pinned:
    """`own` names the user's modules, which travel as source. `plugins` may be imported too."""
    installed = Installed(python.path)
    pins = _Pins(installed, python.version, store, own)
    unowned = set()
    for module, owners in installed.owners(software.imports).items():
        top = module.partition(".")[0]
        for owner in owners:
            if owner.source_folders or top not in own:
                pins.add(owner, Role.USED, f"imported as {top}")
        if not owners and top not in own and installed.has_loose_module(top):
            unowned.add(top)
    for program in software.programs:
        for owner in (each for each in installed if each.has_program(program)):
            pins.add(owner, Role.USED, f"gives the command {program}")
    roots = [name for name, package in pins.packages.items() if package.role is Role.USED]
    if is_cell:
        pins.add_named(_SHELL, Role.SHELL, "runs the cell")
        pins.add_named(["blake3"], Role.OPTIONAL, "stores variables faster")
    for module, owners in installed.owners(plugins).items():
        pins.add_named([owner.name for owner in owners], Role.OPTIONAL, f"gives {module}")
    for name in roots:
        pins.add_on_demand(name)
    pins.close()

    if software.frameworks is None:  # It asks for no GPU, but may see one.
        software = replace(software, frameworks=find_frameworks(software, installed, (), own))
    uses_python = (
        is_cell
        or roots
        or software.adds_packages
        or software.python
        or any(map(PYTHON_PROGRAM.fullmatch, software.programs))
    )
    pinned = replace(
        software,
        is_pinned=True,
        python_version=minor_version(python.version) if uses_python else None,
        packages=sorted(pins.packages.values(), key=lambda package: package.name),
    )
    notices = [
        f"{top} is installed here by no package that could be pinned, so the job may lack it. "
        "Name its package with --pip, or move it beside your code."
        for top in sorted(unowned)
    ]
    return Pinned(pinned, notices)


def pinned_for_elsewhere(spec: JobSpec, store: BlobStore) -> JobSpec:
    """Pins a job that was submitted to run here, from what its interpreter has now."""
    software = spec.software
    if software.is_pinned:
        return spec
    python = describe(software.interpreter or (spec.cell.python if spec.cell else sys.executable))
    own: list[str] = []
    if spec.cell:  # Its editable installs were frozen when it was submitted.
        python = replace(python, path=[entry.path for entry in spec.cell.import_paths])
        owners = Installed(python.path).owners(software.imports)
        own = [name for name, found in owners.items() if any(f.source_folders for f in found)]
    pinned = pin(software, python, store, is_cell=bool(spec.cell), own=own)
    return replace(spec, software=pinned.software)


class _Pins:
    def __init__(
        self, installed: Installed, version: str, store: BlobStore, own: Collection[str]
    ) -> None:
        self._own = own
        self._installed = installed
        self._store = store
        self._here = {"python_full_version": version, "python_version": minor_version(version)}
        self._pending: list[tuple[Distribution, str]] = []
        self.packages: dict[str, Package] = {}

    def add(self, found: Distribution, role: Role, why: str, platform: str | None = None) -> None:
        if found.name == _US:
            return
        known = self.packages.get(found.name)
        if not known:
            self.packages[found.name] = self._package(found, role, why, platform)
        elif known.platform and not platform:
            self.packages[found.name] = replace(known, platform=None)
        elif _STRENGTH.index(role) > _STRENGTH.index(known.role):
            self.packages[found.name] = replace(known, role=role, why=why)
        else:
            return
        self._pending.append((found, ""))
        self.add_named(_UNDECLARED.get(found.name, ()), Role.OPTIONAL, f"{found.name} may load it")

    def add_named(self, names: Iterable[str], role: Role, why: str) -> None:
        for found in filter(None, map(self._installed.get, names)):
            self.add(found, role, why)

    def add_on_demand(self, name: str) -> None:
        """Adds what a package's extras name, but for those that only its developers use."""
        found = self._installed.get(name)
        assert found
        groups: dict[str, set[str]] = {"use": set(), "all": set(), "development": set()}
        extras: dict[str, set[str]] = defaultdict(set)
        for need in found.requirements:
            for extra in re.findall(r'extra == "([^"]+)"', str(need.marker)):
                group = "development" if _FOR_DEVELOPERS.fullmatch(canonical(extra)) else "use"
                if self._holds(need, extra, {}) or self._holds(need, extra, _LINUX):
                    groups["all" if extra in _EVERYTHING else group].add(canonical(need.name))
                    extras[canonical(need.name)] |= need.extras if group == "use" else set()
        wanted = sorted((groups["use"] | (groups["all"] - groups["development"])) - {name})
        for each in filter(None, map(self._installed.get, wanted)):
            self.add(each, Role.OPTIONAL, f"{name} may load it")
            if each.name != _US:
                self._add_extras(each, {e for e in extras[each.name] if self._has_extra(each, e)})

    def close(self) -> None:
        """Add all that the packages depend on, here or on Linux."""
        while self._pending:
            parent, extra = self._pending.pop(0)
            for need in parent.requirements:
                on_linux, found = self._holds(need, extra, _LINUX), self._installed.get(need.name)
                if not (found and (on_linux or self._holds(need, extra, {}))) or found.name == _US:
                    continue
                if "+" in parent.version and GPU_LIBRARY.fullmatch(found.name):
                    continue
                platform = self.packages[parent.name].platform if on_linux else sys.platform
                self.add(found, Role.INDIRECT, f"needed by {parent.name}", platform)
                self._add_extras(found, need.extras)

    def _add_extras(self, found: Distribution, extras: set[str]) -> None:
        known = self.packages[found.name]
        if fresh := sorted(extras - set(known.extras)):
            self.packages[found.name] = replace(known, extras=[*known.extras, *fresh])
            self._pending += [(found, each) for each in fresh]

    def _has_extra(self, found: Distribution, extra: str) -> bool:
        """Whether all that it names is installed."""
        needs = [n for n in found.requirements if self._holds(n, extra, {})]
        return all(self._installed.get(need.name) for need in needs)

    def _holds(self, need: Requirement, extra: str, system: dict[str, str]) -> bool:
        if not need.marker:
            return not extra
        try:
            return need.marker.evaluate({**self._here, **system, "extra": extra})
        except ValueError:  # It compares something that is no version.
            return False

    def _package(self, found: Distribution, role: Role, why: str, platform: str | None) -> Package:
        package = Package(found.name, found.version, role, why, platform=platform)
        package = replace(package, is_from_conda=found.is_from_conda)
        origin = found.origin
        if not (origin or found.source_folders):
            return package
        if found.source_folders or is_pure(found) or origin["url"].startswith("file:"):
            is_own = bool(found.source_folders) and any(found.holds([name]) for name in self._own)
            wheel = repack(found, self._store, has_travelled=is_own)
            return replace(package, wheel=wheel, is_own=is_own)
        url, vcs = origin["url"], origin.get("vcs_info")
        url = f"{vcs['vcs']}+{url}@{vcs['commit_id']}" if vcs else url
        inside = origin.get("subdirectory")
        return replace(package, url=f"{url}#subdirectory={inside}" if inside else url)
