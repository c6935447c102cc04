"""A job's life, and the attributes that qstat shows at each step."""

import signal
import time
from pathlib import Path

from .execution import Execution
from .resources import chunks, clock, seconds, shown, totals
from .site import HOST, QUEUE

KILL_DELAY, STAGE_OUT_TIME = 10, 0.3
_EXIT_STATUS_OVER = {"mem": -27, "walltime": -29}
_ORDER = [
    "Job_Name", "Job_Owner", "resources_used", "job_state", "queue", "server", "Account_Name",
    "Checkpoint", "ctime", "depend", "Error_Path", "Execution_Time",
    "exec_host", "exec_vnode", "Hold_Types", "Join_Path",
    "Keep_Files", "Mail_Points", "Mail_Users", "mtime", "Output_Path", "Priority", "qtime",
    "Rerunable", "Resource_List", "stime", "obittime", "session_id", "Shell_Path_List", "jobdir",
    "substate", "Variable_List", "comment", "etime", "run_count", "Stageout_status", "Exit_status",
    "Submit_arguments", "history_timestamp", "project", "Submit_Host",
]  # fmt: skip
_PATHS = {"o": "Output_Path", "e": "Error_Path"}


class Job:
    def __init__(self, number, script, umask, attributes):
        self.id, self._number, self.script, self.umask = f"{number}.{HOST}", number, script, umask
        self.attributes = attributes
        self.chunks = chunks(attributes["Resource_List"]["select"])
        self.needs = totals(self.chunks)
        self.slots = []
        self._deleted = self._exceeded = self._kill_at = None
        self._peak_memory = 0
        for stream, name in _PATHS.items():
            if attributes[name].endswith("/"):
                attributes[name] += self.file_name(stream)
        now = time.ctime()
        attributes.update(
            queue=QUEUE, server=HOST, Checkpoint="u", ctime=now, qtime=now, Submit_Host=HOST
        )
        self.awaited = (attributes.get("depend") or "").split(":")[1:]
        if self.awaited:
            self._enter("H", 22, Hold_Types="s")
        elif attributes["Hold_Types"] == "n":
            self.release()
        else:
            self._enter("H", 20)

    def release(self):
        self.awaited, due = [], self.attributes.get("Execution_Time")
        if due and time.mktime(time.strptime(due)) > time.time():
            self._enter("W", 30, Hold_Types="n")
        else:
            self._enter("Q", 10, etime=time.ctime(), Hold_Types="n")

    @property
    def state(self):
        return self.attributes["job_state"]

    def status(self):
        return {key: self.attributes[key] for key in _ORDER if self.attributes.get(key) is not None}

    def file_name(self, stream):
        return f"{self.attributes['Job_Name']}.{stream}{self._number}"

    def destination(self, stream):
        return Path(self.attributes[_PATHS[stream]].partition(":")[2])

    def run(self, slots):
        self.slots = slots
        self._execution, self._started = Execution(self), time.monotonic()
        vnodes = "+".join(map(_vnode, self.chunks))
        widths = [f"*{chunk['ncpus']}" if chunk["ncpus"] != 1 else "" for chunk in self.chunks]
        self._enter(
            "R",
            42,
            exec_host="+".join(f"{HOST}/{n}{w}" for n, w in zip(slots, widths, strict=True)),
            exec_vnode=vnodes,
            stime=time.ctime(),
            session_id=self._execution.session,
            jobdir=str(Path.home()),
            comment=f"Job run at {time.strftime('%a %b %d at %H:%M')} on {vnodes}",
            run_count=1,
        )
        self._measure()

    def advance(self):
        if self.state == "E" and time.monotonic() - self._since > STAGE_OUT_TIME:
            self._leave()
        elif self.state == "R" and (code := self._execution.exit_status()) is not None:
            self._enter(
                "E",
                51,
                obittime=time.ctime(),
                Stageout_status=int(self._execution.finish()),
                Exit_status=_EXIT_STATUS_OVER.get(self._exceeded, code),
            )
        elif self.state == "R":
            self._enforce_limits()

    def delete(self, by, force):
        if self.state in "QHW":
            self._finish(91, "terminated")
        elif self.state == "R":
            if not self._deleted:
                self._deleted = True
                self.attributes["comment"] += f" and terminated by {by}"
                self._terminate()
            if force:
                self._execution.finish()
                self._finish(91)

    def _measure(self):
        self._peak_memory = max(self._peak_memory, self._execution.memory())
        elapsed, memory = time.monotonic() - self._started, shown("mem", self._peak_memory, "k")
        self.attributes["resources_used"] = {
            "cpupercent": 0,
            "cput": clock(0),
            "mem": memory,
            "ncpus": self.needs["ncpus"],
            "vmem": memory,
            "walltime": clock(elapsed),
        }
        return elapsed

    def _enforce_limits(self):
        elapsed, walltime = self._measure(), seconds(self.attributes["Resource_List"]["walltime"])
        if self._kill_at:
            if time.monotonic() > self._kill_at:
                self._execution.send(signal.SIGKILL)
        elif elapsed > walltime:
            self._exceed("walltime", int(elapsed), walltime)
        elif 0 < self.needs.get("mem", 0) < self._peak_memory:
            self._exceed(
                "mem", *(shown("mem", n, "k") for n in (self._peak_memory, self.needs["mem"]))
            )

    def _exceed(self, resource, used, limit):
        self._exceeded = resource
        self._execution.tell(f"=>> PBS: job killed: {resource} {used} exceeded limit {limit}")
        self._terminate()

    def _terminate(self):
        self._kill_at = time.monotonic() + KILL_DELAY
        self._execution.send(signal.SIGTERM)

    def _leave(self):
        if self._deleted:
            self._finish(91)
        elif self._exceeded:
            self._finish(93, f"exceeded resource {self._exceeded}")
        elif self.attributes["Exit_status"]:
            self._finish(93, "failed")
        else:
            self._finish(92, "finished")

    def _finish(self, substate, how=None):
        comment = " and ".join(filter(None, [self.attributes.get("comment"), how]))
        self._enter("F", substate, comment=comment, history_timestamp=int(time.time()))

    def _enter(self, state, substate, **changes):
        self._since = time.monotonic()
        self.attributes.update(changes, job_state=state, substate=substate, mtime=time.ctime())


def _vnode(chunk):
    consumed = [name for name in chunk if name not in ("mpiprocs", "ompthreads")]
    amounts = "".join(f":{name}={shown(name, chunk[name], 'k')}" for name in consumed)
    return f"({HOST}{amounts})"
