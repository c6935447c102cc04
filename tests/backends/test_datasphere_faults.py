"""DataSphere costs money: whatever breaks, a job runs once, and is neither lost nor misreported."""

import subprocess
from pathlib import Path

import pytest
from support import CLI, cli, kill_process, log_of, until, until_logged

from jupyterlab_jobs.model.job import Reason, Status

pytestmark = pytest.mark.on("datasphere")


def runs(site):
    return [job["runs"] for job in site.cluster.jobs()]


def in_background(script):
    """`run` waits until its job has arrived, even with --detach."""
    return subprocess.Popen([*CLI, "run", "--", "sh", "-c", script], stdout=subprocess.DEVNULL)


def running(site, client, script="", *options):
    gate = site.gate()
    job_id = site.detach(f"echo half >half.txt; echo up; {gate.sh}; {script}", *options)
    until_logged(client, job_id, "up")
    return until(lambda: client.get(job_id).started_at and client.get(job_id)), gate


def test_lost_answers_and_rate_limits_make_no_second_job(site):
    cluster = site.cluster
    site.run(":")  # so that the job to withdraw is on the list's second page
    cluster.behave(page_size=1)
    cluster.fail("Jobs.Create", "DEADLINE_EXCEEDED", after=True)
    cluster.fail("Jobs.Execute", "UNAVAILABLE", after=True)
    cluster.fail("Jobs.Get", "RESOURCE_EXHAUSTED", times=2)
    cluster.fail("PUT", 429)
    assert site.run("echo once | tee out.txt").stdout == "once\n"
    assert Path("out.txt").read_text() == "once\n"
    assert runs(site) == [1, 1]
    assert [cluster.calls().count(f"Jobs.{c}") for c in ("Create", "List", "Delete")] == [3, 2, 1]


@pytest.mark.parametrize(
    ("call", "code", "has_run"),
    [
        pytest.param("PUT", 503, False, marks=pytest.mark.on_demand),
        ("Jobs.Execute", "UNAVAILABLE", True),
    ],
)
def test_a_service_that_dies_while_it_submits_leaves_one_job(site, client, call, code, has_run):
    site.cluster.fail(call, code, times=1000, after=has_run)
    submitting = in_background("echo once")
    until(lambda: call in site.cluster.calls())
    submitting.kill()  # first, or it would start another service
    submitting.wait()
    kill_process(client.status()["pid"])
    site.cluster.recover()
    [job] = client.jobs()
    assert client.wait(job.id).status is Status.COMPLETED
    assert (log_of(client, job.id), runs(site)) == ("once\n", [1])
    assert site.cluster.calls().count("Jobs.Create") == 1


@pytest.mark.on_demand
@pytest.mark.parametrize(("call", "code"), [("PUT", 503), ("Jobs.Execute", "UNAVAILABLE")])
def test_a_job_that_is_killed_on_its_way_is_withdrawn(site, client, call, code):
    site.cluster.fail(call, code, times=1000)
    submitting = in_background("echo never")
    until(lambda: call in site.cluster.calls())
    [job] = client.jobs()
    client.kill(job.id)
    assert (client.wait(job.id).reason, site.cluster.jobs()) == (Reason.KILLED, [])
    submitting.wait()


@pytest.mark.on_demand
def test_an_upload_whose_address_has_expired_gets_a_new_one(site):
    site.cluster.fail("PUT", 403)
    assert site.run("echo once").stdout == "once\n"
    assert runs(site) == [1]


@pytest.mark.on_demand
def test_a_job_that_may_not_start_is_failed_and_withdrawn(site):
    site.cluster.fail("Jobs.Execute", "FAILED_PRECONDITION")
    assert "billing account" in site.run(":", code=1).stderr
    assert site.cluster.jobs() == []


@pytest.mark.parametrize("breaks", [True, pytest.param(False, marks=pytest.mark.on_demand)])
def test_a_log_stream_that_keeps_ending_loses_and_repeats_nothing(site, client, breaks):
    site.cluster.behave(stream_replies=1, stream_breaks=breaks)
    job_id = site.detach(f"seq -f 'é%g' 30000; echo end; {site.gate().sh}")
    expected = "".join(f"é{n}\n" for n in range(1, 30001))
    assert until_logged(client, job_id, "end\n") == f"{expected}end\n"
    assert site.cluster.calls().count("Jobs.ReadLogs") > 2


def test_a_kill_counts_only_when_the_status_shows_it(site, client):
    site.cluster.behave(ignored_cancels=1000, collects_when_cancelled=False, failure_is_error=True)
    job, _ = running(site, client)
    client.kill(job.id)
    until(lambda: site.cluster.calls().count("Jobs.Cancel") > 2)
    assert client.get(job.id).status is Status.STOPPING
    site.cluster.behave(ignored_cancels=0)
    assert client.wait(job.id).reason is Reason.KILLED
    assert site.cluster.jobs()[0]["status"] == "CANCELLED"
    cli("download-files", job.id)
    assert Path("half.txt").read_text() == "half\n"


def test_a_job_that_vanishes_is_shown_so_and_not_forgotten(site, client):
    job, _ = running(site, client, "", "--retries", 1)
    site.cluster.act("forget", job.engine_id)
    until(lambda: client.get(job.id).is_unreachable)
    assert client.get(job.id).status is Status.RUNNING
    assert f"delete --force {job.id}" in client.get(job.id).message
    cli("delete", "--force", job.id)
    assert site.cluster.calls().count("Jobs.Create") == 1


@pytest.mark.on_demand
def test_a_lost_machine_is_retried_if_asked_and_a_cancellation_there_is_not(site, client):
    job, _ = running(site, client, "", "--retries", 2)
    site.cluster.act("crash", job.engine_id)
    until(lambda: log_of(client, job.id) == "up\n" and runs(site) == [1, 1])
    until(lambda: client.get(job.id).status is Status.RUNNING)
    site.cluster.act("cancel", client.get(job.id).engine_id)
    ended = client.wait(job.id)
    assert (ended.reason, ended.message) == (Reason.KILLED, "It was cancelled in DataSphere.")
    assert [attempt.reason for attempt in ended.attempts] == [Reason.LOST]
    assert "The VM was lost. " in ended.attempts[0].message
    assert "checkpoints are gone" in ended.attempts[0].message


@pytest.mark.on_demand
def test_with_no_replay_and_no_outputs_the_stored_log_tells_the_end(site, client):
    site.cluster.behave(collects_when_cancelled=False)
    job, _ = running(site, client)
    kill_process(client.status()["pid"])
    site.cluster.behave(replays_logs=False)
    site.cluster.act("cancel", job.engine_id)
    until(lambda: site.cluster.jobs()[0]["status"] == "CANCELLED")
    cli("attach", job.id, code=143)
    assert Path("half.txt").read_text() == "half\n"


@pytest.mark.on_demand
def test_results_that_have_expired_are_not_paid_for_again(site, client):
    job, gate = running(site, client, "", "--retries", 1)
    kill_process(client.status()["pid"])
    gate.open()
    until(lambda: site.cluster.jobs()[0]["status"] == "SUCCESS")
    site.cluster.act("expire", job.engine_id)
    ended = client.wait(job.id)
    assert (ended.status, runs(site)) == (Status.FAILED, [1])
    assert "deleted its results" in ended.message


def test_a_failure_in_either_shape_has_its_code_and_its_secrets_are_removed(site, monkeypatch):
    site.cluster.behave(failure_is_error=True, damaged_downloads=1)
    monkeypatch.setenv("API_KEY", "hunter2hunter2")
    site.run("echo part >part.txt; exit 7", "--secret", "API_KEY", code=7)
    assert Path("part.txt").read_text() == "part\n"
    [there] = site.cluster.jobs()
    assert (there["status"], there["data_cleared"]) == ("ERROR", True)
