"""The Jupyter server extension: a proxy to the job service, under Jupyter's own access checks."""

from __future__ import annotations

import re

from jupyter_server.serverapp import ServerApp
from jupyter_server.utils import url_path_join
from tornado.httputil import HTTPServerRequest
from tornado.routing import PathMatches, Rule

from jupyterlab_jobs.server.proxy import ProxyHandler, UpdatesSocket
from jupyterlab_jobs.server.upstream import API_PATH, Upstream


class _SocketRequests(PathMatches):
    def match(self, request: HTTPServerRequest) -> dict[str, object] | None:
        is_upgrade = request.headers.get("Upgrade", "").lower() == "websocket"
        return super().match(request) if is_upgrade else None


def _load_jupyter_server_extension(server: ServerApp) -> None:
    api = re.escape(url_path_join(server.base_url, API_PATH))
    shared = {"upstream": Upstream()}
    server.web_app.add_handlers(
        ".*$",
        [
            Rule(_SocketRequests(f"{api}updates"), UpdatesSocket, shared),
            (f"{api}.*", ProxyHandler, shared),
        ],
    )
