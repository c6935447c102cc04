"""A stand-in for DataSphere Jobs, of which the caller reaches only its API and its storage."""

import json
import secrets
import subprocess
import sys
from pathlib import Path
from typing import ClassVar

import httpx

from .cluster import Cluster
from .filesystem import FAR_PROGRAMS, UID
from .forwarder import Forwarder
from .programs import made_once

API_PORT, STORAGE_PORT = 9090, 9091
PROJECT, DATASET, BUCKET, IMAGE = (f"bt1{letter * 17}" for letter in "pdsi")
CLIENT = "datasphere==0.10.0"


class DataSphere(Cluster):
    type = "datasphere"
    test_settings: ClassVar = {"dir": None}

    def prepare(self):
        self.files.write(f"/srv/datasets/{DATASET}/rows.txt", "from the dataset\n")
        self.files.write("/srv/project/notes.txt", "from the project\n")
        self.files.make_folder(f"/srv/buckets/{BUCKET}", owner=UID)
        self.files.write(
            "/opt/local/bin/nvidia-smi",
            '#!/bin/sh\n[ "$STAND_IN_GPUS" -gt 0 ] || exit 9\n'
            'case $1 in -L) seq -f "GPU %g: Tesla V100" 0 $((STAND_IN_GPUS - 1)) ;;\n'
            "--query-gpu=name) echo Tesla V100 ;; *) echo 50, 1000 ;; esac\n",
            mode=0o755,
        )

    def start(self):
        sandbox = self.sandbox
        self._api, storage, control = (
            self.cleanup.enter_context(Forwarder(sandbox, port))
            for port in (API_PORT, STORAGE_PORT, STORAGE_PORT)
        )
        self._links = (self._api, storage)
        self._control = self.cleanup.enter_context(
            httpx.Client(base_url=f"http://127.0.0.1:{control.port}", trust_env=False, timeout=60)
        )
        self.token = f"t1.{secrets.token_urlsafe(32)}"
        (token_file := sandbox.folder / "token").touch(mode=0o600)
        token_file.write_text(self.token)
        site = {
            "ports": [API_PORT, STORAGE_PORT],
            "storage": f"http://127.0.0.1:{storage.port}",
            "project": PROJECT,
            "images": [IMAGE, "system-python-3-10"],
            "token": self.token,
        }
        self.files.write("/etc/datasphere.json", json.dumps(site))
        sandbox.start(
            "datasphere",
            [self.python, "-m", "datasphere_service"],
            as_root=False,
            variables={"PYTHONPATH": FAR_PROGRAMS},
        )
        sandbox.wait_for(lambda: sandbox.is_listening(STORAGE_PORT), "datasphere")
        self.backend = {
            "type": self.type,
            "project": PROJECT,
            "endpoint": f"http://127.0.0.1:{self._api.port}",
            "token-file": str(token_file),
            "poll": "0.2s",
        }

    def cut_link(self):
        for link in self._links:
            link.stop()

    def restore_link(self):
        for link in self._links:
            link.start()

    def behave(self, **quirks):
        """Sets fields of `Quirks` in far/datasphere_service/cloud.py."""
        self._ask("behave", **quirks)

    def fail(self, call, code, *, times=1, after=False):
        """The next calls get a gRPC code or an HTTP status. With `after`, they work first."""
        self._ask("fail", call=call, code=code, times=times, after=after)

    def reset(self):
        self._ask("reset")

    def recover(self):
        super().recover()
        self._ask("recover")

    def act(self, verb, job_id):
        """What others do to a job: `cancel`, `crash`, `expire` or `forget`."""
        self._ask("act", verb=verb, job_id=job_id)

    def calls(self):
        return self._ask("state")["calls"]

    def jobs(self):
        """Oldest first, as `Get` gives them, with `runs` and the names that were `uploaded`."""
        return self._ask("state")["jobs"]

    def vendors_client(self, *arguments):
        """Runs Yandex's own `datasphere` command, which can reach only this stand-in."""
        launcher = Path(__file__).with_name("datasphere_client.py")
        address = f"127.0.0.1:{self._api.port}"
        return subprocess.run(
            [sys.executable, "-I", "-S", launcher, _client_folder(), address, *arguments],
            # With a token it tries no other way to sign in, and YC_AUTH leaves it none to try.
            env={"YC_IAM_TOKEN": self.token, "YC_AUTH": "oauth", "TMPDIR": self.sandbox.folder},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=120,
            check=False,
        )

    def _ask(self, verb, /, **given):
        return self._control.post(f"/control/{verb}", json=given).raise_for_status().json()


def _client_folder():
    install = [sys.executable, "-m", "pip", "install", "-qq", CLIENT, "--target"]
    name = f"{CLIENT.replace('==', '-')}-{sys.implementation.cache_tag}"
    return made_once(name, lambda folder: subprocess.run([*install, folder], check=True))
