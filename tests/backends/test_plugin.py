"""A plain `Backend` from another package, as docs/writing-a-backend.md describes one."""

import pytest
from backends.sites import install_plugin
from support import cli

PACKAGE = """
from dataclasses import dataclass

from jupyterlab_jobs.backends import Backend, Observation
from jupyterlab_jobs.model.backends import Check
from jupyterlab_jobs.model.job import Outcome, Reason
from jupyterlab_jobs.model.settings import BackendSettings


@dataclass(frozen=True, kw_only=True)
class LsfSettings(BackendSettings):
    cluster_name: str


class LsfBackend(Backend[LsfSettings]):
    settings_class = LsfSettings
    seen = {}

    async def offer(self, request, private):
        request.check_options(self.settings.name)
        return request.resources

    async def launch(self, job):
        outcome = Outcome.failed(Reason.PREEMPTED, f"{self.settings.cluster_name} is full.")
        self.seen[job.id] = Observation(outcome.status, engine_id="17", outcome=outcome)

    async def poll(self):
        return dict(self.seen)

    async def cancel(self, job_id, *, force):
        pass

    async def release(self, job_id):
        del self.seen[job_id]

    async def nodes(self):
        return []

    async def check(self, private):
        yield Check("Cluster", passed=True, detail=self.settings.cluster_name)
"""


@pytest.mark.own_service
def test_an_entry_point_adds_a_type(configure, client, tmp_path, monkeypatch):
    entry_points = "lsf = my_package:LsfBackend\nbroken = no_package:Backend"
    install_plugin(tmp_path / "site", "my_package", PACKAGE, entry_points)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    configure("backends: {far: {type: lsf, cluster-name: north}}")
    assert "Cluster: north" in cli("doctor", "far").stdout
    assert "north is full" in cli("run", "--backend", "far", "--", "true", code=1).stderr
    assert client.jobs()[0].engine_id == "17"
    for keys, words in (("type: lsf", "cluster-name"), ("type: broken", "could not be loaded")):
        configure(f"backends: {{far: {{{keys}}}}}")
        assert words in cli("doctor", code=1).stdout
