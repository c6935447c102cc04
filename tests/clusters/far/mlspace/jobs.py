"""A job: it waits for its instance type, and then has a pod on each of its nodes."""

import os
import shlex
import signal
import subprocess
import threading
import time
import uuid
from contextlib import suppress
from datetime import datetime, timezone
from pathlib import Path

from .site import GIVEN, TYPES

ENDED = ("completed", "succeeded", "failed", "stopped", "deleted", "terminated")
# Each pod has its region's NFS, and a name that only it can resolve. No shell reads its command.
_POD = """
hostname "$1" && mount --bind "/srv/nfs/$2" /home/jovyan && mount --bind "$3" /etc/hosts &&
cd /home/jovyan && uid=$4 && shift 4 &&
exec setpriv --reuid "$uid" --regid "$uid" --clear-groups env -i "$@"
"""


def iso(seconds):
    return datetime.fromtimestamp(seconds, timezone.utc).isoformat().replace("+00:00", "Z")


class Job:
    def __init__(self, body, layer):
        self.name, self.body, self._layer = f"lm-mpi-job-{uuid.uuid4()}", body, layer
        self.uid, self.status = str(uuid.uuid4()), "pending"
        self.created_at, self.running_at, self.completed_at = time.time(), 0, 0
        self.gpus = TYPES[body["instance_type"]][2]
        self.lines, self.is_forgotten, self.is_log_expired = [], False, False
        self._processes, self._readers, self._namespaces = [], [], set()
        self._verdict = self._deadline = None

    @property
    def holds_nodes(self):
        return self.status != "pending" and self.status not in ENDED

    def start(self):
        self.status, self.running_at = "running", time.time()
        self._say("All workers are ready", is_service=True)
        each = self.body["processes_per_worker"]
        each = self.gpus or 1 if each == "default" else each
        for rank in range(self.body["n_workers"] * each):
            self._start_process(rank, rank // each, self.body["n_workers"] * each)

    def end(self, verdict, grace):
        if self.status == "pending":
            self.status, self.completed_at = verdict, time.time()
        elif self.holds_nodes and not self._verdict:
            self._verdict, self._deadline = verdict, time.time() + grace
            for process in self._processes if grace else ():
                process.terminate()

    def step(self, *, lingers):
        codes = [process.poll() for process in self._processes]
        is_over = (None not in codes or any(codes)) and (self._verdict or not lingers)
        if is_over or (self._deadline and time.time() >= self._deadline):
            self._empty_pods()
            success = "completed" if self.gpus else "succeeded"
            self.completed_at = time.time()
            self.status = self._verdict or ("failed" if any(codes) else success)

    def log(self, *, verbose):
        return [
            f"{iso(at)[:-1]}000Z {text}\n" if verbose else f"{text}\n"
            for at, text, is_service in self.lines
            if verbose or not is_service
        ]

    def _start_process(self, rank, node, size):
        host = f"{self.name}-{f'mpiworker-{node - 1}' if node else 'mpimaster-0'}"
        (hosts := Path(f"/run/{host}")).write_text(f"127.0.0.1 localhost\n127.0.0.2 {host}\n")
        variables = {
            "PATH": GIVEN["path"],
            "HOME": "/home/far",  # not the NFS, as in the base images
            "LANG": "C.UTF-8",
            "UV_OFFLINE": "1",
            "UV_PYTHON_DOWNLOADS": "never",
            "CUDA_VISIBLE_DEVICES": ",".join(map(str, range(self.gpus))),
            "OMPI_COMM_WORLD_RANK": rank,
            "OMPI_COMM_WORLD_SIZE": size,
            "OMPI_UNIVERSE_SIZE": size,
            "PMIX_HOSTNAME": host,
            **({"PYTHONPATH": self._layer} if self._layer else {}),
            **self.body["env_variables"],
        }
        script, flags = self.body["script"], self.body["flags"]
        command = shlex.split(script) if self.body["type"] == "binary" else ["python3", script]
        command = [*(command or ["false"]), *(f"--{key}={text}" for key, text in flags.items())]
        pod = ["unshare", "-mu", "sh", "-c", _POD, "pod", host, self.body["region"], hosts]
        process = subprocess.Popen(
            [*pod, str(GIVEN["uid"]), *(f"{k}={v}" for k, v in variables.items()), *command],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
        )
        self._processes.append(process)
        self._note_namespace(process)
        for stream in ("stdout", "stderr"):
            arguments = (getattr(process, stream), f"[1,{rank}]<{stream}>:")
            self._readers.append(reader := threading.Thread(target=self._read, args=arguments))
            reader.start()

    def _note_namespace(self, process):
        """It is held open, or the kernel would give its number to a later pod."""
        with suppress(OSError):
            while _uts(Path(f"/proc/{process.pid}")) == _uts(Path("/proc/self")):
                time.sleep(0.001)
            self._namespaces.add(os.open(f"/proc/{process.pid}/ns/uts", os.O_RDONLY))

    def _empty_pods(self):
        numbers = {os.fstat(held).st_ino for held in self._namespaces}
        while pids := [path.name for path in Path("/proc").glob("[0-9]*") if _uts(path) in numbers]:
            for pid in pids:
                with suppress(ProcessLookupError):
                    os.kill(int(pid), signal.SIGKILL)
        for held in self._namespaces:
            os.close(held)
        for process in self._processes:
            process.wait()
        for reader in self._readers:
            reader.join()

    def _read(self, stream, prefix):
        with stream:
            for line in stream:
                self._say(prefix + line.decode(errors="replace").rstrip("\n"))

    def _say(self, text, *, is_service=False):
        self.lines.append((time.time(), text, is_service))


def _uts(process):
    with suppress(OSError):
        return (process / "ns/uts").stat().st_ino
    return None
