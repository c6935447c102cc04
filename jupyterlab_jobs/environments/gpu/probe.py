"""Runs a small operation on each GPU with one framework, and prints the result as JSON.

It is passed with -c to the job's Python, which may be 3.7 or later.
"""

from __future__ import annotations

import json
import os
import signal
import sys
from importlib import import_module
from importlib.util import find_spec
from typing import Any

TIMEOUT_SECONDS = 600
_SIZE = 8


def _torch(torch: Any, facts: dict[str, Any]) -> list[float]:
    cuda = torch.version.cuda
    has_xpu = hasattr(torch, "xpu") and torch.xpu.is_available()
    facts.update(cuda=cuda, has_gpu_build=bool(cuda or torch.version.hip or has_xpu))
    kind = "xpu" if has_xpu else "cuda"
    # If there is none, trying the first gives the reason.
    devices = [f"{kind}:{n}" for n in range(max(1, getattr(torch, kind).device_count()))]
    squares = (torch.ones(_SIZE, _SIZE, device=device) for device in devices)
    return [float((square @ square).sum()) for square in squares]


def _jax(jax: Any, facts: dict[str, Any]) -> list[float]:
    import pkgutil

    plugins = find_spec("jax_plugins")
    folders = plugins.submodule_search_locations if plugins else []
    names = " ".join(module.name for module in pkgutil.iter_modules(folders or []))
    is_old_gpu_build = "cuda" in import_module("jaxlib").__version__
    facts.update(has_gpu_build=bool(names) or is_old_gpu_build)
    facts.update(cuda=next((major for major in ("12", "13") if f"cuda{major}" in names), None))
    devices = [device for device in jax.local_devices() if device.platform != "cpu"]
    ones = import_module("numpy").ones((_SIZE, _SIZE), "float32")
    squares = (jax.device_put(ones, device) for device in devices or jax.devices("gpu"))
    return [float((square @ square).sum()) for square in squares]


def _tensorflow(tensorflow: Any, facts: dict[str, Any]) -> list[float]:
    cuda = tensorflow.sysconfig.get_build_info().get("cuda_version")
    facts.update(cuda=cuda, has_gpu_build=bool(tensorflow.test.is_built_with_gpu_support()))
    tensorflow.config.set_soft_device_placement(False)
    sums = []
    for device in tensorflow.config.list_logical_devices("GPU"):
        with tensorflow.device(device.name):
            square = tensorflow.ones((_SIZE, _SIZE))
            sums.append(float(tensorflow.reduce_sum(square @ square)))
    return sums


def _probe(name: str) -> dict[str, Any]:
    facts: dict[str, Any] = {}
    if not find_spec(name):
        return {"is_conclusive": False}
    try:
        module = import_module(name)
        facts["version"] = str(module.__version__)
        sums = {"torch": _torch, "jax": _jax, "tensorflow": _tensorflow}[name](module, facts)
    except AttributeError as error:  # A version that this script does not know proves nothing.
        return {"is_conclusive": False, "error": repr(error)}
    except Exception as error:
        return {**facts, "error": f"{type(error).__name__}: {error}"}
    if set(sums) != {_SIZE**3}:
        facts["error"] = "It computes a wrong result." if sums else "It finds no GPU."
    return facts


if __name__ == "__main__":
    sys.path[:] = filter(None, sys.path)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(TIMEOUT_SECONDS)
    # Each would take most of the GPU's memory.
    os.environ.update(XLA_PYTHON_CLIENT_PREALLOCATE="false", TF_FORCE_GPU_ALLOW_GROWTH="true")
    os.environ["TF_CPP_MIN_LOG_LEVEL"] = "0"
    print(f"\n{json.dumps(_probe(sys.argv[1]))}", flush=True)
    os._exit(0)
