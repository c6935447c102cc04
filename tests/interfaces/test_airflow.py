"""The operator under a real scheduler of each major release, on loopback alone."""

import json
import os
import signal
import socket
import sqlite3
import subprocess
import sys
from contextlib import ExitStack, closing, contextmanager, suppress

import psutil
import pytest
from support import ROOT, Gate, log_of, until
from uv import find_uv_bin

from jupyterlab_jobs.model.job import Reason

pytestmark = [pytest.mark.own_service, pytest.mark.on_demand, pytest.mark.timeout(600)]

DAG = """
import os
from datetime import datetime, timedelta
from pathlib import Path

from airflow import DAG
from jupyterlab_jobs import JobFile
from jupyterlab_jobs.airflow import JobOperator

def note_pid(context):
    task = context["ti"]
    Path(__file__).with_name(f"{task.task_id}-{task.try_number}.pid").write_text(str(os.getpid()))

usual = {"pre_execute": note_pid, "retry_delay": timedelta(0)}
with DAG("night", start_date=datetime(2020, 1, 1), schedule=None, default_args=usual):
    JobOperator(
        task_id="works",
        work="printf 'bar 1\\\\rbar 2\\\\n'; echo $RUN > made.txt",
        options={"env": {"RUN": "{{ run_id }}"}, "instance": "g1.1"},
    )
    JobOperator(task_id="fails", work=JobFile("{{ task.task_id }}.yaml"), retries=1)
    JobOperator(task_id="killed", work=["sh", "-c", "echo up; sleep 600"])
    JobOperator(task_id="crashes", work=os.environ["WAITING"], retries=1)
    JobOperator(task_id="left", work="sh left.sh")
    JobOperator(task_id="edited", work="sh edited.sh")
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Airflow:
    """An installation of one release of Airflow, with its own environment and database."""

    def __init__(self, version, root, dags):
        self.is_new, self.root, port = version >= "3", root, free_port()
        self.address = ("127.0.0.1", port)
        uv, python = [find_uv_bin(), "-q", "--no-config"], root / "venv/bin/python"
        subprocess.run([*uv, "venv", f"--python={sys.executable}", root / "venv"], check=True)
        wanted = ["-r", ROOT / "pyproject.toml", f"apache-airflow=={version}"]
        subprocess.run([*uv, "pip", "install", f"--python={python}", *wanted], check=True)
        [site] = root.glob("venv/lib/*/site-packages")
        (site / "checkout.pth").write_text(str(ROOT))
        settings = {
            "CORE__DAGS_FOLDER": dags,
            "CORE__LOAD_EXAMPLES": False,
            "CORE__DAGS_ARE_PAUSED_AT_CREATION": False,
            "CORE__PARALLELISM": 2,
            "CORE__HOSTNAME_CALLABLE": "socket.gethostname",
            "CORE__EXECUTION_API_SERVER_URL": f"http://127.0.0.1:{port}/execution/",
            "API__BASE_URL": f"http://127.0.0.1:{port}",
            "WORKERS__EXECUTION_API_TIMEOUT": 120,  # A busy machine answers the first call late.
            "USAGE_DATA_COLLECTION__ENABLED": False,
        }
        self.env = {
            **{k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")},
            **{f"AIRFLOW__{key}": str(value) for key, value in settings.items()},
            "AIRFLOW_HOME": str(root),
            "SCARF_ANALYTICS": "false",
            "PATH": f"{python.parent}:{os.environ['PATH']}",
        }

    def run(self, *words):
        subprocess.run(["airflow", *words], env=self.env, check=True)

    @contextmanager
    def _serving(self, *words):
        with (self.root / f"{words[0]}.log").open("w") as log:
            server = psutil.Popen(["airflow", *words], env=self.env, stdout=log, stderr=log)
        try:
            yield
        finally:
            for process in (*server.children(recursive=True), server):
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            server.wait()

    @contextmanager
    def running(self):
        self.run("db", "migrate")
        with ExitStack() as servers:
            if self.is_new:
                host, port = self.address
                only_for_tasks = ("--apps=execution", f"--host={host}", f"--port={port}")
                servers.enter_context(self._serving("api-server", *only_for_tasks))
            self.run("dags", "reserialize")
            until(lambda: not self.is_new or self._listens(), 120)
            servers.enter_context(self._serving("scheduler", "--skip-serve-logs"))
            yield

    def _listens(self):
        with socket.socket() as probe:
            return not probe.connect_ex(self.address)

    def query(self, statement):
        with closing(sqlite3.connect(self.root / "airflow.db", timeout=60)) as database:
            return dict(database.execute(statement))

    def log(self, task, attempt=1):
        found = self.root.glob(f"logs/*/*/task_id={task}/attempt={attempt}.log")
        return "".join(path.read_text() for path in found)


@pytest.mark.parametrize("version", ["2.10.5", "3.3.2"])
def test_tasks_that_work_fail_are_killed_and_crash(
    version, client, configure, tmp_path, folder, write, gate, monkeypatch
):
    configure("backends: {local: {cpus: 4}}")  # Two places go to jobs that a crash left.
    monkeypatch.setenv("WAITING", f"echo up; {gate.sh}; echo done")
    write({"night.py": DAG, "fails.yaml": "cmd: echo oops; exit 3"})
    second_gate = Gate(tmp_path / "second")
    write({"left.sh": f"echo up; {second_gate.sh}", "edited.sh": "echo up; sleep 600"})
    airflow = Airflow(version, tmp_path / "airflow", folder)

    def jobs(task):
        return [job for job in client.jobs() if job.name == f"night.{task} first"]

    def states():
        return airflow.query("select task_id, state from task_instance")

    # Airflow 2 runs one task at a time on SQLite, in no set order.
    waiting = {
        "killed": signal.SIGTERM,
        **dict.fromkeys(("crashes", "left", "edited"), signal.SIGKILL),
    }

    def act():
        for task in list(waiting):
            if jobs(task) and any(end in airflow.log(task) for end in ("- up\n", '"up"')):
                os.kill(int((folder / f"{task}-1.pid").read_text()), waiting.pop(task))
        if "now followed" in airflow.log("crashes", 2):
            gate.open()
        return len(states()) == 6 and set(states().values()) <= {"success", "failed"}

    with airflow.running():
        airflow.run("dags", "trigger", "night", "--run-id=first")
        until(act, 240)
        ends = {"works": "success", "fails": "failed", "killed": "failed", "crashes": "success"}
        assert states() == ends | {"left": "failed", "edited": "failed"}

        assert (folder / "made.txt").read_text() == "first\n"
        assert "g1.1 asks for" in airflow.log("works")
        assert any(end in airflow.log("works") for end in ("- bar 2\n", '"bar 2"'))
        returned = airflow.query("select task_id, value from xcom")
        assert json.loads(returned["works"]) == jobs("works")[0].id
        assert [job.exit_code for job in jobs("fails")] == [3, 3]
        assert "exited with code 3" in airflow.log("fails")
        assert client.wait(jobs("killed")[0].id).reason is Reason.KILLED
        [survivor] = jobs("crashes")
        assert log_of(client, survivor.id) == "up\ndone\n"

        write({"edited.sh": "true"})
        for task in ("left", "edited", "crashes"):  # Airflow 3 takes the regex for plain text.
            airflow.run("tasks", "clear", "night", f"--task-regex={task}", "--yes")
        until(lambda: "now followed" in airflow.log("left", 2), 120)
        second_gate.open()
        until(lambda: states() == ends | {"left": "success", "edited": "success"}, 120)
        assert [len(jobs(task)) for task in ("crashes", "left", "edited")] == [2, 1, 2]
        assert jobs("edited")[1].reason is Reason.KILLED
