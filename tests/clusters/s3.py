"""A real S3 server, SeaweedFS. It takes eight ports, so it gets a network of its own."""

import json
import secrets
from contextlib import ExitStack, contextmanager

from .filesystem import HOME
from .forwarder import Forwarder
from .programs import weed
from .sandbox import Sandbox

PORT = 8333
_OPTIONS = [
    f"-dir={HOME}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false",
    "-master.volumeSizeLimitMB=64", "-volume.max=50", "-s3", f"-s3.port={PORT}",
    "-s3.port.iceberg=0", "-s3.config=/etc/s3.json",
]  # fmt: skip


class S3:
    bucket = "jobs"

    def __init__(self, sandbox, cleanup):
        self._sandbox, self._cleanup = sandbox, cleanup
        key, secret = "test", secrets.token_hex(16)
        identity = {
            "name": "test",
            "credentials": [{"accessKey": key, "secretKey": secret}],
            "actions": ["Admin", "Read", "Write", "List", "Tagging"],
        }
        sandbox.files.write("/etc/s3.json", json.dumps({"identities": [identity]}))
        sandbox.files.show(weed().parent.parent)
        sandbox.boot()
        sandbox.start("weed", [weed(), "server", *_OPTIONS], as_root=False)
        sandbox.wait_for(lambda: sandbox.is_listening(PORT), "weed")
        sandbox.run(f"{weed()} shell", input=f"s3.bucket.create -name {self.bucket}\n")
        self._port = cleanup.enter_context(Forwarder(sandbox, PORT)).port
        self._served = set()
        self.environment = {
            "AWS_ACCESS_KEY_ID": key,
            "AWS_SECRET_ACCESS_KEY": secret,
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self._port}",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_DEFAULT_REGION": "us-east-1",
        }

    def serve_in(self, cluster):
        """Make the same URL work on the cluster's far side."""
        if cluster not in self._served:
            self._cleanup.enter_context(
                Forwarder(
                    self._sandbox, PORT, port=self._port, new_socket=cluster.sandbox.new_socket
                )
            )
            self._served.add(cluster)


@contextmanager
def start_s3():
    with Sandbox("s3") as sandbox, ExitStack() as cleanup:
        yield S3(sandbox, cleanup)
