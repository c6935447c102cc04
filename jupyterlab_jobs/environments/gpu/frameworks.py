"""Finds which of torch, JAX and TensorFlow a job computes with."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from jupyterlab_jobs.model.software import Software

if TYPE_CHECKING:
    from jupyterlab_jobs.environments.installed import InstalledPackages

FRAMEWORKS = ("torch", "jax", "tensorflow")
OTHER = "other"  # The job uses its GPU through something else too.
_KERAS = "keras"  # Its backend is chosen where the job runs.
# For libraries that declare no framework, and for images, whose packages are not installed here.
_BUILT_ON = {
    **{name: name for name in (*FRAMEWORKS, _KERAS)},
    **dict.fromkeys(("transformers", "diffusers", "lightning", "pytorch_lightning"), "torch"),
    **dict.fromkeys(("torchvision", "torchaudio", "accelerate", "timm", "torchrun"), "torch"),
    **dict.fromkeys(("flax", "optax", "equinox", "numpyro"), "jax"),
    **dict.fromkeys(("cupy", "cudf", "cuml", "cugraph", "pycuda", "tensorrt", "warp"), OTHER),
}
# These use a GPU only when they are told to.
_OPT_IN_LIBRARIES = {"xgboost", "lightgbm", "catboost", "onnxruntime", "llama_cpp", "faiss"}
_GPU_WORDS = {"cuda", "cuda:0", "gpu", "GPU", "gpu_hist", "CUDAExecutionProvider"}


def find_frameworks(
    software: Software, installed: InstalledPackages, strings: Collection[str], own: Collection[str]
) -> list[str]:
    """Find them at submission, from the job's imports, their dependencies and its `strings`."""
    modules = [name for name in software.imports if name.partition(".")[0] not in own]
    found = _named((*modules, *software.programs))
    pending = [each for owners in installed.owners(modules).values() for each in owners]
    pending += [each for each in installed if any(map(each.has_program, software.programs))]
    seen = set()
    while pending:
        if (each := pending.pop()).name in seen:
            continue
        seen.add(each.name)
        if each.name in FRAMEWORKS:
            found.add(each.name)
            continue
        needs = (need for need in each.requirements if "extra" not in str(need.marker))
        pending += filter(None, (installed.get(need.name) for need in needs))
    if _KERAS in found and (backends := set(FRAMEWORKS) & set(strings)):
        found = found - {_KERAS} | backends
    # Beside "cpu", "cuda" is more likely a choice of torch's device.
    opts_in = not _GPU_WORDS.isdisjoint(strings) and "cpu" not in strings
    if "numba.cuda" in modules or (
        opts_in and any(m.partition(".")[0] in _OPT_IN_LIBRARIES for m in modules)
    ):
        found.add(OTHER)
    return sorted(found)


def frameworks_of(software: Software, env: Mapping[str, str]) -> set[str]:
    """Return the frameworks where the job runs, whose variables choose the backend of Keras."""
    found = set(_named(software.imports) if software.frameworks is None else software.frameworks)
    return found - {_KERAS} | {_keras_backend(env)} if _KERAS in found else found


def _named(names: Iterable[str]) -> set[str]:
    tops = (name.partition(".")[0] for name in names)
    return {_BUILT_ON[top] for top in tops if top in _BUILT_ON}


def _keras_backend(env: Mapping[str, str]) -> str:
    backend = "tensorflow"
    with suppress(OSError, ValueError, AttributeError):
        folder = Path(env.get("KERAS_HOME") or Path(env.get("HOME", "/"), ".keras"))
        backend = json.loads((folder / "keras.json").read_text()).get("backend", backend)
    return env.get("KERAS_BACKEND") or backend
