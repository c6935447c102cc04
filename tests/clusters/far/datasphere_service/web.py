"""The object storage behind signed URLs, and /control, which is for tests."""

import hashlib
import json
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from google.protobuf.json_format import MessageToDict


def serve(cloud, port):
    server = ThreadingHTTPServer(("127.0.0.1", port), Handler)
    server.cloud = cloud
    server.serve_forever()


class Handler(BaseHTTPRequestHandler):
    def do_PUT(self):
        if "Content-Length" not in self.headers:
            self._answer(411)
            return
        data = self._body()
        if file := self._admitted():
            if is_whole := hashlib.sha256(data).hexdigest() == file.sha256:
                self.server.cloud.keep(file.desc, data)
            self._answer(200 if is_whole else 400)

    def do_GET(self):
        if file := self._admitted():
            data = self.server.cloud.path(file.sha256).read_bytes()
            self._answer(200, data[::-1] if self.server.cloud.spend("damaged_downloads") else data)

    def do_POST(self):
        verb = getattr(Control(self.server.cloud), self.path.removeprefix("/control/"))
        self._answer(200, json.dumps(verb(**json.loads(self._body()))).encode())

    def log_message(self, *_):
        pass

    def _admitted(self):
        fault, _ = self.server.cloud.called(self.command)
        method, file = self.server.cloud.signatures.get(self.path.partition("=")[2], (None, None))
        # S3 refuses a request that is signed in two ways.
        if fault or method != self.command or "Authorization" in self.headers:
            self._answer(fault or 403)
            return None
        return file

    def _body(self):
        return self.rfile.read(int(self.headers["Content-Length"]))

    def _answer(self, status, data=b""):
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)


class Control:
    def __init__(self, cloud):
        self._cloud = cloud
        self.reset, self.recover = cloud.reset, cloud.recover

    def behave(self, **quirks):
        with self._cloud.changed:
            vars(self._cloud.quirks).update(vars(replace(self._cloud.quirks, **quirks)))
            self._cloud.changed.notify_all()

    def fail(self, call, code, times, after):
        self._cloud.faults[call].clear()
        self._cloud.faults[call].extend([(code, after)] * times)

    def act(self, verb, job_id):
        job = self._cloud.jobs[job_id]
        if verb == "forget":
            del self._cloud.jobs[job_id]
            job.cancel(graceful=False)
        elif verb == "cancel":
            job.cancel(graceful=True)
        else:
            {"crash": job.crash, "expire": job.clear_data}[verb]()

    def state(self):
        with self._cloud.changed:
            jobs = [
                MessageToDict(job.record, preserving_proto_field_name=True)
                | {"runs": job.runs, "uploaded": job.uploaded}
                for job in self._cloud.jobs.values()
            ]
            return {"calls": list(self._cloud.calls), "jobs": jobs}
