"""What the service keeps from other users, web pages and processes, and slow readers."""

import os
import socket
import subprocess

import pytest
from support import cli, detach, kill_process, until, until_logged

from jupyterlab_jobs.model.job import Reason, Status
from jupyterlab_jobs.service.handlers.routes import ROUTES
from jupyterlab_jobs.storage.address import live_address

NOBODY = 65534


def test_a_page_of_another_origin_is_refused(api):
    """The browser has no token, and no CORS header lets it read a reply or send one."""
    for foreign in ({"Origin": "https://evil.example"}, {"Host": "evil.example"}):
        for method in ("GET", "POST", "OPTIONS"):
            reply = api.request(method, "jobs", headers={**foreign, "Authorization": ""})
            assert reply.status_code == 401
            assert not any(name.startswith("access-control") for name in reply.headers)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")
@pytest.mark.own_service
def test_another_user_reads_nothing_of_the_home(client, home):
    job_id = client.wait(detach("echo private")).id
    # From within the folder above it, since the test's own folders are closed to others too.
    home.root.parent.chmod(0o755)
    (home.root.parent / "open").write_text("seen")
    names = [path.relative_to(home.root.parent) for path in (home.address, home.job(job_id).output)]
    as_nobody = {"user": NOBODY, "group": NOBODY, "extra_groups": [], "cwd": home.root.parent}
    done = subprocess.run(["cat", "open", *names], capture_output=True, check=False, **as_nobody)
    assert (done.stdout, done.stderr.count(b"Permission denied")) == (b"seen", 2)


@pytest.mark.own_service
def test_no_route_shows_a_secret_or_a_file_outside_the_job(
    client, api, home, monkeypatch, tmp_path
):
    monkeypatch.setenv("KEY", "hunter2-xyzzy")
    (tmp_path / "outside").write_text("xyzzy")
    report = 'echo "{\\"$KEY\\": 1}" >>"$JUPYTERLAB_JOBS_METRICS"'
    link = 'ln -s "$(dirname "$JUPYTERLAB_JOBS_HOME")/outside" link'
    script = f'{link}; {report}; echo "Error: $KEY" >&2; false'
    job_id = client.wait(detach(script, "--secret", "KEY")).id
    for route in set(ROUTES) - {"updates"}:
        for path in ("link", "../../outside", str(tmp_path / "outside"), "../private.json"):
            reply = api.get(
                route.replace("([^/]+)", job_id), params={"path": path, "text": "Error"}
            )
            assert reply.status_code < 500, route
            assert "xyzzy" not in reply.text, route
    for ref in ("..%2Fkey", "..%2F..%2Foutside"):
        assert api.get(f"blobs/{ref}").status_code == 400
    assert "xyzzy" not in home.service_log.read_text()


def test_a_stalled_reader_blocks_neither_the_job_nor_other_readers(client, api, gate):
    job_id = detach(f"{gate.sh}; head -c 40000000 /dev/zero | tr '\\0' x; echo; echo end")
    request = f"GET /api/v1/jobs/{job_id}/output?follow=1 HTTP/1.1\r\nHost: here\r\n"
    with socket.create_connection((api.base_url.host, api.base_url.port)) as stalled:
        stalled.sendall(f"{request}Authorization: {api.headers['Authorization']}\r\n\r\n".encode())
        assert stalled.recv(12) == b"HTTP/1.1 200"
        gate.open()
        assert client.wait(job_id).status is Status.COMPLETED
        assert client.last_lines(job_id, 1) == "end\n"


def test_a_reader_that_only_waits_gets_no_output(client, gate):
    job_id = detach(f"echo before; {gate.sh}; echo after")
    until_logged(client, job_id, "before")
    lines = client.output(job_id, follow=True, content=False)
    assert next(lines)["job"].status is Status.RUNNING
    gate.open()
    *rest, end = (line for line in lines if line["type"] != "ping")
    assert {line["type"] for line in rest} == {"job"}
    assert (rest[-1]["job"].status, end["finished"]) == (Status.COMPLETED, True)


@pytest.mark.own_service
def test_a_process_that_reuses_a_runners_pid_is_not_killed(client, home):
    job_id = detach("echo $PPID $$; exec sleep 600")
    runner, program = map(int, until_logged(client, job_id, "\n").split())
    service = client.status()["pid"]
    for pid in (service, runner, program):
        kill_process(pid)
    until(lambda: not live_address(home))
    with subprocess.Popen(["sleep", "600"]) as unrelated:
        for path, pid in ((home.job(job_id).started, runner), (home.address, service)):
            path.write_text(path.read_text().replace(f": {pid},", f": {unrelated.pid},"))
        cli("service", "stop", code=None)
        cli("kill", job_id)
        exit_code = unrelated.poll()
        unrelated.kill()
    assert exit_code is None
    assert client.get(job_id).reason in (Reason.LOST, Reason.KILLED)
