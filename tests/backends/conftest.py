import json
import os
import shlex
import subprocess
from contextlib import ExitStack
from pathlib import Path

import clusters
import pytest
import support
import yaml
from support import Gate, cli, detach

from jupyterlab_jobs.backends import settings_class
from jupyterlab_jobs.config.loader import load_config
from jupyterlab_jobs.model.errors import InputError
from jupyterlab_jobs.model.text.files import read_text

_LIVE_ENTRY = pytest.StashKey[dict]()
_LIVE_PATIENCE = 1800


def pytest_addoption(parser):
    parser.addoption(
        "--live",
        metavar="BACKEND",
        help="run the contract suite on this backend of your own configuration, at your cost",
    )
    parser.addoption("--live-hold", type=int, default=120, help="seconds that a live job waits")


def pytest_configure(config):
    if name := config.getoption("--live", None):
        try:
            config.stash[_LIVE_ENTRY] = _configured(name)
        except InputError as error:
            raise pytest.UsageError(f"--live: {error}") from None
        support.PATIENCE = _LIVE_PATIENCE


def _configured(name):
    """The backend's keys as the user wrote them. The tests' own home then gets a copy."""
    settings = load_config(settings_class)
    if settings.backend(name).type == "local":
        raise InputError("The suite runs on `local` anyway. Name another backend.")
    documents = (yaml.load(read_text(Path(file)), yaml.BaseLoader) or {} for file in settings.files)
    return next(d["backends"][name] for d in documents if name in (d.get("backends") or {}))


def pytest_generate_tests(metafunc):
    """`@pytest.mark.on("host", ...)` runs a test on each of those. One worker has each cluster."""
    if _LIVE_ENTRY in metafunc.config.stash and metafunc.module.__name__.endswith("test_contract"):
        long = pytest.mark.timeout(4 * _LIVE_PATIENCE)
        metafunc.parametrize("kind", [pytest.param("live", marks=long)])
    elif mark := metafunc.definition.get_closest_marker("on"):
        kinds = [pytest.param(kind, marks=pytest.mark.xdist_group(kind)) for kind in mark.args]
        for kind in mark.kwargs.get("on_demand", ()):
            marks = [pytest.mark.xdist_group(kind), pytest.mark.on_demand]
            kinds.append(pytest.param(kind, marks=marks))
        metafunc.parametrize("kind", kinds)


class Site:
    """A backend called `far`, or this machine, and a way to look at it from outside the product."""

    is_live = False

    def __init__(self, kind, cluster, configure, folder):
        self.kind, self.cluster = kind, cluster
        self.type = kind
        # Each job gets a machine of its own, and nothing stays there.
        self.is_on_demand = kind == "datasphere"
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
            usual |= {"dir": None} if self.is_on_demand else {}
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
        if self.is_on_demand:
            return self.sh(f"find cloud/machines -path '*/home/{folder}/*'").split()
        return self.sh(f"cd {shlex.quote(f'{self.dir}/{folder}')} && find . -mindepth 1").split()

    def is_running(self, pid):
        return self.sh(f"cut -d' ' -f3 /proc/{int(pid)}/stat").strip() not in ("", "Z")


class LiveSite(Site):
    """The user's own backend. Nothing there can be seen or touched but through the product."""

    is_live, is_on_demand = True, False

    def __init__(self, entry, configure, hold):
        self.kind, self.type, self.cluster, self.name = "live", entry["type"], None, "far"
        self._hold = hold
        configure(json.dumps({"default-backend": self.name, "backends": {self.name: entry}}))

    def gate(self):
        return _Pause(self._hold)

    def sh(self, script):
        raise NotImplementedError("A live site has no shell.")


class _Pause:
    """A gate that opens by itself, for a job that no file of ours reaches."""

    def __init__(self, seconds):
        self.sh, self.py = f"sleep {seconds}", f"__import__('time').sleep({seconds})"

    def open(self):
        pass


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
def home(own_home):
    """A service keeps its links to clusters, so each test has its own."""
    return own_home


@pytest.fixture
def site(kind, home, configure, tmp_path, pytestconfig):
    if kind == "live":
        hold = pytestconfig.getoption("--live-hold")
        site = LiveSite(pytestconfig.stash[_LIVE_ENTRY], configure, hold)
    else:
        cluster = None if kind == "local" else _running.of(kind, pytestconfig)
        site = Site(kind, cluster, configure, tmp_path)
    if site.is_on_demand:
        site.cluster.reset()
    yield site
    if site.cluster:
        site.cluster.restore_link()
    if site.is_on_demand:
        site.cluster.recover()
    log = home.service_log.read_text() if home.service_log.exists() else ""
    assert "Traceback" not in log, log
