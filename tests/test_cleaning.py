import asyncio
import os
import time
from dataclasses import replace
from pathlib import Path

from support import cli, cli_json, detach, until, until_logged

from jupyterlab_jobs.blobs import BlobStore
from jupyterlab_jobs.model.job import Job, stamp
from jupyterlab_jobs.model.records import write_record
from jupyterlab_jobs.model.spec import JobSpec, Private
from jupyterlab_jobs.model.upkeep import Cleaning
from jupyterlab_jobs.service.cleaning import Cleaner
from jupyterlab_jobs.service.desk import Desk
from jupyterlab_jobs.service.records import JobRecords
from jupyterlab_jobs.service.supervisor import Supervisor
from jupyterlab_jobs.service.updates import Updates


def age(client, days):
    """As if all had happened that long ago."""
    moment = time.time() - days * 86400
    for path in (*client.home.blobs.glob("*/*"), client.home.service / "cleaned"):
        os.utime(path, (moment, moment))
    for job in client.jobs():
        if job.status.ended:
            write_record(client.home.job(job.id).record, replace(job, finished_at=stamp(moment)))


def stored(client):
    return b"".join(path.read_bytes() for path in client.home.blobs.glob("*/*"))


def test_old_jobs_go_but_not_unpulled_results_nor_data_in_use(client, write, gate):
    write({f"{name}.txt": f"{name}-data" for name in ("old", "unpulled", "live", "planned")})
    cli("run", "--", "sh", "-c", "cp old.txt taken.out")
    old = client.jobs()[0].id
    unpulled = client.wait(detach("tr a-z A-Z <unpulled.txt >kept.out")).id
    until_logged(client, detach(f"cat live.txt; {gate.sh}"), "live")
    cli("run", "--cron", "0 0 1 1 *", "--", "cat", "planned.txt")
    assert cli_json("gc")["deleted"] == []
    age(client, 10)
    assert cli_json("gc", "--older-than", "11d")["deleted"] == []
    plan = cli_json("gc", "--older-than", "9d", "--dry-run")
    assert b"old-data" in stored(client)
    done = cli_json("gc", "--older-than", "9d")
    assert (plan["deleted"], plan["freed"]) == (done["deleted"], done["freed"])
    assert (done["deleted"], done["spared"]) == ([old], [unpulled])
    assert b"old-data" not in stored(client)
    assert b"live-data" in stored(client)
    assert b"planned-data" in stored(client)
    cli("download-files", unpulled)
    assert Path("kept.out").read_text() == "UNPULLED-DATA"
    said = cli("gc", "--older-than", "9d")
    assert "Deleted 1 job" in said.stderr
    assert "Inputs and results" in said.stdout


def test_data_that_a_submission_has_just_stored_stays(client):
    ref = client.blobs.put(b"about to be submitted")
    assert cli_json("gc")["recent"] == 21
    assert client.blobs.has(ref)


def test_what_a_running_job_has_stored_stays_however_long_it_takes(home):
    home.create()
    began = time.time() - 3 * 3600
    running = Job("a" * 10, "", "cell", "local", "/", stamp(began), started_at=stamp(began))
    records, store = JobRecords(home), BlobStore(home.blobs)
    before, since = store.put(b"before"), store.put(b"since")
    for ref, moment in ((before, began - 60), (since, began + 60)):
        os.utime(store.path(ref), (moment, moment))

    async def clean():
        await records.create(running, JobSpec("", "/", command=["true"]), Private(), None)
        supervisor = Supervisor(home, records, updates := Updates())
        desk = Desk(home, records, supervisor, updates)
        await Cleaner(home, records, supervisor, desk).clean(Cleaning())

    asyncio.run(clean())
    assert (store.has(before), store.has(since)) == (False, True)


def test_a_job_with_unstored_files_is_spared_and_one_is_deleted_with_no_ledger(client):
    job = client.wait(detach("false"))
    work = client.home.job(job.id).work
    until(lambda: not work.exists())
    work.mkdir()
    assert client.clean(Cleaning(older_than=0)).spared == [job.id]
    client.home.ledger.mkdir()  # It cannot be written, as on a full disk.
    client.delete(job.id)
    assert client.jobs() == []


def test_a_retention_applies_by_itself_and_a_pulled_cell_counts(kernel, client, configure):
    kernel.run("%%remote_job\nx = 1")
    detached = kernel.run("%%remote_job --detach\ny = 2").job_id
    client.wait(detached)
    configure("retention: 7d")
    age(client, 8)
    cli("service", "stop")
    until(lambda: [job.id for job in client.jobs()] == [detached])
    kernel.run("%job pull")
    assert kernel.value("y") == "2"


def test_many_jobs_are_deleted_at_once(client):
    jobs = [client.wait(detach(script)).id for script in ("false", "true", "touch made")]
    cli("delete", "--status", "failed")
    assert "--unpulled deletes them too" in cli("delete", "--all").stderr
    assert [job.id for job in client.jobs()] == jobs[2:]
    assert "Either name jobs" in cli("delete", jobs[2], "--dry-run", code=2).stderr
    cli("delete", "--all", "--unpulled")
    assert client.jobs() == []
