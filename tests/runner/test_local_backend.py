"""The local queue, and every way in which a job can end."""

import json
import os
import signal
import subprocess
import sys

import psutil
import pytest
from support import (
    Gate,
    Running,
    cli,
    detach,
    is_running,
    kill_process,
    log_of,
    until,
    until_logged,
)

from jupyterlab_jobs.backends.local.machine import Capacity, Demand
from jupyterlab_jobs.model.job import Outcome, Reason, Usage
from jupyterlab_jobs.model.results import CellError, CellResults
from jupyterlab_jobs.model.spec import JobSpec, Private
from jupyterlab_jobs.runner.outcomes import ExitInfo, outcome_of
from jupyterlab_jobs.runner.process.tree import ProcessTree
from jupyterlab_jobs.storage.records import from_json, to_json

pytestmark = pytest.mark.usefixtures("home")

# Leaves the session, is orphaned, ignores SIGTERM and has no environment.
DAEMON = """(setsid env -i sh -c 'trap "" TERM; echo daemon $$; exec sleep 600' &)"""


def submit(client, folder, script, **more):
    return client.submit(
        JobSpec("test", str(folder), command=["sh", "-c", script], **more), Private()
    ).id


def pid_after(client, job_id, word):
    return int(until_logged(client, job_id, f"{word} ").split(f"{word} ")[1].split()[0])


def runner_pid(home, job_id):
    return json.loads(home.job(job_id).started.read_text())["pid"]


def test_the_queue_shows_places_and_admits_in_order(client, tmp_path):
    gates = [Gate(tmp_path / f"gate{i}") for i in range(4)]
    ids = [detach(gate.sh) for gate in gates]

    def places():
        return [(job.status.value, job.queue_position) for job in map(client.get, ids)]

    until(lambda: places() == [("running", None)] * 2 + [("queued", 1), ("queued", 2)])
    assert client.get(ids[2]).reason == "resources"
    gates[0].open()
    until(lambda: places()[2:] == [("running", None), ("queued", 1)])
    cli("kill", ids[3])
    assert (client.get(ids[3]).status, client.get(ids[3]).started_at) == ("stopped", None)


@pytest.mark.own_service
def test_gpus_are_handed_out_exclusively(client, configure, tmp_path):
    configure("backends: {local: {cpus: 8, gpu-ids: [0, 1]}}")
    gates = [Gate(tmp_path / f"gate{i}") for i in range(3)]
    ids = [detach(f"echo [$CUDA_VISIBLE_DEVICES]; {gate.sh}", "--gpus", 1) for gate in gates]
    assert [until_logged(client, job_id, "]") for job_id in ids[:2]] == ["[0]\n", "[1]\n"]
    assert "GPUs" in until(lambda: client.get(ids[2]).message)
    # A job that needs none passes it, and sees none. The service's restart forgets nothing.
    kill_process(client.status()["pid"])
    assert (
        cli("run", "--gpus", 0, "--", "sh", "-c", "echo [$CUDA_VISIBLE_DEVICES]").stdout == "[]\n"
    )
    assert client.get(ids[2]).status == "queued"
    gates[1].open()
    assert until_logged(client, ids[2], "]") == "[1]\n"


@pytest.mark.own_service
def test_gpus_come_from_the_driver_and_what_the_submitter_sees(configure, tmp_path, monkeypatch):
    configure("")
    stand_in = tmp_path / "bin" / "nvidia-smi"
    stand_in.parent.mkdir()
    stand_in.write_text("#!/bin/sh\necho '0, GPU-aa'; echo '1, GPU-bb'; echo '2, GPU-cc'")
    stand_in.chmod(0o755)
    monkeypatch.setenv("PATH", f"{stand_in.parent}:{os.environ['PATH']}")
    show = ["--", "sh", "-c", "echo $CUDA_VISIBLE_DEVICES"]
    assert cli("run", "--gpus", 3, *show).stdout == "GPU-aa,GPU-bb,GPU-cc\n"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-cc,1")
    done = cli("run", "--gpus", 3, *show)
    assert done.stdout == "GPU-bb,GPU-cc\n"
    assert "asks for 3 GPUs; on local it runs with 2 GPUs" in done.stderr
    assert cli("run", *show).stdout == "GPU-cc,1\n"


def test_a_large_job_is_not_starved_by_small_ones():
    room = Capacity(cpus=4, memory=100)
    room.take(Demand(cpus=1), [])
    assert room.consider(Demand(cpus=4)).waits_for == ["CPUs"]
    assert room.consider(Demand(cpus=1)).waits_for == ["CPUs"]


def test_memory_is_reserved():
    room = Capacity(cpus=4, memory=100)
    verdicts = [room.consider(Demand(cpus=1, memory=memory)) for memory in (60, 60, 0)]
    assert [verdict.waits_for for verdict in verdicts] == [[], ["memory"], []]


def test_the_first_instance_that_fits_is_taken(client, configure):
    configure("instances: {small: {cpus: 1}}")
    job = client.wait(detach("true", "--instance", "g2.8,small"))
    assert (job.instance, job.notices) == ("small", [])


def test_kill_gives_a_grace_period_and_ends_daemons(client, folder):
    script = f"trap 'echo saving; exit 0' TERM; {DAEMON}; echo ready; sleep 600 & wait"
    job_id = submit(client, folder, script, grace=1)
    daemon = pid_after(client, job_id, "daemon")
    cli("kill", job_id)
    job = client.get(job_id)
    assert (job.status, job.reason) == ("stopped", "killed")
    assert "saving" in log_of(client, job_id)
    assert not is_running(daemon)
    cli("wait", job_id, code=1)


def test_force_skips_the_grace_period(client, folder):
    job_id = submit(client, folder, "trap '' TERM; echo ready; sleep 600", grace=3600)
    until_logged(client, job_id, "ready")
    assert client.kill(job_id).status == "stopping"
    cli("kill", "--force", job_id)
    assert client.get(job_id).exit_code == 128 + signal.SIGKILL


def test_what_a_finished_job_left_running_is_ended(client, folder, gate):
    job_id = submit(client, folder, f"{DAEMON}; {gate.sh}", grace=0.2)
    daemon = pid_after(client, job_id, "daemon")
    gate.open()
    assert client.wait(job_id).status == "completed"
    assert not is_running(daemon)


@pytest.mark.own_service
def test_the_runner_enforces_the_time_limit_with_no_service(client, home):
    job_id = detach("echo pid $$; exec sleep 600", "--timeout", "2s")
    pid = pid_after(client, job_id, "pid")
    cli("service", "stop")
    until(home.job(job_id).outcome.exists)
    assert not is_running(pid)
    job = client.wait(job_id)
    assert (job.status, job.reason) == ("failed", "timeout")


def test_a_segfault_is_named(client):
    done = cli("run", "--", sys.executable, "-c", "import ctypes; ctypes.string_at(0)", code=139)
    assert "SIGSEGV" in done.stderr
    assert client.jobs()[0].status == "failed"


def test_an_outside_sigkill_is_named(client):
    job_id = detach("echo pid $$; exec sleep 600")
    kill_process(pid_after(client, job_id, "pid"))
    job = client.wait(job_id)
    assert (job.status, job.exit_code) == ("failed", 137)
    assert "SIGKILL" in job.message


def test_a_sigkill_while_memory_ran_out_is_told_apart():
    spec = JobSpec("test", "/", command=["true"])
    for code, reason in ((-9, Reason.OUT_OF_MEMORY), (1, Reason.ERROR)):
        exit_info = ExitInfo(code, None, None, Usage(), memory_ran_out=True)
        assert outcome_of(spec, exit_info, None).reason is reason


def test_a_shell_is_signalled_before_the_command_that_it_waits_for(client):
    job_id = detach("for n in $(seq 30); do (sleep 600; echo went on) & done; echo up; wait")
    until_logged(client, job_id, "up")
    tree = ProcessTree(job_id)
    tree.has_wrapper = True  # Only what carries the job's id is a member.
    until(lambda: len(tree.members()) > 60)
    order = tree.members()
    for place, pid in enumerate(order):
        assert psutil.Process(pid).ppid() not in order[place:]
    cli("kill", job_id)
    assert "went on" not in log_of(client, job_id)


def test_a_child_that_is_born_after_the_listing_gets_the_signal_too(monkeypatch):
    command = ["sh", "-c", "sleep 60 & echo $!; wait"]
    with Running(command, stdout=subprocess.PIPE, start_new_session=True) as shell:
        child, tree = int(shell.stdout.readline()), ProcessTree("job")
        monkeypatch.setattr(tree, "members", lambda everything: [shell.pid])
        assert tree.send(signal.SIGTERM)
        until(lambda: not is_running(child), 30)


def test_a_killed_runner_leaves_no_process_and_keeps_the_files(client, home, folder):
    job_id = detach(
        "echo kept > partial.txt; (setsid sh -c 'echo pid $$; exec sleep 600' &); sleep 600"
    )
    orphan = pid_after(client, job_id, "pid")
    kill_process(runner_pid(home, job_id))
    job = client.wait(job_id)
    assert (job.status, job.reason) == ("failed", "lost")
    assert not is_running(orphan)
    cli("download-files", job_id)
    assert (folder / "partial.txt").read_text() == "kept\n"


def test_a_runner_that_is_told_to_end_fails_its_job(client, home):
    job_id = detach("echo up; sleep 600")
    until_logged(client, job_id, "up")
    os.kill(runner_pid(home, job_id), signal.SIGTERM)
    job = client.wait(job_id)
    assert (job.status, job.reason) == ("failed", "lost")


def test_a_missing_program_fails_the_set_up(client):
    assert "no-such-program" in cli("run", "--", "no-such-program", code=127).stderr
    assert client.jobs()[0].reason == "setup_failed"


def test_restart_stops_first_and_reuses_inputs_and_checkpoints(client, write, gate):
    write({"in.txt": "frozen"})
    script = f'cat in.txt; echo run >> "$JUPYTERLAB_JOBS_CHECKPOINTS/runs"; echo " up"; {gate.sh}'
    parent = detach(f'{script}; wc -l < "$JUPYTERLAB_JOBS_CHECKPOINTS/runs"')
    until_logged(client, parent, "up")
    write({"in.txt": "edited"})
    cli("restart", parent, "--instance", "nope", code=2)
    assert client.get(parent).status == "running"
    child = cli("restart", parent, "--instance", "c1.8").stdout.strip()
    assert (client.get(parent).status, client.get(parent).children) == ("stopped", [child])
    gate.open()
    job = client.wait(child)
    assert (job.parent, job.instance) == (parent, "c1.8")
    assert job.started_at > client.get(parent).finished_at
    assert log_of(client, child).split() == ["frozen", "up", "2"]


@pytest.mark.own_service
def test_a_job_sees_its_submitters_environment_not_the_services(client, monkeypatch):
    monkeypatch.setenv("ONLY_AT_FIRST", "1")
    client.status()
    monkeypatch.delenv("ONLY_AT_FIRST")
    monkeypatch.setenv("LATER", "2")
    script = "echo $ONLY_AT_FIRST-$LATER-$K-$JUPYTERLAB_JOBS_ATTEMPT-$JUPYTERLAB_JOBS_ID"
    done = cli("run", "--env", "K=a=b", "--", "sh", "-c", script)
    assert done.stdout == f"-2-a=b-1-{client.jobs()[0].id}\n"


def test_restarts_of_one_job_run_one_at_a_time(client, gate):
    parent = detach(f"echo up; {gate.sh}")
    first, second = (cli("restart", parent).stdout.strip() for _ in range(2))
    until_logged(client, first, "up")
    assert (client.get(second).reason, first in client.get(second).message) == ("parent", True)
    gate.open()
    assert client.wait(second).started_at > client.get(first).finished_at


def test_a_job_can_be_killed_when_the_request_cannot_be_written(client, home):
    job_id = detach("echo up; sleep 600")
    until_logged(client, job_id, "up")
    home.job(job_id).stop.mkdir()  # fails the write, as a full disk would
    cli("kill", job_id)
    assert client.get(job_id).status == "stopped"


def test_a_cell_that_an_outside_signal_interrupted_counts_as_signalled():
    spec, exit_info = JobSpec("", "/", command=["true"]), ExitInfo(1, None, None, Usage())
    for name, is_signalled in (("JobStopped", True), ("JobStoppedByUser", False)):
        outcome = outcome_of(spec, exit_info, CellResults(error=CellError(name, "", [])))
        assert from_json(Outcome, to_json(outcome)).is_lost_or_signalled is is_signalled
    stored_by_an_earlier_release = {"status": "failed", "finished_at": "", "reason": "error"}
    for message, is_signalled in (("JobStopped", True), ("KeyError: 1", False), (None, False)):
        outcome = from_json(Outcome, {**stored_by_an_earlier_release, "message": message})
        assert outcome.is_lost_or_signalled is is_signalled
