"""Jobs in environments that are built for them, or that exist already."""

import json
import os
import socket
import sys
import threading
import time
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import clusters
import pytest
from software import PYTHON, Venv, configuration, last_log, make_wheel, or_skip, run
from support import cli, kill_process, until
from uv import find_uv_bin

from jupyterlab_jobs.environments.cache import remove_unused
from jupyterlab_jobs.model.job import Reason, Status

SHOW = "import {0}; print({0}.VERSION)"
VERSIONS = "import importlib.metadata as m; print(*sorted(f'{d.name}={d.version}' for d in m.distributions()))"  # noqa: E501


@pytest.fixture
def wheels(tmp_path, home, monkeypatch):
    """The only folder that uv can install from."""
    folder = tmp_path / "the wheels"
    make_wheel(folder, "app", needs=["lib", "extra; extra == 'more'"])
    for name, version in (("lib", "1.0"), ("extra", "1.0"), ("other", "1.0")):
        make_wheel(folder, name, version)
    monkeypatch.setenv("UV_OFFLINE", "1")
    monkeypatch.setenv("UV_FIND_LINKS", folder.as_uri())
    monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path / "uv"))
    return folder


@pytest.fixture
def venv(tmp_path, wheels, monkeypatch):
    """The submitter's active environment, whose packages are older than the newest wheels."""
    venv = Venv(tmp_path / "venv", wheels)
    venv.install("app[more]")
    for name in ("app", "lib"):
        make_wheel(wheels, name, "2.0")
    monkeypatch.setenv("PATH", f"{venv.folder}/bin:{os.environ['PATH']}")
    return venv


def built(*arguments, **options):
    return run("--python", PYTHON, *arguments, **options)


def test_an_environment_has_the_pins_alone_and_is_built_once(venv, client, home):
    command = ("sh", "-c", f'{venv.python} -c "import app; {VERSIONS}"')
    first = built(*command)
    assert (first.stdout, first.stderr) == ("app=1.0 extra=1.0 lib=1.0\n", "")
    assert "Built the environment in" in last_log(client)
    assert built(*command).stdout == first.stdout
    assert "Buil" not in last_log(client)
    for since, left in ((time.time() - 600, 1), (time.time() + 600, 0)):
        remove_unused(home.root, since)
        assert len(list(home.root.glob("environments/*-*"))) == left


def test_pip_adds_packages_and_overrides_only_conflicting_indirect_pins(venv, wheels):
    make_wheel(wheels, "new", needs=["lib>=2"])
    done = built("--pip", "new", "python", "-c", f"import app; {VERSIONS}")
    assert done.stdout == "app=1.0 extra=1.0 lib=2.0 new=1.0\n"
    done = built("--pip", "new", "python", "-c", "import lib", code=1)
    assert "--pip NAME allows any version" in done.stderr


def test_an_optional_package_may_be_missing(venv, wheels, client):
    next(wheels.glob("extra-*")).unlink()
    assert built("python", "-c", f"import app; {VERSIONS}").stdout == "app=1.0 lib=1.0\n"
    assert "optional, and could not be had: extra" in last_log(client)


def test_local_and_editable_installs_are_sent_with_the_job(venv, wheels, tmp_path):
    venv.install(
        make_wheel(tmp_path / "private", "lib", "1.0", files={"lib.py": "VERSION = 'mine'"})
    )
    source = tmp_path / "checkout" / "src"
    source.mkdir(parents=True)
    (source / "mine.py").write_text("import lib\ndef main(): print(lib.VERSION, __file__)")
    files = {"mine.pth": f"{source}\n"}
    venv.install(
        make_wheel(tmp_path, "mine", needs=["other"], files=files, scripts={"go": "mine:main"})
    )
    origin = {"url": source.parent.as_uri(), "dir_info": {"editable": True}}
    (venv.site / "mine-1.0.dist-info/direct_url.json").write_text(json.dumps(origin))
    version, file = built("sh", "-c", "go && python -m other").stdout.split()
    assert version == "mine"
    assert file.endswith(f"/work{source}/mine.py")
    # Here the user's code does not name it, so it is not among the job's files.
    make_wheel(
        wheels, "caller", needs=["mine", "lib"], files={"caller.py": "import mine; mine.main()"}
    )
    venv.install("caller")
    assert built("python", "-m", "caller").stdout.startswith("mine ")


def test_an_environment_that_a_job_changed_is_built_again(venv):
    command = ("python", "-c", f"import lib; {VERSIONS}")
    assert built(*command).stdout == "lib=1.0\n"
    done = built("sh", "-c", f"python -m lib; {find_uv_bin()} pip install other")
    assert "Give the packages to --pip instead" in done.stderr
    assert built(*command).stdout == "lib=1.0\n"


def test_a_cpu_build_becomes_the_gpu_build_on_a_gpu(venv, wheels, configure):
    configure("backends: {local: {gpu-ids: ['0']}}")
    make_wheel(wheels, "tensors", "1.0+cpu")
    venv.install("tensors")
    make_wheel(wheels, "tensors", "1.0", needs=["other"])
    make_wheel(wheels, "tensors", "2.0")
    command = ("python", "-c", f"import tensors; {VERSIONS}")
    assert built("--gpus", 1, *command).stdout == "other=1.0 tensors=1.0\n"
    assert built(*command).stdout == "tensors=1.0+cpu\n"


def test_pip_goes_on_top_of_an_existing_python_which_stays_as_it_is(venv, wheels, client):
    make_wheel(wheels, "new", needs=["lib"], scripts={"new-tool": "sys:exit"})
    code = "import lib, new; print(lib.__file__)"
    done = run("--pip", "new", "sh", "-c", f"new-tool && python -c '{code}'")
    assert done.stdout == f"{venv.site}/lib.py\n"
    assert not list(venv.site.glob("new*"))
    assert run("--pip", "lib==2", "python", "-c", SHOW.format("lib")).stdout == "2.0\n"


def test_a_conda_environment_is_activated_and_its_differences_named(venv, wheels, tmp_path):
    env = Venv(tmp_path / "envs" / "ml", wheels)
    env.install("app==2")
    (env.folder / "conda-meta").mkdir()
    (scripts := env.folder / "etc/conda/activate.d").mkdir(parents=True)
    (scripts / "a.sh").write_text("export ACTIVE=yes")
    options = {"env": {**os.environ, "CONDA_ENVS_PATH": str(tmp_path / "envs")}}
    code = "import os, app; print(os.environ['ACTIVE'], app.VERSION); import lib"
    done = run("--conda-env", "ml", "python", "-c", code, code=1, **options)
    assert done.stdout == "yes 2.0\n"
    assert "In ml, app is 2.0, not 1.0, lib is missing." in done.stderr
    assert "Did you mean 'ml'?" in run("--conda-env", "mll", "true", code=1, **options).stderr


def test_a_cell_is_refused_by_another_minor_version(kernel, tmp_path, wheels):
    assert f"runs Python {PYTHON}" in kernel.fail("%%remote_job --python 3.9\n1").traceback
    other = Venv(tmp_path / "other", wheels)
    (other.site / "old.pth").write_text("import sys; sys.version_info = (3, 9, 1)")
    shown = kernel.fail(f"%%remote_job --python {other.python}\n1")
    assert f"runs Python {PYTHON}, and {other.python} has Python 3.9" in shown.traceback


def test_a_cell_needs_the_packages_of_its_variables_and_shell_lines(kernel):
    kernel.run("import pandas, yaml\nfrom numba import prange")
    kernel.run("held = {'frame': [pandas.DataFrame()]}")
    shown = kernel.run(f"%%remote_job --dry-run --python {PYTHON}\nheld, prange\n!ruff --version")
    rows = {line.split()[0]: line for line in shown.stdout.splitlines() if line.strip()}
    assert "imported as pandas" in rows["pandas"]
    assert "imported as numba" in rows["numba"]
    assert "gives the command ruff" in rows["ruff"]
    assert "runs the cell" in rows["ipython"]
    assert not {"pyyaml", "jupyterlab-jobs", "pytest"} & set(rows)


def test_added_packages_come_before_a_local_cells_own(wheels, new_kernel):
    make_wheel(wheels, "tqdm", "99")
    shown = new_kernel().run("%%remote_job --pip tqdm==99\nimport yaml\n" + SHOW.format("tqdm"))
    assert shown.stdout == "99\n"


@pytest.fixture
def slow_index(wheels, monkeypatch):
    """A wheel server that holds every download until `opened` is set."""

    class Handler(SimpleHTTPRequestHandler):
        def __init__(self, *arguments):
            super().__init__(*arguments, directory=wheels)

        def send_head(self):
            server.was_asked.set()
            server.opened.wait()
            return super().send_head()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.was_asked, server.opened = threading.Event(), threading.Event()
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        server.wheel = f"http://127.0.0.1:{server.server_port}/lib-1.0-py3-none-any.whl"
        monkeypatch.delenv("UV_OFFLINE")
        monkeypatch.setenv("UV_DEFAULT_INDEX", wheels.as_uri())
        yield server
        server.opened.set()
        server.shutdown()


def start_building(index, *options):
    command = ("python", "-c", SHOW.format("lib"))
    return built("--detach", "--pip", index.wheel, *options, *command).stdout.strip()


def test_a_kill_ends_a_build(slow_index, client, home):
    job = start_building(slow_index)
    until(slow_index.was_asked.is_set)
    until(lambda: client.get(job).reason is Reason.BUILDING)
    client.kill(job)
    assert client.wait(job).reason is Reason.KILLED
    assert not [path for path in (home.root / "environments").iterdir() if path.is_dir()]


def test_jobs_share_one_build_and_outlive_a_builder_that_dies(slow_index, client, home, configure):
    configure("backends: {local: {cpus: 3}}")
    first = start_building(slow_index)
    until(slow_index.was_asked.is_set)
    others = [start_building(slow_index) for _ in range(2)]
    until(lambda: all("this one waits" in cli("logs", "--verbose", job).stderr for job in others))
    kill_process(json.loads(home.job(first).started.read_text())["pid"])
    assert client.wait(first).reason is Reason.LOST
    slow_index.opened.set()
    assert [client.wait(job).status for job in others] == [Status.COMPLETED] * 2
    assert sum("+ lib" in home.job(job).output.read_text() for job in others) == 1
    assert len(list((home.root / "environments").glob("*-*"))) == 1


def test_the_time_limit_starts_after_the_build(slow_index, client, home):
    job = start_building(slow_index, "--timeout", "1.5s")
    until(slow_index.was_asked.is_set)
    until(lambda: client.get(job).reason is Reason.BUILDING)
    asked = home.job(job).building.stat().st_mtime
    until(lambda: time.time() > asked + 1.6)
    slow_index.opened.set()
    assert client.wait(job).status is Status.COMPLETED


REACH = """
import socket, sys
own = socket.create_server(("127.0.0.1", 0))
socket.create_connection(own.getsockname())
print([name for _, name in socket.if_nameindex()], socket.socket().connect_ex(("127.0.0.1", {})))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs namespaces")
def test_no_internet_leaves_a_loopback_of_its_own(home):
    with socket.create_server(("127.0.0.1", 0)) as ours:
        code = REACH.format(ours.getsockname()[1])
        assert run("--no-internet", sys.executable, "-c", code).stdout == "['lo'] 111\n"


@pytest.fixture(scope="module")
def host(request):
    with or_skip(request, clusters.start("host")) as host:
        yield host


@pytest.mark.on_demand
@pytest.mark.own_service
def test_a_cell_reads_a_workbook_on_a_bare_account(host, configure, new_kernel, client, folder):
    configure(configuration(host, wheels=host.wheels, cache="~/caches"))
    kernel = new_kernel()
    kernel.run("import pandas as pd\npd.DataFrame({'a': [1, 2]}).to_excel('a.xlsx')")
    cell = """%%remote_job --no-internet
import os, socket, sys
total = pd.read_excel('a.xlsx').a.sum()
print(os.environ['HF_HOME'], os.environ['USER'])
assert socket.socket().connect_ex(('127.0.0.1', 22))
assert not [path for path in sys.path if path.startswith(prefix)]
!python -c "import openpyxl"
"""
    kernel.run("import sys; prefix = sys.prefix")
    shown = kernel.run(cell)
    assert (shown.stdout, shown.stderr) == (f"{host.home}/caches/huggingface far\n", "")
    assert kernel.value("int(total)") == "3"
    host.run("chmod -x ~/.jupyterlab-jobs/tools/*/uv")
    kernel.run(cell)
    host.run("chmod +x ~/.jupyterlab-jobs/tools/*/uv")
    assert "Buil" not in last_log(client)


@pytest.mark.own_service
def test_build_prepares_a_scripts_environment(host, configure, client, write):
    configure(configuration(host, wheels=host.wheels))
    write({"a.py": "import six\nprint('ran')"})
    done = cli("build", "a.py")
    assert "Built the environment" in done.stderr
    assert run(sys.executable, "a.py").stdout == "ran\n"
    assert "Buil" not in last_log(client)
    assert "nothing to build" in cli("build", "--backend", "local", "a.py", code=2).stderr
    done = cli("build", "--python", "3.8", "a.py", code=1)
    assert f"It needs Python 3.8, and where it runs there is Python {PYTHON}" in done.stderr


@pytest.mark.own_service
def test_a_kill_reaches_a_build_on_a_login_node(request, configure, client):
    with or_skip(request, clusters.start("slurm")) as slurm:
        configure(configuration(slurm))
        slurm.run("printf '#!/bin/sh\\ntouch ~/asked; sleep 600' > slow && chmod +x slow")
        job = run("--detach", "--python", "~/slow", "--pip", "x", "true").stdout.strip()
        until(lambda: not slurm.run("test -e asked", check=False).returncode)
        client.kill(job)
        assert client.wait(job).reason is Reason.KILLED
        assert not slurm.run("pgrep -f 'sleep [6]00'", check=False).stdout
        assert all("--test-only" in call for call in slurm.calls() if call[0] == "sbatch")
