"""Decides which builds of torch, JAX and TensorFlow suit a GPU. It does no I/O."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from jupyterlab_jobs.environments.gpu.devices import GpuModel
from jupyterlab_jobs.model.software import Package, Role, public_version

# These must all be of one build.
TORCH_FAMILY = ("torch", "torchvision", "torchaudio")
# TensorFlow's package names. On Linux, the first is the one with GPU support.
TENSORFLOWS = ("tensorflow", "tensorflow-cpu", "tensorflow-macos", "tensorflow-aarch64")
_JAX_PLUGIN = re.compile(r"jax-(cuda\d+|rocm\d*)-(plugin|pjrt)")
# These belong to one build of a framework, so they are left to its own requirements.
GPU_LIBRARY = re.compile(r"nvidia-.*|cuda-.*|(pytorch-)?triton(-.*)?")


class _Release(NamedTuple):
    """The builds that were published for one release of torch."""

    pypi: str  # the CUDA version of PyPI's wheel, which has no label
    cuda: str  # the labels of its builds, the best first
    rocm: str


# From PyTorch's RELEASE.md. A later release is taken to be like the last.
_TORCH = {
    (2, 0): _Release("cu117", "cu118 cu117", "rocm5.4.2"),
    (2, 1): _Release("cu121", "cu121 cu118", "rocm5.6"),
    (2, 2): _Release("cu121", "cu121 cu118", "rocm5.7"),
    (2, 3): _Release("cu121", "cu121 cu118", "rocm6.0"),
    (2, 4): _Release("cu121", "cu124 cu121 cu118", "rocm6.1"),
    (2, 5): _Release("cu124", "cu124 cu121 cu118", "rocm6.2"),
    (2, 6): _Release("cu124", "cu126 cu124 cu118", "rocm6.2.4"),
    (2, 7): _Release("cu126", "cu128 cu126 cu118", "rocm6.3"),
    (2, 8): _Release("cu128", "cu128 cu126 cu129", "rocm6.4"),
    (2, 9): _Release("cu128", "cu130 cu128 cu126", "rocm6.4"),
    (2, 10): _Release("cu128", "cu130 cu128 cu126", "rocm7.1"),
    (2, 11): _Release("cu130", "cu130 cu128 cu126", "rocm7.2"),
    (2, 12): _Release("cu130", "cu130 cu126 cu132", "rocm7.2"),
    (2, 13): _Release("cu130", "cu130 cu126 cu132 cu129", "rocm7.2"),
    (2, 14): _Release("cu132", "cu130 cu126 cu132", "rocm7.2 rocm7.14"),
    (2, 15): _Release("cu132", "cu132 cu130", "rocm7.2 rocm7.14"),
}
# By CUDA's major version. Any driver of that series runs all its minor versions.
_MIN_DRIVER = {11: 450, 12: 525, 13: 580}
_MIN_CAPABILITY = {11: 37, 12: 50, 13: 75}
# Assumed for a GPU that is not known yet. The builds for it run on the widest range.
_DEFAULT_GPU = GpuModel(capability=70, driver=525)
_DEFAULT_GPU_ON_ARM = GpuModel(capability=90, driver=525)


@dataclass(frozen=True)
class Build:
    """One choice of framework builds: requirement lines that replace the pins of the same names."""

    lines: dict[str, str] = field(default_factory=dict)
    torch_index: str | None = None  # which of PyTorch's own indexes they need
    drops_torch: bool = False
    suits: bool = field(default=False, compare=False)  # It is expected to run on the GPU.

    def displaces(self, package: Package, *, has_gpu: bool) -> bool:
        """Whether a pinned package belongs to another build, and so must be dropped."""
        name = package.name
        if name in TENSORFLOWS[1:]:
            return "tensorflow" in self.lines
        if package.role is Role.USED:
            return False
        if name in TORCH_FAMILY:
            return self.drops_torch and package.role is Role.OPTIONAL
        if _JAX_PLUGIN.fullmatch(name):
            return not has_gpu or any(map(_JAX_PLUGIN.fullmatch, self.lines))
        is_replaceable = package.role is Role.INDIRECT or self.lines or not has_gpu
        return bool(is_replaceable and GPU_LIBRARY.fullmatch(name))


class _Torch(NamedTuple):
    """One way to install torch."""

    lines: dict[str, str]
    cuda: int | None = None  # its major version
    torch_index: str | None = None
    suits: bool = True


def builds_for(
    versions: Mapping[str, str],
    gpu: GpuModel | None,
    *,
    used: Collection[str],
    machine: str = "x86_64",
    may_use_torch_index: bool = True,
) -> list[Build]:
    """Return the builds to try on Linux, best first. `gpu` is None for a job without one.

    `versions` has the packages whose builds are to be chosen. JAX and TensorFlow get their GPU
    libraries only if they are `used`.
    """
    if gpu and not gpu.is_amd:
        common = _DEFAULT_GPU if machine == "x86_64" else _DEFAULT_GPU_ON_ARM
        driver = gpu.driver or (580 if (gpu.capability or 0) >= 100 else common.driver)
        gpu = GpuModel(gpu.name, gpu.capability or common.capability, driver)
    others = {
        name: version
        for name, version in versions.items()
        if gpu and name not in TORCH_FAMILY and framework_of(name) in used
    }
    macs = versions.get("tensorflow-macos")
    renamed = {"tensorflow": f"tensorflow=={macs}"} if macs else {}
    complete: list[Build] = []
    partial: list[Build] = []  # These give only torch its GPU libraries.
    for torch in _torch_candidates(versions, gpu, machine, may_use_torch_index):
        lines = renamed | torch.lines
        additions = (
            list(_gpu_library_candidates(others, gpu, torch.cuda)) if gpu and others else [{}]
        )
        complete += (
            Build(lines | added, torch.torch_index, suits=torch.suits) for added in additions
        )
        partial.append(Build(lines, torch.torch_index))
    if gpu and "torch" in versions and "torch" not in used:
        # If an optional torch conflicts with their CUDA, JAX and TensorFlow go without it.
        alone = _gpu_library_candidates(others, gpu, None) if others else ()
        complete += (Build(renamed | added, suits=True, drops_torch=True) for added in alone)
    found: list[Build] = []
    for build in (*sorted(complete, key=lambda each: not each.suits), *partial):
        if build.lines and build not in found:
            found.append(build)
    return found


def framework_of(name: str) -> str | None:
    """Return the framework of a package whose build can be chosen, or None."""
    if name in TORCH_FAMILY:
        return "torch"
    return "tensorflow" if name in TENSORFLOWS else "jax" if name == "jaxlib" else None


def torch_labels(version: str, gpu: GpuModel, machine: str = "x86_64") -> list[str]:
    """Return the published builds of a torch release that can use a GPU, best first."""
    if not (release := _release(version)):
        return []
    if gpu.is_amd:
        return release.rocm.split()
    return [label for label in release.cuda.split() if _torch_runs(label, version, gpu, machine)]


def newest_torch(gpu: GpuModel, machine: str = "x86_64") -> str | None:
    """Return the last minor version of torch with a build that can use a GPU."""
    versions = (f"{major}.{minor}" for major, minor in reversed(_TORCH))
    return next((each for each in versions if torch_labels(each, gpu, machine)), None)


def cuda_runs(major: int, gpu: GpuModel) -> bool:
    """Whether the driver and the GPU can run a major version of CUDA, as far as is known."""
    capability, driver = gpu.capability or 80, gpu.driver or max(_MIN_DRIVER.values())
    return (
        driver >= _MIN_DRIVER[major]
        and capability >= _MIN_CAPABILITY[major]
        and (major > 11 or capability < 100)
    )


def _torch_candidates(
    versions: Mapping[str, str], gpu: GpuModel | None, machine: str, may_use_torch_index: bool
) -> Iterator[_Torch]:
    if not (release := _release(version := versions.get("torch", ""))):
        yield _Torch({})
        return
    own = version.partition("+")[2]
    labels = torch_labels(version, gpu, machine) if gpu else ["cpu"]
    # Before 2.11, PyPI's wheels for ARM had no CUDA.
    has_cuda = machine == "x86_64" or _numbers(version) >= (2, 11)
    pypi_suits = not gpu or (has_cuda and release.pypi in labels)
    # Beside labelled wheels, a bare version would mean the label that sorts last.
    others = "".join(f",!={{0}}+{label}" for label in f"cpu {release.cuda} {release.rocm}".split())
    pypi = _Torch(
        _torch_lines(versions, f"=={{0}}{others}"), _major(release.pypi), suits=pypi_suits
    )
    if gpu and pypi_suits and own not in labels:
        yield pypi
    for label in sorted(labels, key=lambda label: label != own):
        lines = _torch_lines(versions, f"=={{0}}+{label}")
        yield _Torch(lines, _major(label))
        if may_use_torch_index:
            yield _Torch(lines, _major(label), label)
    yield pypi  # It may be a site's own build, or suit a GPU that is not known yet.


def _torch_lines(versions: Mapping[str, str], specifier: str) -> dict[str, str]:
    """Return requirements for the torch family. In `specifier`, {0} is a package's version."""
    family = (name for name in TORCH_FAMILY if name in versions)
    return {name: name + specifier.format(public_version(versions[name])) for name in family}


def _gpu_library_candidates(
    versions: Mapping[str, str], gpu: GpuModel, torch_cuda: int | None
) -> Iterator[dict[str, str]]:
    """Yield the ways to give JAX and TensorFlow their GPU libraries."""
    public = {framework_of(name): public_version(version) for name, version in versions.items()}
    jax, tensorflow = public.get("jax"), public.get("tensorflow")
    if gpu.is_amd:  # AMD's TensorFlow is another package, with versions of its own.
        if jax:
            yield {"jax-rocm7-plugin": f"jax-rocm7-plugin=={jax}.*"}
        return
    # The libraries of two major versions would overwrite one another's files.
    for major in [torch_cuda] if torch_cuda else [12, 13]:
        if major < 12 or not cuda_runs(major, gpu) or (tensorflow and major != 12):
            continue
        lines = {}
        if jax:
            plugin = f"jax-cuda{major}-plugin"
            lines[plugin] = f"{plugin}[with-cuda]=={jax}"
        if tensorflow:
            lines["tensorflow"] = f"tensorflow[and-cuda]=={tensorflow}"
        yield lines


def _torch_runs(label: str, version: str, gpu: GpuModel, machine: str) -> bool:
    cuda, capability = int(label[2:]), gpu.capability
    if not cuda_runs(cuda // 10, gpu):
        return False
    if not capability:
        return True
    if cuda < 128:
        return (50 if machine == "x86_64" else 80) <= capability < (90 if cuda == 117 else 100)
    has_volta = cuda < 130 and (2, 8) <= _numbers(version) <= (2, 10)
    return capability >= (70 if has_volta else 75)


def _release(version: str) -> _Release | None:
    """Look up a torch version. None if PyTorch's indexes lack it, as with a nightly build."""
    if not re.fullmatch(r"\d+\.\d+(\.\d+)?", public_version(version)):
        return None
    return _TORCH.get(min(_numbers(version), max(_TORCH)))


def _numbers(version: str) -> tuple[int, int]:
    major, minor, *_ = re.split(r"[.+]", version)
    return int(major), int(minor)


def _major(label: str) -> int | None:
    return int(label[2:]) // 10 if label.startswith("cu") else None
