"""What the stand-in holds, and the ways in which a test can make it behave."""

import hashlib
import secrets
import shutil
import threading
from collections import defaultdict, deque
from dataclasses import dataclass, field
from pathlib import Path

from yandex.cloud.datasphere.v2.jobs import jobs_pb2 as jobs

ROOT = Path.home() / "cloud"


@dataclass
class Quirks:
    """Where the real service's way is unknown, the default is one guess and tests try others."""

    tokens: list  # those that are honoured
    keys: dict = field(default_factory=dict)  # public ones, by id
    token_seconds: int = 43200
    machines: dict = field(default_factory=lambda: {"c1.4": 64, "c1.8": 64, "g1.1": 1, "g1.2": 1})
    page_size: int = 50
    stream_replies: int = 0  # A log stream ends after so many,
    stream_breaks: bool = False  # and with an error.
    replays_logs: bool = True
    log_limit: int = 100_000_000
    results_limit: int = 1_000_000_000
    collects_when_cancelled: bool = True
    failure_is_error: bool = False  # of the operation, in place of a return code
    lists_cached_inputs: bool = False  # with an empty URL
    ignored_cancels: int = 0
    damaged_downloads: int = 0


class Cloud:
    def __init__(self, site):
        self.site = site
        self.changed = threading.Condition()
        self.jobs = {}
        self.reset()

    def reset(self):
        for job in list(self.jobs.values()):
            job.cancel(graceful=False)
            job.join()
        self.recover()
        self.jobs, self.operations, self.calls = {}, {}, []
        self.signatures = {}
        shutil.rmtree(ROOT, ignore_errors=True)
        (ROOT / "files").mkdir(parents=True)

    def recover(self):
        self.quirks, self.faults = Quirks([self.site["token"]]), defaultdict(deque)

    def called(self, name):
        """Returns the fault that the call is to meet, and whether it takes effect first."""
        with self.changed:
            self.calls.append(name)
            return self.faults[name].popleft() if self.faults[name] else (None, False)

    def spend(self, quirk):
        with self.changed:
            left = getattr(self.quirks, quirk)
            setattr(self.quirks, quirk, max(0, left - 1))
        return left

    def path(self, sha256):
        return ROOT / "files" / sha256

    def keep(self, desc, data, compression=jobs.NONE):
        self.path(digest := hashlib.sha256(data).hexdigest()).write_bytes(data)
        return jobs.File(
            desc=desc, sha256=digest, size_bytes=len(data), compression_type=compression
        )

    def signed(self, method, file):
        self.signatures[signature := secrets.token_hex(16)] = (method, file)
        return jobs.StorageFile(file=file, url=f"{self.site['storage']}/o?signature={signature}")


def new_id():
    return f"bt1{secrets.token_hex(9)[:17]}"
