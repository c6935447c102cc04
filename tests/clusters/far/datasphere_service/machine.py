"""A job's machine: a folder that starts empty, and processes that end with it."""

import io
import os
import re
import secrets
import shutil
import signal
import subprocess
import sys
import threading
import zipfile
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from yandex.cloud.datasphere.v2.jobs import jobs_pb2 as jobs
from yandex.cloud.datasphere.v2.jobs import project_job_service_pb2 as calls

from .cloud import ROOT

DATASETS, BUCKETS = Path("/srv/datasets"), Path("/srv/buckets")
VARIABLE = re.compile(r"\$\{(.+?)}")


class SetupError(Exception):
    pass


class Machine:
    def __init__(self, job, kind):
        self._job, self._kind = job, kind
        self._parameters = job.record.job_parameters
        self._root = ROOT / "machines" / job.record.id
        self._folder = self._root / "job"
        self._mark = f"STAND_IN_MACHINE={job.record.id}"
        self._values = {each.name: each.value for each in self._parameters.arguments}

    def __enter__(self):
        parameters = self._parameters
        self._check_requirements()
        self._folder.mkdir(parents=True)
        for file in parameters.input_files:
            self._lay(file, self._place(file.desc))
        for file in parameters.env.python_env.local_modules:
            zipfile.ZipFile(self._job.cloud.path(file.sha256)).extractall(self._folder)
        for desc in parameters.output_files:
            self._place(desc)
        self._values |= {name: str(DATASETS / name) for name in parameters.dataset_ids}
        self._values |= {name: str(BUCKETS / name) for name in parameters.s3_mount_ids}
        return self

    def __exit__(self, *_):
        shutil.rmtree(self._root, ignore_errors=True)

    def start(self):
        parameters, path = self._parameters, "/usr/local/bin:/usr/bin:/bin"
        # There is one interpreter, whatever version or image is asked for.
        if parameters.env.HasField("python_env") or parameters.env.WhichOneof("docker_image"):
            path = f"{Path(sys.executable).parent}:{path}"
        disk = {"DS_PROJECT_HOME": "/srv/project"} if parameters.attach_project_disk else {}
        env = {
            **{name: os.environ[name] for name in os.environ if name.startswith(("UV_", "LANG"))},
            "PATH": path,
            "HOME": str(self._root),
            "JOB_PROGRESS_FILENAME": str(self._folder / "job_progress.jsonl"),
            "PROJECT_SECRET": "of the project",
            "STAND_IN_MACHINE": self._job.record.id,
            "STAND_IN_GPUS": self._kind.partition(".")[2] if self._kind[0] == "g" else "0",
            **disk,
            **parameters.env.vars,
        }
        command = VARIABLE.sub(lambda found: (self._values | disk)[found[1]], parameters.cmd)
        self._process = subprocess.Popen(
            ["bash", "-c", command],
            cwd=self._folder,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
        )

    def wait(self):
        pipes = {calls.OUT: self._process.stdout, calls.ERR: self._process.stderr}
        readers = [threading.Thread(target=self._read, args=each) for each in pipes.items()]
        for reader in readers:
            reader.start()
        code = self._process.wait()
        self._kill_all()
        for reader in readers:
            reader.join()
        return code if code >= 0 else 128 - code

    def stop(self, gracefully):
        if not gracefully:
            self._kill_all()
            return
        self._process.send_signal(gracefully.signal or signal.SIGTERM)
        timer = threading.Timer(gracefully.timeout.seconds or 15, self._kill_all)
        timer.daemon = True
        timer.start()

    def output(self, desc):
        path = Path(self._values[desc.var]) if desc.var else self._folder / desc.path
        if not path.is_dir():
            return path.read_bytes() if path.exists() else None, jobs.NONE
        with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
            for file in path.rglob("*"):
                archive.write(file, Path(desc.path).name / file.relative_to(path))
        return buffer.getvalue(), jobs.ZIP

    def _check_requirements(self):
        for line in self._parameters.env.python_env.requirements:
            try:
                metadata.version(Requirement(line).name)
            except metadata.PackageNotFoundError:
                raise SetupError(f"No matching distribution found for {line}") from None

    def _place(self, desc):
        path = self._folder / (f"_{secrets.token_hex(8)}" if desc.var else desc.path)
        path.parent.mkdir(parents=True, exist_ok=True)
        if desc.var:
            self._values[desc.var] = str(path)
        return path

    def _lay(self, file, path):
        stored = self._job.cloud.path(file.sha256)
        if file.compression_type == jobs.ZIP:
            zipfile.ZipFile(stored).extractall(unpacked := self._root / secrets.token_hex(8))
            (unpacked / Path(file.desc.path).name).rename(path)
        else:
            shutil.copyfile(stored, path)

    def _read(self, stream, pipe):
        """In pieces that heed neither lines nor characters."""
        with pipe:
            while data := os.read(pipe.fileno(), 50_021):
                self._job.say(data[: len(data) // 2], standard_stream=stream)
                self._job.say(data[len(data) // 2 :], standard_stream=stream)

    def _kill_all(self):
        is_left = True
        while is_left:
            is_left = False
            for environ in Path("/proc").glob("[0-9]*/environ"):
                with suppress(OSError):
                    if self._mark.encode() in environ.read_bytes():
                        os.kill(int(environ.parent.name), signal.SIGKILL)
                        is_left = True
