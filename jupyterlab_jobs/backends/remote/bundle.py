"""Packs our own code into one archive, for a machine where nothing of ours is installed."""

from __future__ import annotations

import hashlib
import io
import os
import zipfile
from collections.abc import Iterable, Iterator
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from jupyterlab_jobs.util.timers import TIMERS_VARIABLE

_LOCAL_ONLY = {
    "actions",
    "options",
    "python_api",
    "capture",
    "cli",
    "service_client",
    "client_lib",
    "config",
    "labextension",
    "magics",
    "server_extension",
    "service",
}
_VENDORED = ("cloudpickle", "packaging")
# Started as `python FOLDER MODULE ARGUMENTS...`. What is installed there wins over what we bring.
_MAIN = """import os, runpy, sys
os.environ.update({environment!r})
sys.path.append(os.path.join(sys.path[0], "vendor"))
runpy.run_module(sys.argv.pop(1), run_name="__main__", alter_sys=False)
"""


class Bundle(NamedTuple):
    """The archive, named by its digest."""

    name: str
    data: bytes
    files: int


@cache
def bundle() -> Bundle:
    timers = {name: os.environ[name] for name in os.environ.keys() & {TIMERS_VARIABLE}}
    files = [("__main__.py", _MAIN.format(environment=timers).encode()), *_sources()]
    data = archive(files, zipfile.ZIP_DEFLATED)
    return Bundle(hashlib.sha256(data).hexdigest()[:16], data, len(files))


def archive(files: Iterable[tuple[str, bytes]], compression: int) -> bytes:
    """Zip files such that equal files give equal bytes."""
    with io.BytesIO() as buffer:
        with zipfile.ZipFile(buffer, "w") as packed:
            for name, data in files:
                packed.writestr(zipfile.ZipInfo(name), data, compression, compresslevel=1)
        return buffer.getvalue()


def _sources() -> Iterator[tuple[str, bytes]]:
    for prefix, package in [("", __name__.partition(".")[0]), *(("vendor/", v) for v in _VENDORED)]:
        spec = find_spec(package)
        assert spec
        assert spec.origin
        root = Path(spec.origin).parent
        for path in sorted(root.rglob("*.py")):
            if prefix or path.relative_to(root).parts[0] not in _LOCAL_ONLY:
                yield f"{prefix}{path.relative_to(root.parent)}", path.read_bytes()
