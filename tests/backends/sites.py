"""A backend as a test sees it: how to configure it, run jobs on it, and inspect its machine."""

import json
import os
import shlex
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest
import yaml
from support import Gate, cli, code_blocks, detach


def new_dir_name():
    """A name for the backend's `dir`. Its odd characters test the quoting in every script."""
    return f"""it's "$(echo a)" 100% {os.urandom(4).hex()}"""


def use_s3(site, s3, monkeypatch, **keys):
    """Give the site's backend a store on this S3 server. `keys` are further settings."""
    s3.serve_in(site.cluster)
    for name, value in s3.environment.items():
        monkeypatch.setenv(name, value)
    site.configure(**{"store": f"s3://{s3.bucket}/store", **keys})


def install_plugin(folder, module, source, entry_points):
    """Lay a package out in `folder`, as pip would. It is found once that is on PYTHONPATH."""
    (about := folder / f"{module}-1.dist-info").mkdir(parents=True)
    (about / "METADATA").write_text(f"Name: {module}\nVersion: 1\n")
    (about / "entry_points.txt").write_text(f"[jupyterlab_jobs.backends]\n{entry_points}\n")
    (folder / f"{module}.py").write_text(source)


@contextmanager
def documented_backend(tsp):
    """Install the example of docs/writing-a-backend.md, and yield its settings."""
    blocks = dict(code_blocks("docs/writing-a-backend.md"))
    table, entry_point = blocks["toml"].replace('"', "").splitlines()
    assert table == "[project.entry-points.jupyterlab_jobs.backends]"
    [settings] = yaml.safe_load(blocks["yaml"])["backends"].values()
    # Not in pytest's folders, since a socket's path must be short.
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as monkeypatch:
        install_plugin(Path(folder), "spooler_backend", blocks["python"], entry_point)
        monkeypatch.setenv("PYTHONPATH", folder)
        monkeypatch.setenv("TMPDIR", folder)
        own = {"socket": f"{folder}/socket", "dir": f"{folder}/home", "python": sys.executable}
        try:
            yield settings | own
        finally:
            subprocess.run([tsp, "-K"], env={"TS_SOCKET": own["socket"]}, check=False)


class Site:
    """The default backend of a test: a test cluster, called `far`, or else `local`."""

    is_live = False

    def __init__(self, kind, cluster, configure, folder, dir_name=None, earlier_jobs=()):
        self.kind, self.cluster = kind, cluster
        self.type = cluster.backend["type"] if cluster else kind
        # Each job gets a machine of its own, and nothing stays there.
        self.is_on_demand = kind == "datasphere"
        self.name = "far" if cluster else "local"
        self._configure = configure
        self._shared = cluster.shared if cluster else folder
        self._dir_name, self._earlier_jobs = dir_name or new_dir_name(), earlier_jobs
        self.dir = f"{cluster.home}/{self._dir_name}" if cluster else None
        self.configure()

    def configure(self, **keys):
        """Write the configuration. `keys` are added to the backend's own, and None removes one."""
        backends = {"local": {"cpus": 2, "gpu-ids": ["0"]}}
        if self.cluster:
            usual = {"dir": f"~/{self._dir_name}", "python": str(self.cluster.python)}
            given = {key.replace("_", "-"): value for key, value in keys.items()}
            merged = self.cluster.backend | usual | self.cluster.test_settings | given
            backends[self.name] = {key: value for key, value in merged.items() if value is not None}
        self._configure(json.dumps({"default-backend": self.name, "backends": backends}))

    def gate(self):
        """A new gate, in the one folder that both the test and its jobs can see."""
        return Gate(self._shared / f"gate-{os.urandom(4).hex()}")

    def run(self, script, *options, code=0):
        """Run a shell script as a job, and check the exit code of `jupyter jobs run`."""
        return cli("run", "--quiet", *options, "--", "sh", "-c", script, code=code)

    def detach(self, script, *options):
        """Start a shell script as a job, and return its id."""
        return detach(script, *options)

    def sh(self, script):
        """Run a script on the backend's machine, not through the product, and return its stdout."""
        if self.cluster:
            return self.cluster.run(script, check=False).stdout
        return subprocess.run(
            ["sh", "-c", script], capture_output=True, text=True, check=False
        ).stdout

    def files(self, folder):
        """The paths in one folder of the backend's `dir`, but for those of earlier tests' jobs."""
        if self.is_on_demand:
            return self.sh(f"find cloud/machines -path '*/home/{folder}/*'").split()
        paths = self.sh(f"cd {shlex.quote(f'{self.dir}/{folder}')} && find . -mindepth 1")
        return [path for path in paths.splitlines() if path.split("/")[1] not in self._earlier_jobs]

    def is_running(self, pid):
        return self.sh(f"cut -d' ' -f3 /proc/{int(pid)}/stat").strip() not in ("", "Z")


class DocumentedSite(Site):
    """The example backend of the manual, which runs on this machine."""

    def __init__(self, entry, configure, folder):
        super().__init__(entry["type"], None, configure, folder)
        self.name = "far"
        configure(json.dumps({"default-backend": self.name, "backends": {self.name: entry}}))


class LiveSite(Site):
    """A backend of the user's own, under `--live`. Only the product can reach its machines."""

    is_live, is_on_demand = True, False

    def __init__(self, entry, configure, hold):
        self.kind, self.type, self.cluster, self.name = "live", entry["type"], None, "far"
        self._hold = hold
        configure(json.dumps({"default-backend": self.name, "backends": {self.name: entry}}))

    def gate(self):
        return _TimedGate(self._hold)

    def sh(self, script):
        raise NotImplementedError("A live site has no shell.")


class _TimedGate:
    """A gate that opens by itself, for a job that can see no file of the test's."""

    def __init__(self, seconds):
        self.sh, self.py = f"sleep {seconds}", f"__import__('time').sleep({seconds})"

    def open(self):
        pass
