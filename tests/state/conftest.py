"""A notebook and its jobs as separate processes, with nothing between them but a blob store."""

import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

HERE = Path(__file__).parent


class RemoteError(Exception):
    pass


class Shell:
    def __init__(self, root):
        folders = [str(HERE), str(HERE.parents[1])]
        self.process = subprocess.Popen(
            [sys.executable, "-c", "import notebook_process; notebook_process.serve()", str(root)],
            cwd=root / "notebook",
            env={**os.environ, "PYTHONPATH": os.pathsep.join(folders), "MPLBACKEND": "agg"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def call(self, *order):
        print(json.dumps(order), file=self.process.stdin, flush=True)
        reply = json.loads(self.process.stdout.readline())
        if "raised" in reply:
            raise RemoteError(reply["raised"])
        return SimpleNamespace(**reply["returned"] or {})

    def close(self):
        self.process.kill()
        self.process.communicate()


class Notebook:
    error = RemoteError

    def __init__(self, root):
        self.root = root
        self.folder = root / "notebook"
        self.folder.mkdir()
        self.kernel = Shell(root)

    def run(self, source):
        """Run a cell in the kernel, and return the repr of its value."""
        outcome = self.kernel.call("run", source)
        assert outcome.error is None, outcome.error
        return outcome.value

    def send(self, source, **options):
        sent = self.kernel.call("send", source, options)
        sent.source = source
        return sent

    def work(self, sent, source=None, moved=None, **options):
        worker = Shell(self.root)
        try:
            job = worker.call(
                "work", source or sent.source, sent.ref, sent.path, moved or {}, options
            )
        finally:
            worker.close()
        job.sent = sent
        return job

    def detach(self, source, **options):
        return self.work(self.send(source), **options)

    def pull(self, job, waited=False, **options):
        return self.kernel.call(
            "apply", job.result, job.sent.ref, job.sent.key, {"waited": waited, **options}
        )

    def remote(self, source, **options):
        """Run a cell as a job that is waited for, and expect nothing to go wrong."""
        job = self.detach(source, **options)
        assert job.error is None, job.error
        job.applied = self.pull(job, waited=True)
        said = (job.sent.problems, job.sent.notices, job.notices, job.applied.notices)
        assert (*said, job.applied.errors) == ([], [], [], [], [])
        return job

    def restart(self):
        self.kernel.close()
        self.kernel = Shell(self.root)


@pytest.fixture
def notebook(tmp_path):
    opened = Notebook(tmp_path)
    yield opened
    opened.kernel.close()
