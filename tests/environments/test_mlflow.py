"""MLflow from a job. The first test needs `pip install mlflow`."""

import os
from pathlib import Path

import pytest

from jupyterlab_jobs.capture.inputs.environment import capture_environment
from jupyterlab_jobs.capture.inputs.mlflow import configure_mlflow
from jupyterlab_jobs.model.job import ResolvedPlacement, Resources
from jupyterlab_jobs.options.definitions import Options


@pytest.mark.on_demand
def test_cells_and_trials_log_to_the_notebooks_store(kernel):
    pytest.importorskip("mlflow")
    kernel.run("import mlflow")
    kernel.run(
        "%%remote_job --sweep x=[1,2]\nwith mlflow.start_run():\n"
        "    mlflow.log_metric('x', x)\n    mlflow.log_text('hi', 'note.txt')"
    )
    assert kernel.value("sorted(mlflow.search_runs()['metrics.x'])") == "[1.0, 2.0]"
    note = "mlflow.artifacts.load_text(mlflow.search_runs().artifact_uri[0] + '/note.txt')"
    assert kernel.value(note) == "'hi'"
    kernel.run("mlflow.set_experiment('other'); run = mlflow.start_run()")
    kernel.run("%%remote_job\nmlflow.log_metric('loss', 0.5)")
    assert kernel.value("mlflow.get_run(run.info.run_id).data.metrics") == "{'loss': 0.5}"


def capture_with(monkeypatch, variables, *, is_remote):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    environment = capture_environment(Options(), at_start=os.environ)
    placement = ResolvedPlacement("far", None, Resources(), is_remote=is_remote)
    return environment, configure_mlflow(environment, ["mlflow"], placement, "false", dry_run=True)


def test_a_servers_settings_are_sent_except_its_token(monkeypatch):
    settings = {"MLFLOW_TRACKING_URI": "https://mlflow.example.org", "MLFLOW_EXPERIMENT_NAME": "e"}
    environment, _ = capture_with(
        monkeypatch, {**settings, "MLFLOW_TRACKING_TOKEN": "t"}, is_remote=True
    )
    assert environment.values == settings
    assert "--secret MLFLOW_TRACKING_TOKEN" in environment.secret_notices()[0]


def test_a_local_store_is_shared_and_a_remote_job_gets_a_notice(monkeypatch, folder):
    settings = {"MLFLOW_TRACKING_URI": "sqlite:///runs.db"}
    environment, notices = capture_with(monkeypatch, settings, is_remote=False)
    assert (environment.values["MLFLOW_TRACKING_URI"], notices) == (
        f"sqlite:///{Path.cwd()}/runs.db",
        [],
    )
    environment, [notice] = capture_with(monkeypatch, settings, is_remote=True)
    assert environment.values == {}
    assert "cannot reach MLflow's store" in notice
