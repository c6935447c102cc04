"""Points a job's MLflow at the store that it would use here, and not at a new one."""

from __future__ import annotations

import os
import subprocess
import sys
from collections.abc import Collection
from pathlib import Path
from urllib.parse import unquote, urlsplit

from jupyterlab_jobs.capture.inputs.environment import JobEnvironment
from jupyterlab_jobs.model.job import ResolvedPlacement

_URI, _RUN = "MLFLOW_TRACKING_URI", "MLFLOW_RUN_ID"
_ARTIFACT_ROOT = "_MLFLOW_SERVER_ARTIFACT_ROOT"  # of experiments that the job creates
_SQLITE = "sqlite:///"
_WHY = "for MLflow"


def configure_mlflow(
    environment: JobEnvironment,
    modules: Collection[str],
    target: ResolvedPlacement,
    python: str,
    *,
    dry_run: bool,
    source: str = "",
    is_sweep: bool = False,
) -> list[str]:
    """Set MLflow's variables in `environment`, and return notices. `source` is a cell's code."""
    is_used = any(name.partition(".")[0] == "mlflow" for name in modules)
    uri = os.environ.get(_URI)
    is_given = environment.why.get(_URI) == "--env" or (
        environment.private.secrets.get(_URI, uri) != uri
    )
    if not (is_used or _URI in os.environ) or is_given:
        return []
    if uri and not _path_of(uri):
        named = (name for name in os.environ if name.startswith("MLFLOW_"))
        given = {*environment.values, *environment.private.secrets, *environment.suspected_secrets}
        for name in sorted(set(named) - given) if target.is_remote else ():
            environment.inherit(name, _WHY)
    elif target.is_remote:
        for name in (_URI, "MLFLOW_EXPERIMENT_ID"):  # They name a store that only we have.
            environment.values.pop(name, None)
            environment.why.pop(name, None)
        notice = (
            f"{target.backend} cannot reach MLflow's store here, so the job starts one of its own, "
            f"which comes back among its files. To log to one place, set {_URI} to a server."
        )
        return [notice] if is_used else []
    else:
        _use_local_store(environment, uri, python, dry_run=dry_run)
    return _continue_run(environment, source, is_sweep=is_sweep)


def _use_local_store(
    environment: JobEnvironment, uri: str | None, python: str, *, dry_run: bool
) -> None:
    if not uri and (loaded := sys.modules.get("mlflow")):
        uri = loaded.get_tracking_uri()
    if not (uri and (path := _path_of(uri)) and path.exists()):
        # Create the store now, or the trials of a sweep would race to do so.
        making = "" if dry_run else "mlflow.MlflowClient(); "
        code = f"import mlflow; {making}print(mlflow.get_tracking_uri())"
        done = subprocess.run([python, "-c", code], capture_output=True, text=True, check=False)
        uri = uri or done.stdout.strip().rpartition("\n")[2]
    if uri and (path := _path_of(uri)):
        absolute = f"{_SQLITE}{path}" if uri.startswith(_SQLITE) else path.as_uri()
        for name, value in {_URI: absolute, _ARTIFACT_ROOT: str(Path.cwd() / "mlruns")}.items():
            environment.values[name], environment.why[name] = value, _WHY


def _continue_run(environment: JobEnvironment, source: str, *, is_sweep: bool) -> list[str]:
    loaded = sys.modules.get("mlflow") if source else None
    if not (loaded and (run := loaded.active_run())):
        return []
    if is_sweep or "start_run" in source:
        return ["The notebook's MLflow run is not active in the job, which logs to a new one."]
    environment.values[_RUN], environment.why[_RUN] = run.info.run_id, _WHY
    return []


def _path_of(uri: str) -> Path | None:
    """Return the path of a tracking store on this disk, or None for a server."""
    if uri.startswith(_SQLITE):
        return Path(unquote(uri.removeprefix(_SQLITE))).absolute()
    scheme = urlsplit(uri).scheme
    is_local = scheme == "file" or not (scheme or uri.startswith("databricks"))
    return Path(unquote(urlsplit(uri).path) if scheme else uri).absolute() if is_local else None
