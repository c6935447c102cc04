import json
import os
import shlex
import subprocess
from contextlib import ExitStack

import clusters
import pytest
from support import Gate, cli, detach


def pytest_generate_tests(metafunc):
    """`@pytest.mark.on("host", ...)` runs a test on each of those. One worker has each cluster."""
    if mark := metafunc.definition.get_closest_marker("on"):
        kinds = [pytest.param(kind, marks=pytest.mark.xdist_group(kind)) for kind in mark.args]
        metafunc.parametrize("kind", kinds)


class Site:
    """A backend called `far`, or this machine, and a way to look at it from outside the product."""

    def __init__(self, kind, cluster, configure, folder):
        self.kind, self.cluster = kind, cluster
        self.name = "far" if cluster else "local"
        self._configure = configure
        self._shared = cluster.shared if cluster else folder
        # Each test has a folder of its own there. Its name is a test of every script.
        self._leaf = f"""it's "$(echo a)" 100% {os.urandom(4).hex()}"""
        self.dir = f"{cluster.home}/{self._leaf}" if cluster else None
        self.configure()

    def configure(self, **keys):
        """Keys are added to the backend's, and None removes one."""
        backends = {"local": {"cpus": 2, "gpu-ids": ["0"]}}
        if self.cluster:
            usual = {"dir": f"~/{self._leaf}", "python": str(self.cluster.python)}
            usual |= {"cpus": 2, "gpu-ids": ["0"]} if self.kind == "host" else {}
            given = {key.replace("_", "-"): value for key, value in keys.items()}
            far = self.cluster.backend | usual | given
            backends["far"] = {key: value for key, value in far.items() if value is not None}
        self._configure(json.dumps({"default-backend": self.name, "backends": backends}))

    def gate(self):
        """The one shared folder carries nothing but the signal to go on."""
        return Gate(self._shared / f"gate-{os.urandom(4).hex()}")

    def run(self, script, *options, code=0):
        return cli("run", "--quiet", *options, "--", "sh", "-c", script, code=code)

    def detach(self, script, *options):
        return detach(script, *options)

    def sh(self, script):
        if self.cluster:
            return self.cluster.run(script, check=False).stdout
        return subprocess.run(
            ["sh", "-c", script], capture_output=True, text=True, check=False
        ).stdout

    def files(self, folder):
        return self.sh(f"cd {shlex.quote(f'{self.dir}/{folder}')} && find . -mindepth 1").split()

    def is_running(self, pid):
        return self.sh(f"cut -d' ' -f3 /proc/{int(pid)}/stat").strip() not in ("", "Z")


def _enter(stack, starting, config):
    try:
        return stack.enter_context(starting)
    except clusters.MissingProgram as error:
        give_up = pytest.fail if config.getoption("--no-skips") else pytest.skip
        return give_up(str(error))


@pytest.fixture
def s3(pytestconfig):
    """For one test only, since SeaweedFS keeps a core busy while it idles."""
    with ExitStack() as stack:
        yield _enter(stack, clusters.start_s3(), pytestconfig)


class _Running:
    """A worker's cluster, for as long as its tests are of that kind. An idle Ray is not cheap."""

    def __init__(self):
        self.stack, self.kind, self.cluster = ExitStack(), None, None

    def of(self, kind, config):
        if kind != self.kind:
            self.close()
            self.cluster, self.kind = _enter(self.stack, clusters.start(kind), config), kind
        return self.cluster

    def close(self):
        self.kind = None
        self.stack.close()


_running = _Running()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(nextitem):
    try:
        return (yield)
    finally:
        if not (
            nextitem
            and nextitem.get_closest_marker("xdist_group")
            and "site" in nextitem.fixturenames
        ):
            _running.close()


@pytest.fixture
def site(kind, home, configure, tmp_path, pytestconfig):
    cluster = None if kind == "local" else _running.of(kind, pytestconfig)
    site = Site(kind, cluster, configure, tmp_path)
    yield site
    if site.cluster:
        site.cluster.restore_link()
    log = home.service_log.read_text() if home.service_log.exists() else ""
    assert "Traceback" not in log, log
