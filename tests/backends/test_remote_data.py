"""What a backend keeps of a job: enough that nothing is sent twice, and nothing once it is gone."""

import os
import shlex
from dataclasses import replace
from pathlib import Path

import pytest
from backends.sites import use_s3
from support import cli, until, until_logged

from jupyterlab_jobs.backends.node import holds
from jupyterlab_jobs.backends.node.config import DeletedJob
from jupyterlab_jobs.backends.node.home import RemoteHome
from jupyterlab_jobs.blobs import BlobStore
from jupyterlab_jobs.model.job import Outcome
from jupyterlab_jobs.storage.records import write_record

MIB = 1 << 20
VALUES = """
rng = np.random.default_rng(0)
array = rng.normal(size=1_000_000)
frame = pd.DataFrame({"x": rng.normal(size=500_000), "n": rng.integers(9999, size=500_000)})
layers = [rng.normal(size=rng.integers(30_000)) for _ in range(200)]
open("out.bin", "wb").write(rng.bytes(6 << 20))
"""
USE = "array.size + len(frame) + len(layers) + len(open('out.bin', 'rb').read())"


def traffic(site):
    """The bytes that have crossed the far side's only network interface, counted at each hop."""
    return int(site.sh("grep lo: /proc/net/dev").split()[1])


def copies_of(site, word):
    """The files there that hold it. Ray has folders of its own."""
    places = f"{shlex.quote(site.dir)} /tmp/ray/session_2*/runtime_resources"
    return site.sh(f"grep -rlF {word} {places} 2>/dev/null").splitlines()


@pytest.mark.on("host")
@pytest.mark.own_service
def test_what_a_job_returned_is_not_uploaded_again_by_a_python_without_blake3(site, kernel, client):
    kernel.run("import numpy as np, pandas as pd")
    start = traffic(site)
    kernel.run(f"%%remote_job --quiet{VALUES}")
    down = traffic(site) - start
    for _ in range(2):
        before = traffic(site)
        assert kernel.value(f"%%remote_job --quiet\n{USE}") == kernel.value(USE)
        assert traffic(site) - before < down / 5
        cli("delete", client.jobs()[0].id)  # The job that made them still holds them.


@pytest.mark.on("host", "mlspace", on_demand=["slurm", "ray"])
@pytest.mark.own_service
def test_a_deleted_jobs_data_goes_but_for_what_another_job_has(site, client, write):
    own, shared, made, saved = (os.urandom(8).hex() for _ in range(4))
    write({"own.txt": own, "shared.txt": shared, "made.txt": made[::-1], "saved.txt": saved[::-1]})
    site.run(
        'cat own.txt shared.txt; rev made.txt >o; rev saved.txt >"$JUPYTERLAB_JOBS_CHECKPOINTS/c"'
    )
    Path("own.txt").unlink(), Path("o").unlink()
    site.run("cat shared.txt")
    second, first = client.jobs()
    assert all(copies_of(site, word) for word in (own, shared, made, saved))
    cli("delete", first.id)
    until(lambda: not any(copies_of(site, word) for word in (own, made, saved)))
    assert copies_of(site, shared)
    assert site.run("cat shared.txt").stdout == shared
    cli("gc", "--older-than", "0s", "--unpulled")
    until(lambda: not copies_of(site, shared))
    until(lambda: not site.sh(f"find {shlex.quote(site.dir)}/blobs -type f"))
    assert not site.files("jobs")
    assert not site.sh(f"ls /tmp/ray/session_2*/logs/job-driver-jobs-{second.id}-*")


@pytest.mark.on("host")
@pytest.mark.own_service
def test_data_goes_later_if_the_backend_does_not_answer(site, client, write):
    ended, forgotten, gate = os.urandom(8).hex(), os.urandom(8).hex(), site.gate()
    write({"ended.txt": ended})
    site.run("cat ended.txt")
    Path("ended.txt").unlink()
    write({"live.txt": forgotten})
    marker = gate.path.with_suffix(".ran")
    live = site.detach(f"echo up; {gate.sh}; cp live.txt {marker}")
    until_logged(client, live, "up")
    site.cluster.cut_link()
    until(lambda: client.get(live).is_unreachable)
    cli("delete", "--force", *(job.id for job in client.jobs()))
    cli("service", "stop")
    assert copies_of(site, ended)
    site.cluster.restore_link()
    cli("service", "start")
    until(lambda: not copies_of(site, ended))
    gate.open()
    until(lambda: not copies_of(site, forgotten))
    assert marker.read_text() == forgotten


def test_chunks_stay_while_another_job_is_storing_results(tmp_path):
    """It may have found one of them there already, and no record says so yet."""
    home = RemoteHome.open(str(tmp_path))
    store, saving = BlobStore(home.blobs), home.job("saving")
    holds.hold(home, "deleted", [ref := store.put(b"the same result")])
    saving.root.mkdir()
    saving.started.touch(), saving.saving.touch()
    deleted = [DeletedJob("deleted", None, [])]
    assert home.delete_jobs(deleted) == []
    write_record(saving.outcome, replace(Outcome.killed(), results=store.put_document(0, [ref])))
    assert home.delete_jobs(deleted) == ["deleted"]
    home.remove_job("saving", "saving")
    assert store.has(ref)
    assert home.delete_jobs([DeletedJob("saving", None, [])]) == ["saving"]
    assert not list(home.blobs.glob("*/*"))


@pytest.mark.on("datasphere")
def test_datasphere_deletes_its_own_job(site, client):
    site.run("echo a >a.txt")
    assert len(site.cluster.jobs()) == 1
    cli("delete", client.jobs()[0].id)
    assert site.cluster.jobs() == []


@pytest.mark.on_demand
@pytest.mark.on("ray", "mlspace")
@pytest.mark.own_service
def test_a_store_keeps_results_for_the_next_job_until_both_are_deleted(
    site, s3, client, monkeypatch
):
    keys = {"nfs": None, "region": "SR003"} if site.kind == "mlspace" else {}
    import s3fs

    use_s3(site, s3, monkeypatch, **keys)
    files = s3fs.S3FileSystem(skip_instance_cache=True, use_listings_cache=False)

    def large():
        found = files.find(f"{s3.bucket}/store", detail=True).items()
        return {name: each["LastModified"] for name, each in found if each["size"] > MIB}

    made = site.run("head -c 40000000 /dev/urandom >model.bin; cksum <model.bin").stdout
    assert len(kept := large()) == 10
    before = traffic(site)
    assert site.run("cksum <model.bin").stdout == made
    assert traffic(site) - before < 10 * MIB
    assert large() == kept
    cli("delete", *(job.id for job in client.jobs()))
    until(lambda: not files.find(f"{s3.bucket}/store"))
    Path("model.bin").unlink()
    site.run("true")  # On ML Space only a job reaches the NFS.
    until(lambda: not site.sh(f"find {shlex.quote(site.dir)}/blobs -size +1M"))
