"""The stand-in has each known oddity of ML Space, and the vendor's client works with it."""

import json
import subprocess
import sys

import clusters
import httpx
import pytest
from clusters.mlspace import IMAGE, vendors_client
from software import or_skip
from support import until

pytestmark = pytest.mark.xdist_group("mlspace-stand-in")

REGION = {"region": "SR006"}
JOB = {"base_image": IMAGE, "instance_type": "cpu.2C.8G", "type": "binary", **REGION}


@pytest.fixture(scope="module")
def running(request):
    with or_skip(request, clusters.start("mlspace")) as cluster:
        yield cluster


@pytest.fixture
def cloud(running):
    running.control("reset")
    running.control("set", hidden_seconds=0)
    return running


@pytest.fixture
def http(cloud):
    keys = cloud.keys
    with httpx.Client(base_url=cloud.endpoint, trust_env=False, verify=False) as http:
        account = {"client_id": keys["key_id"], "client_secret": keys["key_secret"]}
        token = http.post("service_auth", json=account).json()["token"]["access_token"]
        http.headers["authorization"] = f"Bearer {token}"
        http.headers["x-api-key"] = keys["x_api_key"]
        http.headers["x-workspace-id"] = keys["x_workspace_id"]
        yield http


def submit(http, script, **fields):
    return http.post("jobs", json={**JOB, "script": script, **fields}).json()["job_name"]


def status(http, name):
    return http.get(f"jobs/{name}").raise_for_status().json()["status"]


def ended(http, script, **fields):
    name = submit(http, script, **fields)
    until(lambda: status(http, name) not in ("pending", "running"))
    return name


def log(http, name, **query):
    return http.get(f"jobs/{name}/logs", params=REGION | query).raise_for_status().text


def test_an_unknown_job_and_a_new_one_are_not_found_with_a_200(cloud, http):
    assert status(http, "lm-mpi-job-none") == "job not found"
    cloud.control("set", hidden_seconds=600)
    name = submit(http, "true")
    assert status(http, name) == "job not found"
    cloud.control("set", hidden_seconds=0)
    until(lambda: status(http, name) == "succeeded")


def test_a_queued_job_has_no_start_and_prose_for_a_log(cloud, http):
    cloud.control("set", is_paused=True)
    name = submit(http, "true")
    assert http.get(f"jobs/{name}").json()["running_at"] == 0
    assert "in queue. Try later" in log(http, name)
    cloud.control("set", is_paused=False)
    until(lambda: http.get(f"jobs/{name}").json()["running_at"])


def test_the_list_needs_a_region_and_comes_in_pages(cloud, http):
    cloud.control("set", is_paused=True)
    names = [submit(http, "true") for _ in range(3)]
    assert http.get("jobs").json()["jobs"] == []
    page = http.get("jobs", params={**REGION, "offset": 1, "limit": 1}).json()["jobs"]
    assert [(job["job_name"], job["status"]) for job in page] == [(names[1], "Pending")]


def test_a_log_needs_a_region_and_its_tail_is_backwards(http):
    name = ended(http, "seq 3")
    assert http.get(f"jobs/{name}/logs").status_code == 422
    assert log(http, name, tail=2, verbose=False) == "[1,0]<stdout>:3\n[1,0]<stdout>:2\n"


def test_a_log_has_both_streams_and_when_verbose_times_and_service_lines(http):
    lines = log(http, ended(http, "sh -c 'pwd; pwd >&2'")).splitlines()
    times, texts = zip(*(line.split(" ", 1) for line in lines), strict=True)
    assert all(len(each.partition(".")[2]) == len("123456789Z") for each in times)
    assert set(texts) == {
        "All workers are ready",
        *(f"[1,0]<{stream}>:/home/jovyan" for stream in ("stdout", "stderr")),
    }


def test_a_log_may_break_starts_from_the_top_and_expires(cloud, http):
    name = ended(http, "seq 9")
    whole = log(http, name)
    cloud.control("set", logs_to_break=1)
    with pytest.raises(httpx.RemoteProtocolError):
        log(http, name)
    assert log(http, name) == whole
    cloud.control("change", name=name, is_log_expired=True)
    assert "No such job" in log(http, name)


def test_a_kill_always_says_deleted_and_the_job_stays_listed(http):
    name = submit(http, "sleep 600")
    for target in (name, name, "lm-mpi-job-none"):
        reply = http.delete(f"jobs/{target}", params=REGION).json()
        assert (reply["status"], type(reply["deleted_at"])) == ("deleted", str)
    until(lambda: status(http, name) == "deleted")
    assert http.get("jobs", params=REGION).json()["count"] == 1


@pytest.mark.parametrize("script", ["", "/home/jovyan/none.py"])
def test_a_wrong_script_takes_a_node_and_then_fails(http, script):
    reply = http.get(f"jobs/{ended(http, script, type='horovod')}").json()
    assert (reply["status"], reply["error_code"], reply["error_message"]) == ("failed", 0, "")
    assert reply["running_at"]


def test_by_default_a_command_runs_once_for_each_gpu(cloud, http):
    cloud.control("set", types=[kind := "a100.2gpu.80vG.24C.192G"])
    name = ended(http, "echo ran", instance_type=kind)
    assert (status(http, name), log(http, name).count("ran")) == ("completed", 2)


def test_each_refusal_has_its_status(cloud, http):
    for code, fields in {
        445: {"script": "true && true"},
        422: {"script": "true", "n_gpus": 1},
        409: {"script": "true", "base_image": "none:1"},
        400: {"script": "true", "instance_type": "g1.1"},
    }.items():
        assert http.post("jobs", json=JOB | fields).status_code == code
    assert http.get("instance_types/SR003/available").status_code == 405
    assert http.get("instance_types/SR004/available").status_code == 404
    assert http.get("jobs", headers={"x-api-key": "wrong"}).json()["error_code"] == 10
    cloud.control("expire_tokens")
    assert http.get("jobs").json()["error_code"] == 20
    assert cloud.control("jobs") == []


@pytest.mark.on_demand
def test_the_vendors_client_runs_a_job(cloud, tmp_path):
    """It has no address of its own: it calls only the profile's, and gets no proxy."""
    cloud.write_profile(tmp_path / ".mls")
    variables = {"HOME": str(tmp_path), "PYTHONPATH": str(vendors_client()), "LANG": "C.UTF-8"}

    def mls(*words):
        command = [sys.executable, "-S", "-m", "mls.cli", *words, "-E", cloud.endpoint]
        return subprocess.check_output(command, env=variables, cwd=tmp_path, text=True)

    def start(script):
        environment, resource = {"image": IMAGE}, {"instance_type": "cpu.2C.8G", "processes": 1}
        job = {"type": "binary", "script": script, "environment": environment, "resource": resource}
        (tmp_path / "job.yaml").write_text(json.dumps({"job": job}))
        return json.loads(mls("job", "submit", "-c", "job.yaml"))["job_name"]

    def wait(name, word):
        until(lambda: json.loads(mls("job", "status", name))["status"] == word)

    wait(first := start("sh -c 'echo hello; touch made'"), "succeeded")
    assert "[1,0]<stdout>:hello" in mls("job", "logs", first)
    assert (cloud.nfs / "made").exists()
    wait(second := start("sleep 600"), "running")
    wait(third := json.loads(mls("job", "restart", second))["job_name"], "running")
    assert json.loads(mls("job", "kill", third))["status"] == "deleted"
    wait(third, "deleted")
    listed = json.loads(mls("job", "list"))["jobs"]
    assert [job["status"] for job in listed] == ["Succeeded", "Stopped", "Deleted"]
    assert first in mls("job", "table")
