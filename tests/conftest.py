"""The fixtures that all tests share."""

import os
import shutil
import signal
from pathlib import Path

import httpx
import pytest
from support import Gate, Kernel, SharedService, fresh_home, prepare_environment

from jupyterlab_jobs.service_client import ServiceClient
from jupyterlab_jobs.service_client.discovery import ensure_service


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Where the user works."""
    path = tmp_path / "project" / "notebooks"
    path.mkdir(parents=True)
    monkeypatch.chdir(path)
    return path


@pytest.fixture(scope="session")
def shared_service(tmp_path_factory):
    service = SharedService(tmp_path_factory.mktemp("shared"))
    yield service
    service.stop()


@pytest.fixture
def shared_home(shared_service, folder, monkeypatch):
    """An empty home, whose service already runs and stays for the next test."""
    with shared_service.lend(monkeypatch) as home:
        yield home


@pytest.fixture
def own_home(tmp_path, folder, monkeypatch):
    """A home that does not exist yet, whose service will start with the test's variables."""
    with fresh_home(tmp_path, monkeypatch) as home:
        yield home


@pytest.fixture
def home(request, folder):
    """The shared home, unless the test is marked `own_service`."""
    is_own = request.node.get_closest_marker("own_service")
    return request.getfixturevalue("own_home" if is_own else "shared_home")


@pytest.fixture
def configure(home):
    """Replace the text of the configuration file."""
    return Path(os.environ["JUPYTERLAB_JOBS_CONFIG"]).write_text


@pytest.fixture
def client(home):
    return ServiceClient(home)


@pytest.fixture
def api(home):
    """The service's routes, as a browser gets them."""
    service = ensure_service(home)
    url = f"{service.url}/api/v1/"
    with httpx.Client(base_url=url, headers=service.headers, trust_env=False, timeout=60) as http:
        yield http


@pytest.fixture
def gate(tmp_path):
    return Gate(tmp_path / "gate")


@pytest.fixture
def new_kernel(home, folder):
    kernels = []

    def start(notebook="study.ipynb", **options):
        kernels.append(Kernel(folder, notebook and folder / notebook, **options))
        return kernels[-1]

    yield start
    for kernel in kernels:
        kernel.close()


@pytest.fixture
def kernel(new_kernel):
    return new_kernel()


@pytest.fixture
def write(folder):
    """Write files, given by their paths from the user's folder."""

    def write_files(files):
        for name, text in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text)

    return write_files


def pytest_configure():
    prepare_environment()
    # A shell starts a background command with SIGINT ignored, and children would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="fail where a program is missing")


@pytest.fixture(scope="session")
def need(pytestconfig):
    """The path of a system program. Without it, the test is skipped and says how to get it."""

    def find(program, package):
        if path := shutil.which(program, path=f"{os.environ['PATH']}:/usr/sbin"):
            return path
        give_up = pytest.fail if pytestconfig.getoption("--no-skips") else pytest.skip
        return give_up(f"{program} is missing. Install it: apt-get install {package}")

    return find
