"""A cell that comes from the fork server is as clean as one in a new interpreter."""

import os
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from support import is_running, kill_process, until, until_logged

from jupyterlab_jobs.model.job import Reason

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks")

JOB = "%%remote_job --quiet --no-return"
IS_FORKED = "'wait' in open('/proc/self/cmdline').read()"


def test_a_job_inherits_no_state_from_the_one_before(kernel):
    kernel.run("import builtins, os, random, sys, numpy as np, numpy.random")
    cell = (
        f"{JOB}\nprint({IS_FORKED}, hasattr(builtins, 'left'), "
        "len(os.listdir('/proc/self/fd')) < 9)\n"
        "print(np.random.rand(), random.random())\nbuiltins.__dict__['left'] = 1\n"
        "unclosed = open('last.txt', 'w'); unclosed.write(os.environ['JUPYTERLAB_JOBS_ID']);"
    )
    (first, draws), (second, other) = (kernel.run(cell).stdout.splitlines() for _ in range(2))
    assert first == second == "True False True"
    assert len({*draws.split(), *other.split()}) == 4
    assert len(kernel.value("open('last.txt').read()")) == 12


@pytest.mark.own_service
def test_a_spare_process_runs_the_next_cell_unless_it_was_killed(kernel, client):
    def spare_cell():
        runners = psutil.Process(client.status()["pid"]).children()[0].children()
        with suppress(psutil.NoSuchProcess):  # the last job's runner, which was just leaving
            return next((cell for runner in runners for cell in runner.children()), None)

    cell = f"{JOB}\nimport os\nip = get_ipython()\nprint(os.getpid(), ip.db.get('a'), _dh)"
    cell += "\nip.db['a'] = 1"
    kernel.run(cell)
    for victim in (None, spare_cell, lambda: spare_cell().parent()):
        spare = until(spare_cell).pid
        if victim:
            kill_process(victim().pid)
        pid, stored, folders = kernel.run(cell).stdout.split(maxsplit=2)
        assert (int(pid) == spare, stored) == (not victim, "None")
        assert folders.endswith(f"{Path.cwd()}')]\n")


def test_a_library_starts_with_each_jobs_own_variables(kernel):
    cell = "\nimport numpy, threadpoolctl\nthreadpoolctl.threadpool_info()[0]['num_threads']"
    kernel.run("import numpy")
    for threads in ("2", "1") if len(os.sched_getaffinity(0)) > 1 else ("1",):
        assert kernel.value(f"{JOB} --env OPENBLAS_NUM_THREADS={threads}{cell}") == threads


def test_what_a_notebook_has_not_imported_is_not_imported_ahead(new_kernel):
    new_kernel().run(f"import numpy\nget_ipython().run_cell('{JOB}\\nnumpy.ones(1)')")
    assert new_kernel().value(f"{JOB}\nimport sys\n'nump' + 'y' in sys.modules") == "False"


def test_an_upgraded_package_is_imported_anew(new_kernel, tmp_path, monkeypatch):
    package = tmp_path / "site-packages" / "sklearn" / "__init__.py"
    package.parent.mkdir(parents=True)
    package.write_text("def version(): return 1")
    monkeypatch.setenv("PYTHONPATH", str(package.parents[1]), prepend=os.pathsep)
    kernel = new_kernel()
    kernel.run("import sklearn")
    assert kernel.value(f"{JOB}\nsklearn.version()") == "1"
    package.write_text("def version(): return 22")
    assert kernel.value(f"{JOB}\nsklearn.version()") == "22"


def test_a_forked_cell_is_found_when_its_runner_is_killed(kernel, client):
    cell = f"import os, time\nprint({IS_FORKED}, os.getpid(), os.getppid())\ntime.sleep(600)"
    job_id = kernel.run(f"%%remote_job --detach\n{cell}").job_id
    until_logged(client, job_id, "\n")
    is_forked, pid, runner = until_logged(client, job_id, "\n").split()
    kill_process(int(runner))
    assert (is_forked, client.wait(job_id).reason) == ("True", Reason.LOST)
    until(lambda: not is_running(int(pid)))


def test_a_cell_runs_its_exit_handlers_and_flushes_its_open_files(kernel, folder):
    shown = kernel.run("%%remote_job\nimport atexit\n_ = atexit.register(print, 'at exit')")
    assert shown.stdout == "at exit\n"
    kernel.run("%%remote_job\nimport os\nos.kept = open('left.txt', 'w')\nos.kept.write('whole')")
    assert (folder / "left.txt").read_text() == "whole"
