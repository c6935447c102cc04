"""Real commands, kernels and waiting, for all tests."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import psutil
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import KernelManager

from jupyterlab_jobs.service_client import ServiceClient
from jupyterlab_jobs.service_client.discovery import stop_service
from jupyterlab_jobs.storage.layout import Home

ROOT = Path(__file__).parent.parent
CLI = [str(Path(sys.executable).with_name("jupyter-jobs"))]
SERVER = [sys.executable, str(ROOT / "tests" / "quick_server.py"), "jupyter_server"]
CARD = "application/vnd.jupyterlab-jobs.job+json"
PATIENCE = 60  # seconds; a run on a real cloud raises it


@contextmanager
def fresh_home(tmp_path, monkeypatch):
    """Without the developer's settings. Its jobs and its service end with it."""
    for name in list(os.environ):
        if name.startswith(("JUPYTERLAB_JOBS_", "JPY_")) or name == "CUDA_VISIBLE_DEVICES":
            monkeypatch.delenv(name)
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    monkeypatch.setenv("JUPYTERLAB_JOBS_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("JUPYTERLAB_JOBS_CONFIG", str(tmp_path / "jupyter_jobs.yaml"))
    (tmp_path / "jupyter_jobs.yaml").write_text("backends: {local: {cpus: 2, gpu-ids: []}}")
    home = Home.default()
    yield home
    monkeypatch.setenv("JUPYTERLAB_JOBS_HOME", str(home.root))
    monkeypatch.delenv("JUPYTERLAB_JOBS_URL", raising=False)
    if home.jobs.exists() and any(
        not home.job(p.name).outcome.exists() for p in home.jobs.iterdir()
    ):
        client = ServiceClient(home)
        for job in [client.kill(job.id, force=True) for job in client.jobs(active=True)]:
            client.wait(job.id)
    stop_service(home)


def until(condition, patience=None):
    deadline = time.monotonic() + (patience or PATIENCE)
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return value


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def kill_process(pid):
    os.kill(pid, signal.SIGKILL)
    until(lambda: not is_running(pid))


def cli(*arguments, code=0, text=True, **options):
    done = subprocess.run(
        [*CLI, *map(str, arguments)], capture_output=True, text=text, check=False, **options
    )
    assert code is None or done.returncode == code, (done.returncode, done.stdout, done.stderr)
    return done


def cli_json(*arguments):
    return json.loads(cli(*arguments, "--json").stdout)


def detach(script, *options):
    """Start a shell script as a job, and return its id."""
    return cli("run", "--detach", *options, "--", "sh", "-c", script).stdout.strip()


def log_of(client, job_id):
    return client.last_lines(job_id, 10**9)


def until_logged(client, job_id, text):
    until(lambda: text in log_of(client, job_id))
    return log_of(client, job_id)


class Running(subprocess.Popen):
    """Killed if the test fails, which would otherwise wait for it for ever."""

    def __exit__(self, kind, *details):
        if kind:
            self.kill()
        super().__exit__(kind, *details)


class Gate:
    """Holds a job until the test opens it."""

    def __init__(self, path):
        self.path = path
        self.sh = f"until [ -e {path} ]; do sleep 0.02; done"
        self.py = (
            f"while not __import__('os').path.exists({str(path)!r}): __import__('time').sleep(0.02)"
        )

    def open(self):
        self.path.touch()


@dataclass
class Shown:
    """What a cell showed."""

    messages: list = field(default_factory=list)
    error: dict | None = None

    def of_type(self, kind):
        return [message["content"] for message in self.messages if message["msg_type"] == kind]

    def stream(self, name):
        return "".join(item["text"] for item in self.of_type("stream") if item["name"] == name)

    @property
    def stdout(self):
        return self.stream("stdout")

    @property
    def stderr(self):
        return self.stream("stderr")

    @property
    def value(self):
        results = self.of_type("execute_result")
        return results[-1]["data"]["text/plain"] if results else None

    @property
    def job_id(self):
        return next(
            d["data"][CARD]["id"] for d in self.of_type("display_data") if CARD in d["data"]
        )

    @property
    def traceback(self):
        return "\n".join(self.error["traceback"])


class Kernel:
    def __init__(self, folder, sockets, notebook=None):
        self.manager = KernelManager(
            kernel_spec_manager=KernelSpecManager(kernel_dirs=[]), transport="ipc", ip=str(sockets)
        )
        env = {**os.environ, "JPY_SESSION_NAME": str(notebook)} if notebook else dict(os.environ)
        # Under pytest, ipykernel would otherwise stop capturing file descriptors.
        env.pop("PYTEST_CURRENT_TEST", None)
        self.manager.start_kernel(cwd=str(folder), env=env)
        self._connect()

    def _connect(self):
        self.client = self.manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(timeout=60)
        self.run("%load_ext jupyterlab_jobs")

    def restart(self):
        self.client.stop_channels()
        self.manager.restart_kernel()
        self._connect()

    def close(self):
        self.client.stop_channels()
        self.manager.shutdown_kernel(now=True)

    def start(self, source):
        """Start a cell. `read` then follows it."""
        self._request = self.client.execute(source, allow_stdin=False, stop_on_error=False)
        self._shown = Shown()

    def read(self, enough=lambda shown: False):
        while not enough(self._shown):
            message = self.client.get_iopub_msg(timeout=2 * PATIENCE)
            if message["parent_header"].get("msg_id") != self._request:
                continue
            self._shown.messages.append(message)
            if message["msg_type"] == "error":
                self._shown.error = message["content"]
            if message["content"].get("execution_state") == "idle":
                self._await_reply()
                break
        return self._shown

    def _await_reply(self):
        """ipykernel 7.0 to 7.3 can miss a request that comes while it is replying."""
        replies = iter(lambda: self.client.get_shell_msg(timeout=PATIENCE), None)
        next(each for each in replies if each["parent_header"].get("msg_id") == self._request)

    def attempt(self, source):
        self.start(source)
        return self.read()

    def run(self, source):
        shown = self.attempt(source)
        assert not shown.error, shown.traceback + shown.stderr
        return shown

    def fail(self, source):
        shown = self.attempt(source)
        assert shown.error, shown.stdout + shown.stderr
        return shown

    def value(self, source):
        return self.run(source).value

    def complete(self, text):
        reply = self.client.complete(text, reply=True, timeout=60)["content"]
        return [text[: reply["cursor_start"]] + match for match in reply["matches"]]
