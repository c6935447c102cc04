"""Jobs and the service when the disk fills up. The home is on a small tmpfs."""

import os
import subprocess
from contextlib import suppress

import pytest
from support import cli, detach, kill_process, log_of, until, until_logged

from jupyterlab_jobs.model.job import Status

pytestmark = [
    pytest.mark.own_service,
    pytest.mark.skipif(os.geteuid() != 0, reason="only root can mount a file system"),
]
FULL = "No space left on device"


class Disk:
    def __init__(self, folder):
        self._filler = folder / "filler"

    def fill(self):
        with suppress(OSError), self._filler.open("ab", buffering=0) as file:
            while True:
                file.write(bytes(4096))

    def free(self):
        self._filler.unlink(missing_ok=True)


@pytest.fixture
def disk(home):
    home.root.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "small", home.root], check=True)
    yield (disk := Disk(home.root))
    disk.free()
    cli("service", "stop")
    subprocess.run(["umount", "--lazy", home.root], check=True)


def test_a_submission_is_refused_and_leaves_no_job(disk, client, kernel):
    kernel.run("%%remote_job\na = 1")
    disk.fill()
    for refusal in (
        kernel.fail("%%remote_job\na += 1").traceback,
        cli("run", "true", code=1).stderr,
    ):
        assert FULL in refusal
        assert "jupyter jobs gc" in refusal
    assert len(client.jobs()) == 1
    disk.free()
    assert kernel.run("%%remote_job\na + 1").value == "2"


def test_a_job_that_fills_the_disk_fails_and_can_be_deleted(disk, client):
    assert FULL in cli("run", "--", "sh", "-c", "echo >&2; cat /dev/zero >big", code=1).stderr
    (job,) = client.jobs()
    assert job.status is Status.FAILED
    cli("delete", job.id)
    assert cli("run", "echo", "well").stdout == "well\n"


def test_a_running_job_goes_on_and_says_what_it_could_not_store(disk, client, gate, tmp_path):
    job_id = detach(f"echo up; {gate.sh}; seq 100000; touch {tmp_path}/done")
    until_logged(client, job_id, "up")
    disk.fill()
    gate.open()
    job = client.wait(job_id)
    assert (tmp_path / "done").exists()
    assert FULL in f"{job.message} {client.results(job).notices}"
    disk.free()
    kill_process(client.status()["pid"])
    assert client.wait(job_id).status is job.status
    assert log_of(client, job_id).startswith("up\n1\n2\n")


def test_variables_that_do_not_fit_are_named_and_the_others_return(disk, kernel, home):
    kernel.run("import os, numpy as np\na, seen = 1, []")
    large = "big = os.urandom(16 << 20); grid = np.random.rand(2 << 20)"
    shown = kernel.fail(f"%%remote_job\na = 2; seen.append(3); {large}")
    assert all(word in shown.traceback for word in (FULL, "big (16 MiB)", "grid (16 MiB)"))
    assert shown.stderr == ""
    assert kernel.value("a, seen, 'big' in dir()") == "(2, [3], False)"
    assert sum(path.stat().st_size for path in home.blobs.glob("*/*")) < 1 << 20
    assert kernel.value("%%remote_job\nfits = os.urandom(5 << 20); a") == "2"


def test_a_file_cut_off_by_a_full_home_does_not_replace_the_good_one(disk, write, folder):
    write({"data.csv": (rows := "a row of data\n" * 40_000)})
    cut_off = "cat /dev/zero > big; yes 'a row of data' | head -30000 > data.csv; rm big; exit 1"
    cli("run", "--", "sh", "-c", cut_off, code=1)
    assert (folder / "data.csv").read_text() == rows


def test_a_full_folder_keeps_every_file_as_it_was(client, folder):
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "small", folder], check=True)
    try:
        os.chdir(folder)
        (folder / "m.txt").write_bytes(data := os.urandom(600 << 10))
        done = cli("run", "--", "sh", "-c", "mv m.txt n.txt; echo more >> n.txt", code=1)
        assert FULL in done.stderr
        assert {path.name: path.read_bytes() for path in folder.iterdir()} == {"m.txt": data}
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)
        os.chdir(folder)


def test_a_queued_job_waits_for_space_and_a_running_one_can_be_killed(disk, client, home):
    running, queued = detach("echo up; sleep 600", "--cpus", 2), detach("echo later")
    until_logged(client, running, "up")
    disk.fill()
    cli("kill", running)
    assert client.wait(running).status is Status.STOPPED
    until(lambda: "room on the disk" in client.get(queued).summary)
    disk.free()
    assert client.wait(queued).status is Status.COMPLETED


def test_the_service_starts_on_a_full_disk_and_can_delete_jobs(disk, client):
    job_id = client.wait(detach("seq 400000")).id
    cli("service", "stop")
    disk.fill()
    cli("delete", job_id)
    assert cli("run", "echo", "well").stdout == "well\n"
