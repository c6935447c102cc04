"""The fallbacks that macOS needs, simulated on Linux, and the message that Windows gets."""

import os
import subprocess
import sys

import pytest
from support import cli, detach, is_running, until_logged

from jupyterlab_jobs.model.job import Status

WITHOUT_LINUX = """
import fcntl, os
import jupyterlab_jobs.util.host
jupyterlab_jobs.util.host.IS_LINUX = False
del fcntl.F_SETPIPE_SZ, os.sched_getaffinity
os.process_cpu_count = os.cpu_count
"""
# procps spells BSD's -E otherwise.
BSD_PS = """#!/bin/sh
[ "$1" != -xwwE ] || { shift; set -- xwwe "$@"; }
exec %s "$@"
"""


@pytest.fixture
def _simulated_macos(home, tmp_path, monkeypatch, need):
    if sys.platform == "linux":
        (stand_ins := tmp_path / "mac").mkdir()
        (stand_ins / "sitecustomize.py").write_text(WITHOUT_LINUX)
        (stand_ins / "ps").write_text(BSD_PS % need("ps", "procps"))
        (stand_ins / "ps").chmod(0o755)
        monkeypatch.setenv("PYTHONPATH", str(stand_ins))
        monkeypatch.setenv("PATH", f"{stand_ins}:{os.environ['PATH']}")


@pytest.mark.own_service
@pytest.mark.usefixtures("_simulated_macos")
def test_a_cell_runs_without_linux_features(new_kernel):
    kernel = new_kernel()
    kernel.run("a = 1")
    cell = "import psutil\nb, born = a + 1, psutil.Process().cmdline()[-2]\n'x' * 200_000"
    assert len(kernel.run(f"%%remote_job\n{cell}").value) == 200_002
    assert kernel.value("b, born") == "(2, 'jupyterlab_jobs.runner.cell')"


@pytest.mark.own_service
@pytest.mark.usefixtures("_simulated_macos")
def test_a_kill_finds_orphans_without_linux_features(client):
    hidden, apart = (
        "env -i sleep 600",
        "setsid sleep 600" if sys.platform == "linux" else "sleep 600",
    )
    job_id = detach(f"echo $({hidden} >&2 & echo $!) $({apart} >&2 & echo $!); sleep 600")
    orphans = until_logged(client, job_id, "\n").split()
    cli("kill", job_id)
    assert client.wait(job_id).status is Status.STOPPED
    assert [is_running(int(pid)) for pid in orphans] == [False, False]


@pytest.mark.parametrize(
    "use",
    [
        "jupyterlab_jobs.Client",
        "jupyterlab_jobs.load_ipython_extension(None)",
        "jupyterlab_jobs._jupyter_server_extension_points()",
        "jupyterlab_jobs._command_line()",
    ],
    ids=["Python", "magics", "server", "command line"],
)
def test_windows_users_are_pointed_to_wsl(use):
    script = f"import sys, jupyterlab_jobs\nsys.platform = 'win32'\n{use}"
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=False
    )
    assert done.stderr.endswith("does not run on Windows itself. Install it in WSL.\n")
