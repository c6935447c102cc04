"""Helpers that make wheels and virtual environments, and run jobs on test clusters."""

import json
import subprocess
import sys
import zipfile
from contextlib import contextmanager

import clusters
import pytest
from support import cli
from uv import find_uv_bin

PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"


def make_wheel(folder, name, version="1.0", *, needs=(), files=None, scripts=None):
    """Write a wheel. By default it has one module of its own name, with a `VERSION`."""
    module = name.replace("-", "_")
    info = f"{module}-{version}.dist-info"
    entries = "".join(f"{script} = {target}\n" for script, target in (scripts or {}).items())
    texts = {
        **(files or {f"{module}.py": f"VERSION = {version!r}\n"}),
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
        + "".join(f"Requires-Dist: {need}\n" for need in needs),
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/entry_points.txt": f"[console_scripts]\n{entries}",
    }
    texts[f"{info}/RECORD"] = "".join(f"{path},,\n" for path in (*texts, f"{info}/RECORD"))
    folder.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path := folder / f"{module}-{version}-py3-none-any.whl", "w") as wheel:
        for inside, text in texts.items():
            wheel.writestr(inside, text)
    return path


class Venv:
    """An environment that a user submits from."""

    def __init__(self, folder, wheels):
        self.folder, self.wheels = folder, wheels
        self.python = folder / "bin/python"
        self.site = folder / f"lib/python{PYTHON}/site-packages"
        self._uv("venv", f"--python={sys.executable}", folder)

    def install(self, *requirements):
        sources = ["--no-index", f"--find-links={self.wheels}", "--link-mode=copy"]
        self._uv("pip", "install", f"--python={self.python}", *sources, *requirements)

    def _uv(self, *arguments):
        subprocess.run([find_uv_bin(), "-q", "--offline", "--no-cache", *arguments], check=True)


@contextmanager
def or_skip(request, starting):
    try:
        with starting as started:
            yield started
    except clusters.MissingProgram as error:
        (pytest.fail if request.config.getoption("--no-skips") else pytest.skip)(str(error))


def configuration(cluster, **settings):
    """Return a configuration with the cluster as the default backend, called `far`."""
    backends = {"far": cluster.backend | settings}
    return json.dumps({"default-backend": "far", "backends": backends})


def run(*arguments, code=0, **options):
    return cli("run", "--quiet", *arguments, code=code, **options)


def last_log(client):
    """Return the newest job's stderr, with the runner's own lines."""
    return cli("logs", "--verbose", client.jobs()[0].id).stderr
