"""Wheels of a few of the tests' packages, for building environments with no network."""

import hashlib
import subprocess
import sys
from importlib import metadata

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from .programs import PYTHON_NAME, MissingProgram, link_or_copy, made_once, ray_python

PACKAGES = [
    "blake3", "cloudpickle", "ipykernel", "ipython", "matplotlib", "matplotlib-inline", "numpy",
    "openpyxl", "pandas", "s3fs", "scikit-learn", "tqdm",
]  # fmt: skip
_DOWNLOAD = [sys.executable, "-m", "pip", "download", "-qq", "--only-binary=:all:"]


def wheel_folder():
    pins = _pins()
    digest = hashlib.sha256(" ".join([PYTHON_NAME, *pins]).encode()).hexdigest()[:12]
    return made_once(
        f"wheels-{digest}",
        lambda folder: subprocess.run(
            [*_DOWNLOAD, "--no-deps", "--dest", folder, *pins], check=True
        ),
    )


def ray_wheel_folder():
    """Those, and what a job needs to use the cluster's Ray, with Tune."""
    asking = [ray_python(), "-c", "import importlib.metadata as m; print(m.version('ray'))"]
    version = subprocess.check_output(asking, text=True).strip()

    def fill(folder):
        for wheel in wheel_folder().iterdir():
            link_or_copy(wheel, folder / wheel.name)
        wanted = [f"ray[tune]=={version}", *_pins()]
        subprocess.run([*_DOWNLOAD, "--dest", folder, *wanted], check=True)

    return made_once(f"{wheel_folder().name}-ray-{version}", fill)


def _pins():
    """The installed versions of the packages, and of all that they cannot do without."""
    waiting, seen = [(name, "") for name in PACKAGES], set()
    while waiting:
        name, extra = wanted = waiting.pop()
        if wanted in seen:
            continue
        seen.add(wanted)
        for need in map(Requirement, _installed(name).requires or []):
            if not need.marker or need.marker.evaluate({"extra": extra}):
                waiting += [(canonicalize_name(need.name), each) for each in ("", *need.extras)]
    return sorted({f"{name}=={_installed(name).version}" for name, _ in seen})


def _installed(name):
    try:
        return metadata.distribution(name)
    except metadata.PackageNotFoundError:
        raise MissingProgram(f"{name} is missing. Install it: pip install --group dev") from None
