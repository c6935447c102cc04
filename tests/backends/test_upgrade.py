"""Jobs that the first release started go on under today's service."""

import io
import json
import os
import subprocess
import sys
import tarfile
from dataclasses import replace
from pathlib import Path

import pytest
from backends.sites import use_s3
from support import ROOT, cli, until

from jupyterlab_jobs.backends.allocation import Allocation, all_allocations, load_allocation
from jupyterlab_jobs.model.job import Reason, Status
from jupyterlab_jobs.storage.layout import JobFolder

FIRST_RELEASE = "7736af3"
JOB = "abcdefghjk"


@pytest.fixture(scope="module")
def old_cli(tmp_path_factory):
    """Runs `jupyter jobs` of the first release, and returns what it prints."""
    command = ["git", "-C", ROOT, "archive", FIRST_RELEASE, "jupyterlab_jobs"]
    archive = subprocess.run(command, capture_output=True, check=False)
    if archive.returncode:
        pytest.skip(f"This clone lacks the commit {FIRST_RELEASE}. Run: git fetch --unshallow")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extraction_filter = lambda member, _: member
        files.extractall(code := tmp_path_factory.mktemp("first-release"))

    def run(*arguments):
        command = [sys.executable, "-m", "jupyterlab_jobs.cli", *arguments]
        environment = os.environ | {"PYTHONPATH": str(code)}
        return subprocess.check_output(command, env=environment, text=True).strip()

    return run


def upgrade_under_running_jobs(site, old_cli, client, write):
    write({"in.txt": "data"})
    gate, start = site.gate(), ("run", "--detach", "--", "sh", "-c")
    job_id = old_cli(*start, f"echo up; {gate.sh}; tr a-z A-Z <in.txt >out.txt; echo down")
    doomed = old_cli(*start, "echo part >part.txt; echo up; sleep 600")
    folders = [client.home.job(each) for each in (job_id, doomed)]
    until(lambda: all(f.output.exists() and b"up" in f.output.read_bytes() for f in folders))
    old_cli("service", "stop")
    assert "allocation" not in json.loads(folders[0].launch.read_text())

    cli("kill", doomed)
    assert (client.get(doomed).reason, client.get(job_id).status) == (Reason.KILLED, Status.RUNNING)
    gate.open()
    assert cli("attach", job_id).stdout == "up\ndown\n"
    cli("download-files", doomed)
    assert (Path("out.txt").read_text(), Path("part.txt").read_text()) == ("DATA", "part\n")
    cli("delete", job_id, doomed)
    until(lambda: not site.files("jobs"))


@pytest.mark.on("slurm", on_demand=["host", "pbs", "ray", "datasphere", "mlspace"])
@pytest.mark.own_service
def test_running_jobs_finish_or_are_killed_after_an_upgrade(site, old_cli, client, write):
    upgrade_under_running_jobs(site, old_cli, client, write)


@pytest.mark.on(on_demand=["mlspace"])
@pytest.mark.own_service
def test_so_do_jobs_that_report_through_a_store(site, s3, old_cli, client, write, monkeypatch):
    use_s3(site, s3, monkeypatch, nfs=None, region="SR003")
    upgrade_under_running_jobs(site, old_cli, client, write)


SENT = Allocation(JOB, tries=1, is_submitted=True)
IN_DOUBT = replace(SENT, is_submitted=False)
RAY = {"submission_id": f"jobs-{JOB}-run-0a0b0c", "node_ip": None}
RAY_IDS = {"tag": f"{JOB}-run-0a0b0c", "engine_id": RAY["submission_id"]}
CREATED = {"name": "train-1", "creation": "op1", "job_id": "ds1"}
UPLOADED = CREATED | {"uploaded": "yes"}
ML_SPACE = {"tag": f"{JOB}-1", "workspace": "w", "made_at": 5.0, "tries": 2, "fault": "504"}
ML_SPACE_SENT = replace(SENT, tag=f"{JOB}-1", tries=2, details={"workspace": "w", "error": "504"})
OLD_RECORDS = {  # launch.json, whether the file `accepted` exists, and what they become
    "agent": ({"job_id": JOB, "attempt": 1, "home": "/h", "lineage": JOB}, True, SENT),
    "agent in doubt": ({"job_id": JOB, "attempt": 1, "home": "/h"}, False, IN_DOUBT),
    "ray in doubt": (RAY, False, replace(IN_DOUBT, **RAY_IDS)),
    "ray with held results": (
        RAY | {"node_ip": "10.0.0.2"},
        True,
        replace(SENT, **RAY_IDS, details={"node": "10.0.0.2"}),
    ),
    "datasphere being created": (
        {"name": "train-1", "creation": None, "job_id": None, "execution": None},
        False,
        Allocation(JOB, details={"name": "train-1"}),
    ),
    "datasphere being uploaded": (
        CREATED | {"execution": None},
        False,
        Allocation(JOB, details=CREATED),
    ),
    "datasphere in doubt": (
        CREATED | {"execution": None},
        True,
        replace(IN_DOUBT, engine_id="ds1", details=UPLOADED),
    ),
    "datasphere": (
        CREATED | {"execution": "op2"},
        True,
        replace(SENT, engine_id="ds1", details=UPLOADED | {"execution": "op2"}),
    ),
    "mlspace in doubt": (
        ML_SPACE | {"in_doubt_since": 7.0, "name": None},
        False,
        replace(ML_SPACE_SENT, last_try_at=7.0, is_submitted=False),
    ),
    "mlspace": (
        ML_SPACE | {"in_doubt_since": None, "name": "lm-1"},
        True,
        replace(ML_SPACE_SENT, engine_id="lm-1"),
    ),
}


@pytest.mark.parametrize(("old", "is_accepted", "expected"), OLD_RECORDS.values(), ids=OLD_RECORDS)
def test_each_old_launch_record_becomes_an_allocation(tmp_path, old, is_accepted, expected):
    (folder := JobFolder(tmp_path / JOB)).root.mkdir()
    folder.launch.write_text(json.dumps({"format": 1, **old}))
    if is_accepted:
        folder.accepted.touch()
    migrated = load_allocation(folder.launch)
    assert migrated == replace(expected, created_at=old.get("made_at", migrated.created_at))
    assert migrated.job_id == JOB
    assert all_allocations(folder) == [migrated]
