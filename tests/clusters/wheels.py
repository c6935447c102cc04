"""Wheels of a few of the tests' packages, for building environments with no network."""

import hashlib
import subprocess
import sys
from importlib import metadata

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from .programs import PYTHON_NAME, MissingProgram, made_once

PACKAGES = [
    "blake3", "cloudpickle", "ipykernel", "ipython", "matplotlib", "matplotlib-inline", "numpy",
    "openpyxl", "pandas", "s3fs", "scikit-learn", "tqdm",
]  # fmt: skip


def wheel_folder():
    pins = _pins()
    digest = hashlib.sha256(" ".join([PYTHON_NAME, *pins]).encode()).hexdigest()[:12]
    download = [sys.executable, "-m", "pip", "download", "-qq", "--no-deps", "--only-binary=:all:"]
    return made_once(
        f"wheels-{digest}",
        lambda folder: subprocess.run([*download, "--dest", folder, *pins], check=True),
    )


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
