"""A stand-in for Cloud.ru ML Space's API, which really runs jobs. Its code is in far/mlspace.

The caller reaches its port, and the NFS of the region SR006. That of SR003 it does not see.
"""

import json
import secrets
import subprocess
import sys
import uuid

import httpx

from .cluster import Cluster
from .filesystem import FAR_PROGRAMS, UID
from .forwarder import Forwarder
from .programs import made_once
from .sandbox import USER_PATH

PORT = 8080
IMAGE = "registry.example.org/aicloud-base-images/py3.11-torch:0.0.40"
_CLIENT = "cloudru-ml-cli==1.3.0"


def vendors_client():
    """A folder with ML Space's own `mls` and all that it needs, apart from the tests' packages."""
    install = [sys.executable, "-m", "pip", "install", "-qq", "--ignore-installed", _CLIENT]
    name = f"{_CLIENT.replace('==', '-')}-{sys.implementation.cache_tag}"
    return made_once(name, lambda folder: subprocess.run([*install, "-t", folder], check=True))


class MlSpace(Cluster):
    type = "mlspace"
    hostname = "mlspace"
    home = "/home/jovyan"

    def prepare(self):
        self.nfs = self.sandbox.folder / "nfs"
        self.nfs.mkdir()
        for place in (self.home, "/srv/nfs/SR006"):
            self.files.mount("as-user", place, self.nfs, UID)
        self.files.make_folder("/srv/nfs/SR003", owner=UID)
        self.keys = {name: secrets.token_hex(16) for name in ("key_id", "key_secret", "x_api_key")}
        self.keys["x_workspace_id"] = str(uuid.uuid4())
        path = f"{self.python.removesuffix('/python')}:{USER_PATH}"
        site = {"port": PORT, "keys": self.keys, "uid": UID, "path": path, "image": IMAGE}
        self.files.write("/etc/mlspace.json", json.dumps(site), mode=0o600)

    def start(self):
        sandbox = self.sandbox
        variables = {"PYTHONPATH": FAR_PROGRAMS}
        sandbox.start("mlspace", ["python3", "-Sm", "mlspace"], variables=variables)
        sandbox.wait_for(lambda: sandbox.is_listening(PORT), "mlspace")
        self._forwarder = self.cleanup.enter_context(Forwarder(sandbox, PORT))
        self._control = f"http://127.0.0.1:{self._forwarder.port}/control"
        self._http = self.cleanup.enter_context(httpx.Client(trust_env=False, verify=False))
        self.endpoint = f"http://127.0.0.1:{self._forwarder.port}/public/v2"
        self.backend = {
            "type": self.type,
            "profile": "default",
            "profile-dir": str(self.write_profile(sandbox.folder / ".mls")),
            "endpoint": self.endpoint,
            "nfs": str(self.nfs),
            "poll": "50ms",
            "patience": "20s",
        }

    def write_profile(self, folder, endpoint=None, **keys):
        """As `mls configure` does."""
        folder.mkdir(exist_ok=True)
        config = {"region": "SR006", "output": "json", "endpoint_url": endpoint or self.endpoint}
        for name, values in (("config", config), ("credentials", self.keys | keys)):
            lines = "".join(f"{key} = {value}\n" for key, value in values.items())
            (folder / name).write_text(f"[default]\n{lines}")
        return folder

    def control(self, verb, **arguments):
        """Calls a method of `Control` in far/mlspace/control.py."""
        return self._http.post(f"{self._control}/{verb}", json=arguments).raise_for_status().json()

    def reset(self):
        self.control("reset")

    def recover(self):
        super().recover()
        self.control("calm")
        self.write_profile(self.sandbox.folder / ".mls")

    def cut_link(self):
        self._forwarder.stop()

    def restore_link(self):
        self._forwarder.start()
