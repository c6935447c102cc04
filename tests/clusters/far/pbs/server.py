"""The server, the scheduler and the one node, in a single loop."""

import itertools
import json
import socketserver
import time

from .job import Job
from .resources import amount, shown, totals
from .site import AVAILABLE, FINISHED, HOST, SOCKET, UNKNOWN_JOB

_CAPACITY = {name: amount(name, AVAILABLE[name]) for name in ("ncpus", *AVAILABLE)}


class Server(socketserver.UnixStreamServer):
    request_queue_size = 128

    def __init__(self):
        super().__init__(SOCKET, Request)
        self._jobs, self._forgotten, self._numbers = {}, set(), itertools.count()
        self._started = self._last_used = int(time.time())

    def submit(self, **details):
        job = Job(next(self._numbers), **details)
        self._jobs[job.id] = job
        return job.id

    def jobs(self):
        return {key: job.status() for key, job in self._jobs.items() if key not in self._forgotten}

    def delete(self, job_id, by, force, forget):
        if job_id not in self._jobs or job_id in self._forgotten:
            return UNKNOWN_JOB
        if forget:
            self._forgotten.add(job_id)
        elif self._jobs[job_id].state == "F":
            return FINISHED
        self._jobs[job_id].delete(by, force)
        return 0

    def nodes(self):
        used = self._used()
        jobs = [f"{job.id}/{slot}" for job in self._in_state("RE") for slot in job.slots]
        available = AVAILABLE | {"arch": "linux", "host": HOST, "vnode": HOST}
        node = {
            "Mom": HOST,
            "ntype": "PBS",
            "state": "job-busy" if used.get("ncpus") == _CAPACITY["ncpus"] else "free",
            "pcpus": 2,
            **({"jobs": jobs} if jobs else {}),
            "resources_available": dict(sorted(available.items())),
            "resources_assigned": {n: shown(n, used[n], "k") for n in used if n in _CAPACITY},
            "resv_enable": "True",
            "sharing": "default_shared",
            "license": "l",
            "last_state_change_time": self._started,
            "last_used_time": self._last_used,
        }
        return {HOST: node}

    def service_actions(self):
        for job in self._in_state("RE"):
            job.advance()
            self._last_used = int(time.time())
        for job in self._in_state("HW"):
            before = [self._jobs[job_id] for job_id in job.awaited]
            if any(b.state == "F" and b.attributes.get("Exit_status") != 0 for b in before):
                job.delete("Server", force=False)
            elif job.state == "W" or (before and all(b.state == "F" for b in before)):
                job.release()
        for job in self._in_state("Q"):
            if reason := self._obstacle(job):
                job.attributes["comment"] = reason
            else:
                taken = {slot for other in self._in_state("RE") for slot in other.slots}
                free = (slot for slot in itertools.count() if slot not in taken)
                job.run([next(free) for _ in job.chunks])

    def _obstacle(self, job):
        if len(job.chunks) > 1 and "scatter" in job.attributes["Resource_List"]["place"]:
            return "Can Never Run: Not enough total nodes available"
        used = self._used()
        free = {name: total - used.get(name, 0) for name, total in _CAPACITY.items()}
        # Recorded: the message of a job that can never run counts the whole node as available.
        for verdict, limits in (("Can Never Run", _CAPACITY), ("Not Running", free)):
            for name, limit in limits.items():
                if (need := job.needs.get(name, 0)) > limit:
                    numbers = (shown(name, number) for number in (need, limit, _CAPACITY[name]))
                    amounts = "(R: {} A: {} T: {})".format(*numbers)
                    return f"{verdict}: Insufficient amount of resource: {name} {amounts}"
        return None

    def _used(self):
        return totals([chunk for job in self._in_state("RE") for chunk in job.chunks])

    def _in_state(self, states):
        return [job for job in self._jobs.values() if job.state in states]


class Request(socketserver.StreamRequestHandler):
    def handle(self):
        name, details = json.loads(self.rfile.readline())
        self.wfile.write(json.dumps(getattr(self.server, name)(**details)).encode())


def main(_arguments):
    Server().serve_forever(poll_interval=0.1)
