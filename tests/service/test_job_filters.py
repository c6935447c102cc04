"""The service's list filter. ui-tests/unit/filter.spec.ts gives the panel's the same cases."""

import json

from jupyterlab_jobs.model.job import Job, now
from jupyterlab_jobs.service.jobs.index import JobFilter, JobIndex
from jupyterlab_jobs.storage.records import from_json


def test_the_index_finds_the_jobs_that_the_panel_shows(pytestconfig, tmp_path):
    fixture = json.loads((pytestconfig.rootpath / "tests/fixtures/job_filters.json").read_bytes())
    common = {"kind": "command", "folder": "/", "created_at": now()}
    index = JobIndex(tmp_path / "index")
    index.put(from_json(Job, common | job) for job in fixture["jobs"])
    for case in fixture["cases"]:
        given = dict(case["filter"])
        sweep = None if given.pop("trials", True) else ""
        assert sorted(index.find(JobFilter(**given, sweep=sweep))) == case["ids"], case["filter"]
