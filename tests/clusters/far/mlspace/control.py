"""What a test can see and do behind the API's back, at /control/METHOD."""

from dataclasses import replace

from .site import Knobs


class Control:
    def __init__(self, service):
        self._service = service

    def reset(self):
        service = self._service
        for job in service.jobs.values():
            job.end("deleted", 0)
        service.step()
        service.jobs, service.builds, service.calls = {}, {}, []
        self.calm()

    def calm(self):
        """No fault is left, and each job can be seen and killed."""
        self._service.knobs = Knobs()
        for job in self._service.jobs.values():
            job.is_forgotten = False

    def set(self, **knobs):
        self._service.knobs = replace(self._service.knobs, **knobs)

    def fail(self, call, status, times=1, *, is_done=False, headers=None):
        """The next calls that match get this status, or with 0, no reply.

        With `is_done` they take effect all the same.
        """
        fault = {"call": call, "status": status, "is_done": is_done, "headers": headers}
        self._service.knobs.faults += [fault] * times

    def expire_tokens(self):
        self._service.tokens = dict.fromkeys(self._service.tokens, 0)

    def end(self, name, verdict, grace):
        self._service.jobs[name].end(verdict, grace)

    def change(self, name, **facts):
        vars(self._service.jobs[name]).update(facts)

    def jobs(self):
        jobs = self._service.jobs.values()
        return [{"name": job.name, "status": job.status, **job.body} for job in jobs]

    def builds(self):
        return [vars(build) for build in self._service.builds.values()]

    def calls(self):
        """Each with its time and the status of its reply."""
        return self._service.calls
