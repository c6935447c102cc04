"""What is particular to Ray: large results, secrets, tokens and resources."""

import os
from pathlib import Path

import httpx
import pytest
from backends.sites import use_s3
from support import cli, cli_json, until, until_logged

from jupyterlab_jobs.blobs import BlobStore
from jupyterlab_jobs.model.job import Reason, Status

pytestmark = pytest.mark.on("ray")

LARGE = "head -c 40000000 /dev/urandom >model.bin; cksum <model.bin"


@pytest.fixture
def ray(site):
    """Ray's own API, as an administrator would use it."""
    backend = site.cluster.backend
    headers = {"Authorization": f"Bearer {Path(backend['token-file']).read_text().strip()}"}
    with httpx.Client(base_url=backend["address"], headers=headers, trust_env=False) as http:
        yield http


def checksum(path):
    return os.popen(f"cksum <{path}").read()


def test_large_results_wait_on_the_node_until_there_is_a_store(site, client):
    done = site.run(LARGE, code=1)
    assert "too large for Ray's log" in done.stderr
    assert "`store`" in done.stderr
    [job] = client.jobs()
    assert (job.status, job.results_held) == (Status.COMPLETED, True)
    site.configure(store=str(store := site.cluster.shared / "store"))
    cli("download-files", job.id)
    assert checksum("model.bin") == done.stdout
    assert (client.get(job.id).results_held, client.get(job.id).message) == (False, None)
    assert not (store / job.id).exists()
    until(lambda: not site.files("jobs"))


def test_held_results_survive_a_fetch_that_fails(site, client, home):
    done = site.run(LARGE, code=1)
    [job] = client.jobs()
    site.configure(store=str(site.cluster.shared / "store"))
    # With a folder in its place, the first chunk cannot be stored here.
    (obstacle := BlobStore(home.blobs).path(job.results)).mkdir(parents=True)
    assert cli("download-files", job.id, code=None).returncode
    until(lambda: not site.files("jobs"))
    obstacle.rmdir()
    home.service_log.write_text("")
    cli("download-files", job.id)
    assert checksum("model.bin") == done.stdout


@pytest.mark.on_demand
@pytest.mark.own_service
def test_an_s3_store_carries_large_payloads_with_no_account_on_the_node(site, s3, monkeypatch):
    use_s3(site, s3, monkeypatch, store=f"s3://{s3.bucket}/my store")
    assert "FAILED" not in cli("doctor", "far").stdout
    Path("in.bin").write_bytes(os.urandom(130 << 20))
    done = site.run(f"cksum <in.bin; {LARGE}; env | grep AWS_SECRET; true")
    assert done.stdout == checksum("in.bin") + checksum("model.bin")


def test_ray_shows_no_secret_and_keeps_no_record(site, ray, client, monkeypatch):
    monkeypatch.setenv("API_KEY", secret := os.urandom(8).hex())
    job_id = site.detach("echo $API_KEY; sleep 600", "--secret", "API_KEY")
    until_logged(client, job_id, "***")
    route = f"/api/jobs/{client.get(job_id).engine_id}"
    assert ray.get(route).json()["status"] == "RUNNING"
    assert secret not in ray.get(route).text + site.sh("grep -rh . /tmp/ray/*/runtime_resources")
    ray.post(f"{route}/stop")
    ended = client.wait(job_id)
    assert (ended.status, ended.message) == (Status.STOPPED, "It was stopped in Ray.")
    until(lambda: ray.get(route).status_code == 404)


def test_a_job_whose_node_program_dies_is_stopped_and_its_files_are_fetched(site, client):
    job_id = site.detach(
        "echo half >half.txt; echo $$ $(cut -d' ' -f4 /proc/$PPID/stat); sleep 600"
    )
    shell, program = until_logged(client, job_id, "\n").split()
    site.sh(f"kill -9 {program}")
    assert client.wait(job_id).reason is Reason.LOST
    assert not site.is_running(shell)
    cli("download-files", job_id)
    assert Path("half.txt").read_text() == "half\n"


@pytest.mark.own_service
def test_the_token_may_come_from_the_environment_and_a_wrong_one_is_reported(site, monkeypatch):
    site.configure(token_file=None)
    monkeypatch.setenv("RAY_AUTH_TOKEN", "wrong")
    assert "wants another token" in cli("doctor", "far", code=1).stdout
    assert cli_json("instances")["backends"][1]["state"] == "needs_sign_in"
    monkeypatch.setenv("RAY_AUTH_TOKEN", Path(site.cluster.backend["token-file"]).read_text())
    cli("doctor", "far")


def test_what_ray_cannot_give_is_refused(site):
    assert "Leave --disk out" in site.run(":", "--disk", "1GB", code=2).stderr
    assert "accelerator_type:V100" in site.run(":", "--gpu-type", "v100", code=2).stderr
    assert "custom resource" in site.run(":", "--option", "queue=fast", code=2).stderr
