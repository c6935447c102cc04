"""The proxy, in a real Jupyter server with a token and a base URL."""

import asyncio
import json
import os
import subprocess
import sys

import httpx
import pytest
from support import detach, kill_process, until, until_logged
from tornado.httpclient import HTTPClientError, HTTPRequest
from tornado.websocket import websocket_connect

from jupyterlab_jobs.service.routes import ROUTES

TOKEN = {"Authorization": "token letmein"}
CONFIG = """
from jupyter_server.auth import Authorizer

class ByHeader(Authorizer):
    def is_authorized(self, handler, user, action, resource):
        return f"{action}:{resource}" != handler.request.headers.get("Deny")

c.ServerApp.authorizer_class = ByHeader
c.ServerApp.update(dict(ip="127.0.0.1", port=0, base_url="/user/a.b/", allow_root=True))
c.ServerApp.jpserver_extensions = {"jupyterlab_jobs": True, "jupyter_lsp": False}
c.IdentityProvider.token = "letmein"
"""


class Server:
    def __init__(self, scratch):
        (scratch / "config.py").write_text(CONFIG)
        env = {**os.environ, "JUPYTER_RUNTIME_DIR": str(scratch / "runtime")}
        command = [sys.executable, "-m", "jupyter_server", "--config", scratch / "config.py"]
        self.process = subprocess.Popen(command, env=env)
        info = scratch / "runtime" / f"jpserver-{self.process.pid}.json"
        until(lambda: info.exists() and info.read_text().endswith("}"))
        self.url = json.loads(info.read_text())["url"]
        self.api = f"{self.url}jupyterlab-jobs/api/v1/"
        self.http = httpx.Client(base_url=self.api, trust_env=False, timeout=60)
        until(self._answers)

    def _answers(self):
        try:
            return self.http.get(f"{self.url}api").is_success
        except httpx.ConnectError:
            return False

    def first_updates(self, count, headers):
        async def read():
            request = HTTPRequest(f"ws{self.api.removeprefix('http')}updates", headers=headers)
            socket = await websocket_connect(request)
            messages = [json.loads(await socket.read_message()) for _ in range(count)]
            socket.close()
            return messages

        return asyncio.run(read())


@pytest.fixture
def server(home, tmp_path):
    server = Server(tmp_path)
    yield server
    server.process.terminate()
    server.process.wait()


def test_every_route_checks_who_asks_and_what_they_may_do(server):
    for route in ROUTES:
        path = route.replace("([^/]+)", "x")
        for method in ("GET", "POST", "PUT", "DELETE"):
            assert server.http.request(method, path).status_code == 403, (method, path)
            denied = f"{'read' if method == 'GET' else 'execute'}:jupyterlab-jobs"
            reply = server.http.request(method, path, headers={**TOKEN, "Deny": denied})
            assert reply.status_code == 403, (method, path)
            server.http.cookies.clear()
    assert server.first_updates(1, TOKEN) == [{"type": "hello"}]
    for headers in ({}, {**TOKEN, "Deny": "read:jupyterlab-jobs"}):
        with pytest.raises(HTTPClientError, match="403"):
            server.first_updates(1, headers)


def test_a_cookie_alone_cannot_act(server, client, gate):
    job_id = detach(gate.sh)
    server.http.get(f"{server.url}login")
    xsrf = server.http.cookies["_xsrf"]
    server.http.post(f"{server.url}login", data={"password": "letmein", "_xsrf": xsrf})
    assert server.http.get(f"jobs/{job_id}").status_code == 200
    assert server.http.post(f"jobs/{job_id}/kill").status_code == 403
    cookie = "; ".join(f"{name}={value}" for name, value in server.http.cookies.items())
    with pytest.raises(HTTPClientError, match="403"):
        server.first_updates(1, {"Cookie": cookie, "Origin": "http://elsewhere.invalid"})
    assert server.http.post(f"jobs/{job_id}/kill", headers={"X-XSRFToken": xsrf}).status_code == 200
    assert client.wait(job_id).status == "stopped"


def test_streams_downloads_and_errors_pass_through(server, gate):
    job_id = detach(f"echo '<b>one</b>'; {gate.sh}; echo two", "--name", "a/b é")
    with server.http.stream(
        "GET", f"jobs/{job_id}/output?follow=1&system=0", headers=TOKEN
    ) as reply:
        items = map(json.loads, reply.iter_lines())
        next(item for item in items if item["type"] == "text")
        gate.open()
        assert list(items)[-1]["finished"]
    download = server.http.get("jobs/a%2Fb%20%C3%A9/log?token=letmein")
    assert download.text == "<b>one</b>\ntwo\n"
    assert download.headers["Content-Type"].startswith("text/plain")
    assert download.headers["Content-Disposition"].startswith("attachment")
    missing = server.http.get("jobs/nothing", headers=TOKEN)
    assert (missing.status_code, missing.json()["code"]) == (404, "not_found")
    assert server.http.delete(f"jobs/{job_id}", headers=TOKEN).status_code == 204


def test_the_service_and_its_jobs_outlive_the_server(server, client, gate):
    pid = server.http.get("status", headers=TOKEN).json()["pid"]
    job_id = detach(f"echo up; {gate.sh}")
    until_logged(client, job_id, "up")
    kill_process(server.process.pid)
    gate.open()
    assert client.wait(job_id).status == "completed"
    assert client.status()["pid"] == pid


def test_a_stream_that_breaks_does_not_look_complete(server, client, gate):
    job_id = detach(gate.sh)
    with server.http.stream("GET", f"jobs/{job_id}/output?follow=1", headers=TOKEN) as reply:
        kill_process(client.status()["pid"])
        with pytest.raises(httpx.TransportError):
            reply.read()
    assert server.http.get(f"jobs/{job_id}", headers=TOKEN).status_code == 200
