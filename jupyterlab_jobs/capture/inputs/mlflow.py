"""Makes a job's MLflow log to where it would here. In its own folder it would start a new store."""

from __future__ import annotations

import os
import subprocess
import sys
from collections.abc import Collection
from pathlib import Path
from urllib.parse import unquote, urlsplit

from jupyterlab_jobs.capture.inputs.environment import Environment
from jupyterlab_jobs.model.job import ResolvedPlacement

_URI, _RUN = "MLFLOW_TRACKING_URI", "MLFLOW_RUN_ID"
_ARTIFACT_ROOT = "_MLFLOW_SERVER_ARTIFACT_ROOT"  # of experiments that the job creates
_SQLITE = "sqlite:///"
_WHY = "for MLflow"


def follow_mlflow(
    environment: Environment,
    modules: Collection[str],
    grant: ResolvedPlacement,
    python: str,
    *,
    is_dry: bool,
    source: str = "",
    is_many: bool = False,
) -> list[str]:
    """`source` is a cell's, and `is_many` is for a sweep. Returns notices."""
    is_used = any(name.partition(".")[0] == "mlflow" for name in modules)
    uri = os.environ.get(_URI)
    is_given = environment.why.get(_URI) == "--env" or (
        environment.private.secrets.get(_URI, uri) != uri
    )
    if not (is_used or _URI in os.environ) or is_given:
        return []
    if uri and not _path_of(uri):
        named = (name for name in os.environ if name.startswith("MLFLOW_"))
        given = {*environment.values, *environment.private.secrets, *environment.secret_looking}
        for name in sorted(set(named) - given) if grant.is_remote else ():
            environment.add(name, _WHY)
    elif grant.is_remote:
        for name in (_URI, "MLFLOW_EXPERIMENT_ID"):  # They name what is not there.
            environment.values.pop(name, None)
            environment.why.pop(name, None)
        notice = (
            f"{grant.backend} cannot reach MLflow's store here, so the job starts one of its own, "
            f"which comes back among its files. To log to one place, set {_URI} to a server."
        )
        return [notice] if is_used else []
    else:
        _use_local_store(environment, uri, python, is_dry=is_dry)
    return _continue_run(environment, source, is_many=is_many)


def _use_local_store(
    environment: Environment, uri: str | None, python: str, *, is_dry: bool
) -> None:
    if not uri and (loaded := sys.modules.get("mlflow")):
        uri = loaded.get_tracking_uri()
    if not (uri and (path := _path_of(uri)) and path.exists()):
        # Made now, since the trials of a sweep would all try to make it at once.
        making = "" if is_dry else "mlflow.MlflowClient(); "
        code = f"import mlflow; {making}print(mlflow.get_tracking_uri())"
        done = subprocess.run([python, "-c", code], capture_output=True, text=True, check=False)
        uri = uri or done.stdout.strip().rpartition("\n")[2]
    if uri and (path := _path_of(uri)):
        absolute = f"{_SQLITE}{path}" if uri.startswith(_SQLITE) else path.as_uri()
        for name, value in {_URI: absolute, _ARTIFACT_ROOT: str(Path.cwd() / "mlruns")}.items():
            environment.values[name], environment.why[name] = value, _WHY


def _continue_run(environment: Environment, source: str, *, is_many: bool) -> list[str]:
    loaded = sys.modules.get("mlflow") if source else None
    if not (loaded and (run := loaded.active_run())):
        return []
    if is_many or "start_run" in source:
        return ["The notebook's MLflow run is not active in the job, which logs to a new one."]
    environment.values[_RUN], environment.why[_RUN] = run.info.run_id, _WHY
    return []


def _path_of(uri: str) -> Path | None:
    if uri.startswith(_SQLITE):
        return Path(unquote(uri.removeprefix(_SQLITE))).absolute()
    scheme = urlsplit(uri).scheme
    is_local = scheme == "file" or not (scheme or uri.startswith("databricks"))
    return Path(unquote(urlsplit(uri).path) if scheme else uri).absolute() if is_local else None
