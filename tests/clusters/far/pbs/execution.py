"""One job's script, running in a session of its own."""

import os
import shutil
import signal
import subprocess
from contextlib import ExitStack, suppress
from pathlib import Path

from .site import HOST, QUEUE, SPOOL

_FROM_THE_NODE = ("HOME", "LANG", "LOGNAME", "PATH", "USER", "UV_OFFLINE", "UV_PYTHON_DOWNLOADS")


class Execution:
    def __init__(self, job):
        self._job, self._spool = job, Path(SPOOL, job.id)
        self._temporary = Path(f"/var/tmp/pbs.{job.id}")
        self._spool.mkdir()
        self._temporary.mkdir(mode=0o700)
        (script := self._spool / "script").write_bytes(os.fsencode(job.script))
        script.chmod(0o700)
        shell = job.attributes["Shell_Path_List"] or "/bin/bash"
        joined = job.attributes["Join_Path"]
        streams = "oe" if joined == "n" else joined[0]
        self._written_to = {stream: self._place_for(stream) for stream in streams}
        with ExitStack() as stack:
            files = [stack.enter_context(path.open("ab")) for path in self._written_to.values()]
            self._process = subprocess.Popen(
                # Through env, so that a missing shell fails the job and not the server.
                ["/usr/bin/env", shell, "-lc", f"exec {script}"],
                stdin=subprocess.DEVNULL,
                stdout=files[0],
                stderr=files[-1],
                cwd=Path.home(),
                env=self._environment(),
                umask=job.umask,
                start_new_session=True,
            )
        self.session = self._process.pid

    def exit_status(self):
        code = self._process.poll()
        return code if code is None or code >= 0 else 128 - code

    def send(self, number):
        for pid in self._memory_by_process():
            with suppress(ProcessLookupError):
                os.kill(pid, number)

    def memory(self):
        return sum(self._memory_by_process().values())

    def tell(self, line):
        with suppress(OSError), [*self._written_to.values()][-1].open("a") as errors:
            print(line, file=errors)

    def finish(self):
        """Kill what is left and deliver the output. False if that could not be written."""
        self.send(signal.SIGKILL)
        self._process.wait()
        delivered = True
        for stream, path in self._written_to.items():
            if path.parent == self._spool:
                try:
                    shutil.copyfile(path, self._job.destination(stream))
                except OSError:
                    delivered = False
        for folder in (self._spool, self._temporary):
            shutil.rmtree(folder, ignore_errors=True)
        return delivered

    def _place_for(self, stream):
        keep = self._job.attributes["Keep_Files"]
        if stream in keep:
            at_home = Path.home() / self._job.file_name(stream)
            path = self._job.destination(stream) if "d" in keep else at_home
            with suppress(OSError):
                path.write_bytes(b"")
                return path
        return self._spool / stream

    def _environment(self):
        job = self._job
        lines = sum(chunk.get("mpiprocs", 1) for chunk in job.chunks)
        (nodes := self._spool / "nodes").write_text(f"{HOST}\n" * lines)
        threads = str(job.chunks[0].get("ompthreads", job.chunks[0]["ncpus"]))
        variables = {name: os.environ[name] for name in _FROM_THE_NODE}
        variables |= job.attributes["Variable_List"] | {
            "ENVIRONMENT": "BATCH",
            "NCPUS": threads,
            "OMP_NUM_THREADS": threads,
            "PBS_ENVIRONMENT": "PBS_BATCH",
            "PBS_JOBDIR": str(Path.home()),
            "PBS_JOBID": job.id,
            "PBS_JOBNAME": job.attributes["Job_Name"],
            "PBS_NODEFILE": str(nodes),
            "PBS_QUEUE": QUEUE,
            "TMPDIR": str(self._temporary),
        }
        if job.needs.get("scratch_local"):
            # As on MetaCentrum, it is the job's task to empty this.
            Path(scratch := f"/scratch/{os.environ['USER']}/job_{job.id}").mkdir(mode=0o700)
            variables["SCRATCHDIR"] = scratch
        if gpus := job.needs.get("ngpus"):
            variables["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, range(gpus)))
        return variables

    def _memory_by_process(self):
        found = {}
        for path in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                fields = (path / "stat").read_bytes().rpartition(b")")[2].split()
                if int(fields[3]) == self.session:
                    found[int(path.name)] = int(fields[21]) * os.sysconf("SC_PAGE_SIZE")
        return found
