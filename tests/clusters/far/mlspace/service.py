"""The routes under /public/v2."""

import re
import secrets
import threading
import time
from datetime import datetime
from email.parser import BytesParser

from . import schema
from .builds import Build
from .jobs import Job, iso
from .site import ALLOCATED, GIVEN, IMAGES, OPEN, TYPES, Knobs, RefusalError

_NOT_FOUND = "job not found"


class Service:
    def __init__(self):
        self.lock = threading.Lock()
        self.knobs, self.jobs, self.builds, self.tokens, self.calls = Knobs(), {}, {}, {}, []
        self.routes = {
            "POST service_auth": self.sign_in,
            "GET configs": self.configs,
            "GET instance_types/([^/]+)/available": self.available,
            "POST jobs": self.submit,
            "GET jobs": self.listing,
            "POST jobs/restart": self.restart,
            "GET jobs/([^/]+)": self.status,
            "DELETE jobs/([^/]+)": self.delete,
            "GET jobs/([^/]+)/logs": self.logs,
            "GET jobs/([^/]+)/params": lambda _, name: self._job(name).body,
            "POST build-image/jobs": self.build,
            "GET build-image/jobs/([^/]+)": self.build_status,
            "GET build-image/jobs/([^/]+)/logs": lambda _, name: self._build(name).log,
            "DELETE build-image/jobs/([^/]+)": self.delete_build,
        }

    def answer(self, request):
        """A list is a stream of text."""
        for pattern, route in self.routes.items():
            if found := re.fullmatch(pattern, request.call):
                if route != self.sign_in:
                    self._authorise(request.headers)
                return route(request, *found.groups())
        raise RefusalError(404, "<html><body>404 Not Found</body></html>")

    def step(self):
        for job in self.jobs.values():
            if job.holds_nodes:
                job.step(lingers=self.knobs.lingers)
            elif job.status == "pending" and not self.knobs.is_paused:
                where = (job.body["region"], job.body["instance_type"])
                if self._free(*where) >= job.body["n_workers"]:
                    job.start()
        for build in self.builds.values():
            if build.state == "active" and not self.knobs.is_paused:
                build.run()

    def sign_in(self, request):
        keys = GIVEN["keys"]
        if request.json != {"client_id": keys["key_id"], "client_secret": keys["key_secret"]}:
            # A reply that quotes the request, which a client must not pass on.
            raise RefusalError.coded(401, 1, f"Invalid client credentials: {request.json}")
        self.tokens[token := secrets.token_hex(24)] = time.time() + self.knobs.token_seconds
        reply = {"access_token": token, "expires_in": self.knobs.token_seconds}
        return {"token": reply, "status": "success", "error_code": 0, "error_message": ""}

    def configs(self, request):
        request.required("cluster_type")
        images = [{"name": name, "tags": [tag]} for name, tag in (i.split(":") for i in IMAGES)]
        types = []
        for key in self.knobs.types:
            cpus, memory, gpus, _ = TYPES[key]
            size = {"cpu": str(cpus), "memory": f"{memory}Gi", "nvidia.com/gpu": str(gpus)}
            resource = {"limits": size, "requests": size}
            types.append({"key": key, "name": key.upper(), "images": images, "resource": resource})
        regions = [
            {"key": key, "name": key, "description": "", "nfsName": key, "instances_types": types}
            for key in OPEN
            if key not in self.knobs.unlisted_regions
        ]
        return {"regions": regions, "datahub_images": images, "custom_images": []}

    def available(self, request, region):
        if region in OPEN and region not in ALLOCATED:
            raise RefusalError(405, {"detail": "Not available for pay-as-you-go"})
        if (
            not (ours := ALLOCATED.get(region))
            or request.query.get("allocation_name", ours) != ours
        ):
            raise RefusalError.coded(404, 4, "Allocation not found")
        rows = [
            {"key": key, "name": key, "count": self._free(region, key), "storage_presets": []}
            for key in self.knobs.types
        ]
        return {"instance_types": rows}

    def submit(self, request):
        return self._create(schema.checked(request.json))

    def restart(self, request):
        (job := self._job(request.json["job_name"])).end("stopped", self.knobs.grace_seconds)
        return self._create(job.body)

    def status(self, _request, name):
        if not self._is_shown(job := self.jobs.get(name)):
            return {"job_name": name, "status": _NOT_FOUND, "error_code": 0, "error_message": ""}
        times = {
            key: int(getattr(job, key)) for key in ("created_at", "running_at", "completed_at")
        }
        facts = {"uid": job.uid, "job_name": name, "status": job.status}
        unsaid = {"error_code": 0, "error_message": ""}
        return {**facts, **times, "pending_at": times["created_at"], **unsaid}

    def listing(self, request):
        query = request.query
        since = datetime.fromisoformat(query.get("start_date", iso(0)).replace("Z", "+00:00"))
        jobs = [
            job
            for job in filter(self._is_shown, self.jobs.values())
            if job.body["region"] == query.get("region") and job.created_at >= since.timestamp()
        ]
        offset, limit = int(query.get("offset", 0)), int(query.get("limit", 6000))
        page = jobs[offset : offset + min(limit, self.knobs.page_size)]
        return {"count": len(page), "jobs": list(map(_listed, page))}

    def delete(self, request, name):
        request.required("region")
        job = self.jobs.get(name)
        if self.knobs.deletes_to_ignore:
            self.knobs.deletes_to_ignore -= 1
        elif self._is_shown(job) and job.body["region"] == request.query["region"]:
            job.end("deleted", self.knobs.grace_seconds)
        return {"job_name": name, "status": "deleted", "deleted_at": str(int(time.time()))}

    def logs(self, request, name):
        request.required("region")
        if not self._is_shown(job := self.jobs.get(name)) or job.is_log_expired:
            return [f"No such job {name}"]
        if job.status == "pending":
            return [f"Job {name} in queue. Try later"]
        lines = job.log(verbose=request.query.get("verbose", "true").lower() == "true")
        tail = int(request.query.get("tail", 0))
        return lines[::-1][:tail] if tail else lines

    def build(self, request):
        head = f"Content-Type: {request.headers['content-type']}\r\n\r\n".encode()
        if not (form := BytesParser().parsebytes(head + request.data)).is_multipart():
            raise RefusalError.invalid("body", "requirements", "Field required")
        parts = {
            part.get_param("name", header="content-disposition"): part.get_payload()
            for part in form.get_payload()
        }
        build = Build(parts["from_image"], parts["requirements"])
        self.builds[build.name] = build
        facts = {"status": "Pending", "created_at": int(time.time())}
        return {"job_name": build.name, "destination": build.destination, **facts}

    def build_status(self, _request, name):
        counters = {"active": 0, "succeeded": 0, "failed": 0, self._build(name).state: 1}
        return {**counters, "conditions": [], "pod_info": [], "scheduling_issue": None}

    def delete_build(self, _request, name):
        del self.builds[self._build(name).name]
        return {"success": True}

    def _create(self, body):
        built = {b.destination: b.folder for b in self.builds.values() if b.state == "succeeded"}
        if body["base_image"] not in (*IMAGES, *built):
            raise RefusalError.coded(409, 7, "Image does not exist")
        if body["region"] not in OPEN or body["instance_type"] not in self.knobs.types:
            raise RefusalError.coded(400, 3, "No such instance type in the region")
        job = Job(body, built.get(body["base_image"]))
        self.jobs[job.name] = job
        return {"job_name": job.name, "status": "Pending", "created_at": int(job.created_at)}

    def _authorise(self, headers):
        keys, token = GIVEN["keys"], headers.get("authorization", "").removeprefix("Bearer ")
        for is_wrong, code, message in (
            (not token, 19, "No authorization header"),
            (token not in self.tokens, 21, "Invalid token"),
            (self.tokens.get(token, 0) < time.time(), 20, "Token expired"),
            ("x-api-key" not in headers, 9, "No API key"),
            (headers.get("x-api-key") != keys["x_api_key"], 10, "Wrong API key"),
            (headers.get("x-workspace-id") != keys["x_workspace_id"], 2, "Unknown namespace"),
        ):
            if is_wrong:
                raise RefusalError.coded(401, code, message)

    def _is_shown(self, job):
        is_old = job and time.time() - job.created_at >= self.knobs.hidden_seconds
        return is_old and not job.is_forgotten

    def _free(self, region, key):
        held = (job.body for job in self.jobs.values() if job.holds_nodes)
        taken = (b["n_workers"] for b in held if (b["region"], b["instance_type"]) == (region, key))
        return TYPES[key][3] - sum(taken)

    def _job(self, name):
        if name not in self.jobs:
            raise RefusalError.coded(404, 5, "Job not found")
        return self.jobs[name]

    def _build(self, name):
        if name not in self.builds:
            raise RefusalError(404, {"detail": "Not found"})
        return self.builds[name]


def _listed(job):
    return {
        "uid": job.uid,
        "job_name": job.name,
        "status": job.status.capitalize(),
        "created_dt": iso(job.created_at),
        "gpu_count": job.gpus * job.body["n_workers"],
        "namespace": "workspace",
        **dict.fromkeys(("queue_name", "queue_id", "allocation_name", "allocation_id"), "main"),
        **{
            key: job.body[key] for key in ("region", "instance_type", "job_desc") if key in job.body
        },
    }
