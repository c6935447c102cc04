"""The stand-in's HTTP, with the faults that a test has asked for."""

import json
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

from .control import Control
from .service import Service
from .site import GIVEN, RefusalError

service = Service()


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle_call(self):
        url = urlsplit(self.path)
        self.call = f"{self.command} {url.path.removeprefix('/public/v2/')}"
        self.query = dict(parse_qsl(url.query))
        self.data = self.rfile.read(int(self.headers.get("content-length", 0)))
        with service.lock:
            if url.path.startswith("/control/"):
                verb = getattr(Control(service), url.path.removeprefix("/control/"))
                reply = (200, json.dumps(verb(**self.json)).encode(), {})
            else:
                reply = self._answer()
                service.calls.append({"call": self.call, "status": reply[0], "at": time.time()})
        self._send(*reply)

    do_GET = do_POST = do_DELETE = handle_call  # noqa: N815

    @property
    def json(self):
        return json.loads(self.data)

    def required(self, name):
        if name not in self.query:
            raise RefusalError.invalid("query", name, "Field required")

    def log_message(self, *_):
        pass

    def _answer(self):
        faults = service.knobs.faults
        fault = next((each for each in faults if re.fullmatch(each["call"], self.call)), None)
        try:
            body = service.answer(self) if not fault or fault["is_done"] else None
        except RefusalError as refusal:
            return refusal.status, refusal.body, refusal.headers
        if fault:
            faults.remove(fault)
            body = {"error_code": fault["status"], "error_message": "A fault for the test"}
            return fault["status"], body, fault["headers"] or {}
        return 200, body, {}

    def _send(self, status, body, headers):
        if not status:
            self.close_connection = True
            return
        self.send_response(status, "-")
        for name, value in headers.items():
            self.send_header(name, value)
        if isinstance(body, list):
            self._stream(body)
            return
        # The vendor's client takes a type with a charset for text.
        self.send_header(
            "Content-Type", "text/html" if isinstance(body, str) else "application/json"
        )
        data = body if isinstance(body, bytes) else _encoded(body)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def _stream(self, lines):
        self.send_header("Content-Type", "text/plain; charset=utf-8")
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        if is_broken := service.knobs.logs_to_break > 0:
            service.knobs.logs_to_break -= 1
            lines, self.close_connection = lines[: len(lines) // 2], True
        for data in map(str.encode, lines if is_broken else [*lines, ""]):
            self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))


def _encoded(body):
    return (body if isinstance(body, str) else json.dumps(body)).encode()


if __name__ == "__main__":
    server = ThreadingHTTPServer(("127.0.0.1", GIVEN["port"]), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    while True:
        time.sleep(0.02)
        with service.lock:
            service.step()
