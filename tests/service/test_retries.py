"""Retries, stalls, the webhook, and the record of a job's resource usage."""

import asyncio
import json
import os
import signal
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
from support import cli, cli_json, detach, kill_process, log_of, until, until_logged

from jupyterlab_jobs.backends.node.schedulers.host import HostSettings
from jupyterlab_jobs.backends.ssh import connector
from jupyterlab_jobs.model.errors import UnreachableError
from jupyterlab_jobs.model.job import Reason, Status, new_id
from jupyterlab_jobs.model.spec import JobSpec, Submission
from jupyterlab_jobs.service.context import ServiceContext

COUNTING = 'echo x >>"$JUPYTERLAB_JOBS_CHECKPOINTS/n"; n=$JUPYTERLAB_JOBS_ATTEMPT; echo try $n; '


@pytest.fixture
def webhook_posts(configure):
    """The bodies that a webhook has accepted. It refuses the first request with 503."""
    posts, refusals = [], [503]

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(refusals.pop() if refusals else posts.append(body) or 200)
            self.end_headers()

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        configure(f"webhook: http://127.0.0.1:{server.server_port}/hidden-path")
        yield posts
        server.shutdown()


def test_a_retry_has_fresh_inputs_the_checkpoints_and_a_log_of_its_own(client, write):
    write({"in.txt": "a"})
    script = f'{COUNTING} printf b >>in.txt; [ $n = 3 ] && wc -l <"$JUPYTERLAB_JOBS_CHECKPOINTS/n"'
    done = cli("run", "--retries", 5, "--", "sh", "-c", script)
    assert done.stdout == "try 1\ntry 2\ntry 3\n3\n"
    assert "Attempt 2 failed. The command exited with code 1." in done.stderr
    assert Path("in.txt").read_text() == "ab"
    [job] = client.jobs()
    assert (job.attempt, job.max_attempts, [a.exit_code for a in job.attempts]) == (3, 6, [1, 1])
    assert cli("logs", job.id).stdout == "try 3\n3\n"
    assert cli("logs", job.id, "--attempt", 2, "--follow").stdout == "try 2\n"
    assert cli("logs", job.id, "--attempt", 1, "--tail", 50).stdout == "try 1\n"
    assert cli("logs", job.id, "--attempt", "all").stdout == done.stdout
    assert "from 1 to 3" in cli("logs", job.id, "--attempt", 4, code=2).stderr


def test_retries_run_out_and_share_one_time_limit(client):
    assert cli("run", "--retries", 1, "--", "sh", "-c", "echo a; exit 7", code=7).stdout == "a\na\n"
    script = "sleep $JUPYTERLAB_JOBS_ATTEMPT; false"
    cli("run", "--retries", 9, "--timeout", "2.5s", "--", "sh", "-c", script, code=143)
    assert (client.jobs()[0].reason, client.jobs()[0].attempt) == (Reason.TIMEOUT, 2)


def test_a_killed_job_is_not_retried(client):
    job_id = detach("trap 'exit 1' TERM; echo up; sleep 600", "--retries", 3)
    until_logged(client, job_id, "up")
    cli("kill", job_id)
    assert (client.get(job_id).reason, client.get(job_id).attempt) == (Reason.KILLED, 1)


def test_a_cell_is_retried_from_the_same_variables(kernel):
    kernel.run("import os\nseen = []")
    shown = kernel.run(
        "%%remote_job --retries 1\nseen.append(n := os.environ['JUPYTERLAB_JOBS_ATTEMPT'])\n"
        "assert n == '2', 'too early'"
    )
    assert "too early" in shown.stderr
    assert kernel.value("seen") == "['2']"


@pytest.mark.own_service
def test_a_lost_job_is_retried_by_the_next_service(client):
    job_id = detach(
        f"{COUNTING} [ $n = 2 ] || {{ printf 'pid %s.' $PPID; sleep 600; }}", "--retries", 1
    )
    runner = until_logged(client, job_id, ".").split()[-1].rstrip(".")
    cli("service", "stop")
    kill_process(int(runner))
    ended = client.wait(job_id)
    assert (ended.status, ended.attempt, ended.attempts[0].reason) == ("completed", 2, Reason.LOST)
    assert cli("logs", job_id).stdout == "try 2\n"


def test_a_job_that_a_shutdown_ends_before_its_runner_is_retried(client):
    script = f"{COUNTING} [ $n = 2 ] || {{ echo $PPID $$ up; exec sleep 600; }}"
    job_id = detach(script, "--retries", 1)
    runner, program = map(int, until_logged(client, job_id, "up").split()[-3:-1])
    os.kill(runner, signal.SIGSTOP)
    os.kill(program, signal.SIGTERM)
    until(lambda: Path(f"/proc/{program}/stat").read_text().split()[2] == "Z")
    os.kill(runner, signal.SIGTERM)
    os.kill(runner, signal.SIGCONT)
    ended = client.wait(job_id)
    assert (ended.status, [a.reason for a in ended.attempts]) == ("completed", [Reason.LOST])


@pytest.mark.own_service
def test_a_forced_kill_stays_forced_for_the_next_service(home, folder):
    async def scenario():
        first, spec = ServiceContext(home), JobSpec("x", str(folder), command=["true"])
        job = await first.jobs.submit(Submission(new_id(), spec))
        first.live.kill(job, force=True)
        second = ServiceContext(home)
        second.live.kill(job)
        assert second.live[job.id].pending_kill.force

    home.create()
    asyncio.run(scenario())


@pytest.mark.parametrize(("has_master", "second"), [(0, "needs_sign_in"), (1, "unreachable")])
@pytest.mark.own_service
def test_a_silent_second_factor_is_not_tried_for_ever(
    home, tmp_path, monkeypatch, has_master, second
):
    stand_in = tmp_path / "ssh"
    stand_in.write_text(
        f'#!/bin/sh\ncase "$*" in *"-O check"*) touch "$0.asked"; exit {1 - has_master};; esac\n'
        'until rm "$0.asked" 2>/dev/null; do sleep 0.02; done; sleep 0.3\n'
        "echo Connection to box port 22 timed out >&2; exit 255"
    )
    stand_in.chmod(0o755)
    monkeypatch.setattr(connector, "_SIGN_IN_SECONDS", 0)
    settings = HostSettings(name="box", type="host", ssh="box.invalid")

    async def failures():
        connecting = connector.Connector(settings, home, tmp_path / "refused", lambda: None)
        for code in ("unreachable", second):
            with pytest.raises(UnreachableError) as raised:
                await connecting.connect({"PATH": f"{tmp_path}:{os.defpath}"}, now=True)
            assert raised.value.code == code

    asyncio.run(failures())


@pytest.mark.own_service
def test_a_stall_is_reported_while_it_lasts(client, gate, webhook_posts, tmp_path, home):
    script = f"{gate.sh}; until [ -e {tmp_path}/end ]; do echo on; sleep 0.05; done"
    job_id = detach(script, "--stall", "0.5s", "--name", "<!channel>")
    until(lambda: client.get(job_id).reason is Reason.STALLED)
    assert client.get(job_id).status is Status.RUNNING
    until(lambda: webhook_posts)
    gate.open()
    until(lambda: client.get(job_id).reason is None)
    (tmp_path / "end").touch()
    until(lambda: webhook_posts[-1]["event"] == "ended")
    assert webhook_posts[0]["event"] == "stalled"
    assert webhook_posts[-1]["text"] == f"Job {job_id} (&lt;!channel&gt;) completed."
    assert webhook_posts[-1]["job"]["id"] == job_id
    assert "printed nothing for 0.5s" in log_of(client, job_id)
    assert "hidden-path" not in home.service_log.read_text()


@pytest.mark.own_service
def test_a_stalled_job_is_killed_or_restarted(client, webhook_posts):
    said = cli("run", "--stall", "0.3s:kill", "--retries", 2, "--", "sleep", 600, code=143).stderr
    assert "printed nothing for 0.3s" in said
    assert (client.jobs()[0].reason, client.jobs()[0].attempt) == (Reason.STALLED, 1)
    script = f"{COUNTING} [ $n = 2 ] || sleep 600"
    assert cli("run", "--stall", "1s:restart", "--", "sh", "-c", script).stdout == "try 1\ntry 2\n"
    until(lambda: [post["event"] for post in webhook_posts] == ["stalled", "ended"] * 2)
    assert "Did you mean 'kill'" in cli("run", "--stall", "1m:kil", "--", "true", code=2).stderr


@pytest.mark.own_service
def test_usage_is_recorded_and_outlives_the_job(client, configure, tmp_path, monkeypatch):
    stand_in = tmp_path / "bin" / "nvidia-smi"
    stand_in.parent.mkdir()
    stand_in.write_text('#!/bin/sh\ncase $1 in *utilization*) echo "80, 2048";; *) echo T4;; esac')
    stand_in.chmod(0o755)
    monkeypatch.setenv("PATH", f"{stand_in.parent}:{os.environ['PATH']}")
    configure(
        "backends: {local: {gpu-ids: [0]}}\ninstances: {gpu: {gpus: 1, price-per-hour: 3600}}"
    )
    work = "import time\nx = b'x' * (200 << 20)\nwhile time.process_time() < 1.3: pass"
    cli("run", "--instance", "gpu", "--", sys.executable, "-c", work)
    cli("run", "--", "true")
    job = client.jobs()[1]
    assert 1.3 <= job.usage.cpu_seconds < 2.5
    assert job.usage.seconds >= 1.3
    assert 200 << 20 < job.usage.peak_memory < 300 << 20
    assert (job.usage.gpu_percent, job.usage.peak_gpu_memory, job.gpu_model) == (80, 2 << 30, "T4")
    cli("delete", job.id)
    priced, free = cli_json("usage", "--since", "1d")
    assert (priced["group"], free["group"]) == (["gpu"], ["local"])
    assert priced["cost"] == pytest.approx(job.usage.seconds)
    assert priced["gpu_hours"] == priced["hours"]
    [whole] = cli_json("usage", "--by", "notebook,month")
    assert (whole["jobs"], whole["group"][0]) == (2, job.folder)
    assert cli_json("usage", "--until", "2020-01-01") == []
    assert "price-per-hour" in cli("usage").stderr
