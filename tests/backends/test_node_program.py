"""The node program with several jobs and an idle time, as a real process from the bundle."""

import io
import subprocess
import sys
import time
import zipfile
from contextlib import ExitStack

import pytest
from support import Running, until

from jupyterlab_jobs.backends.node.config import Assignment, JobFiles, NodeConfig
from jupyterlab_jobs.backends.node.home import RemoteHome
from jupyterlab_jobs.backends.node.program import Inbox
from jupyterlab_jobs.backends.remote.bundle import bundle
from jupyterlab_jobs.model.job import Job, Outcome, Status, new_id, now
from jupyterlab_jobs.model.spec import JobSpec, Private
from jupyterlab_jobs.storage.layout import Launch
from jupyterlab_jobs.storage.records import read_record


@pytest.fixture(scope="module")
def code(tmp_path_factory):
    folder = tmp_path_factory.mktemp("code")
    zipfile.ZipFile(io.BytesIO(bundle().data)).extractall(folder)
    return folder


class Node:
    """A home, in which node programs run jobs that each add their id to one file."""

    def __init__(self, code, folder, stack):
        self.home, self._runs = RemoteHome.open(str(folder / "home")), folder / "runs"
        self._code, self._folder, self._stack = code, folder, stack
        self._runs.touch()

    def job(self, script=":"):
        job = Job(job_id := new_id(), "name", "command", "far", "/project", now())
        command = ["sh", "-c", f"echo {job_id} >>{self._runs}; {script}"]
        spec = JobSpec(job.name, job.folder, command=command)
        files = JobFiles(job, spec, Private(), Launch(job_id, 1, "", job_id, is_remote=True))
        return Assignment(job_id, job_id, files=files)

    def start(self, **limits):
        """Return the process and its inbox."""
        config = NodeConfig(str(self.home.root), keep=86400, tag=new_id(), **limits)
        (path := self._folder / f"{config.tag}.json").write_bytes(config.to_bytes())
        command = [sys.executable, "-S", self._code, "jupyterlab_jobs.backends.node.program", path]
        process = self._stack.enter_context(Running(command, stdin=subprocess.DEVNULL))
        self._stack.callback(process.kill)
        folder = self.home.allocation_folder(config.tag)
        until(folder.exists)
        return process, Inbox(folder)

    def runs(self):
        return self._runs.read_text().split()

    def status(self, assignment):
        return read_record(Outcome, self.home.job(assignment.job_id).outcome).status


@pytest.fixture
def node(code, tmp_path):
    with ExitStack() as stack:
        yield Node(code, tmp_path, stack)


def ids(assignments):
    return [each.job_id for each in assignments]


def test_it_runs_jobs_in_order_and_leaves_after_the_last_that_it_may(node, gate):
    jobs = [node.job(gate.sh), node.job("exit 3"), node.job(), node.job()]
    process, inbox = node.start(first_job=jobs[0], max_jobs=3, idle_seconds=600)
    until(node.runs)
    assert all(map(inbox.put, jobs[1:]))
    gate.open()
    assert process.wait(60) == 0
    assert (node.runs(), ids(inbox.unclaimed())) == (ids(jobs[:3]), ids(jobs[3:]))
    assert list(map(node.status, jobs[:3])) == [Status.COMPLETED, Status.FAILED, Status.COMPLETED]


def test_it_leaves_when_idle_but_not_while_a_job_runs(node):
    first, second = node.job("sleep 0.5"), node.job()
    process, inbox = node.start(first_job=first, max_jobs=9, idle_seconds=0.2)
    until(lambda: inbox.put(second))
    assert process.wait(60) == 0
    assert node.runs() == ids([first, second])
    assert not inbox.put(node.job())


def test_a_job_that_arrives_as_it_leaves_runs_once_or_is_handed_back(node):
    for delay in (0, 0.1, 0.19, 0.2, 0.21, 0.4):  # after it has opened its inbox
        process, inbox = node.start(max_jobs=2, idle_seconds=0.2)
        time.sleep(delay)
        before, accepted = len(node.runs()), []
        while inbox.put(job := node.job()):  # They keep coming, so one meets the very moment.
            accepted.append(job)
            time.sleep(0.002)
        assert process.wait(60) == 0
        assert node.runs()[before:] + ids(inbox.unclaimed()) == ids(accepted)


@pytest.mark.parametrize("is_busy", [False, True])
def test_a_signal_from_the_engine_ends_it_and_hands_waiting_jobs_back(node, is_busy):
    first, waiting = node.job("sleep 600" if is_busy else ":"), [node.job()] * is_busy
    process, inbox = node.start(first_job=first, max_jobs=9, idle_seconds=600)
    until(node.runs if is_busy else node.home.job(first.job_id).outcome.exists)
    assert all(map(inbox.put, waiting))
    process.terminate()
    process.wait(60)
    assert node.status(first) is (Status.FAILED if is_busy else Status.COMPLETED)
    assert (node.runs(), ids(inbox.unclaimed())) == ([first.job_id], ids(waiting))
    assert not inbox.put(node.job())
