"""A JupyterLab to a job."""

from __future__ import annotations

import secrets
import sys
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from jupyterlab_jobs.blobs import BlobStore
from jupyterlab_jobs.capture.command import Beyond, capture_command
from jupyterlab_jobs.capture.draft import Draft
from jupyterlab_jobs.capture.options import Options
from jupyterlab_jobs.capture.sources import Source
from jupyterlab_jobs.model.job import Grant
from jupyterlab_jobs.model.variables import LAB_TOKEN

_ROOT = "lab-root"
# As arguments, these win over any configuration file there. Given from within, no `ps` shows them.
_START = f"""\
import os, sys
sys.path[:] = filter(None, sys.path)
from jupyterlab.labapp import LabApp
server = dict(
    ip=os.environ.pop("JUPYTER_IP"), port=os.environ.pop("JUPYTER_PORT"), port_retries=0,
    root_dir=os.path.realpath("{_ROOT}"), base_url="/", allow_root=True, open_browser=False,
    certfile="", keyfile="", identity_provider_class="jupyter_server.auth.IdentityProvider",
)
os.chdir(server["root_dir"])
token = "--IdentityProvider.token=" + os.environ.pop("{LAB_TOKEN}")
arguments = [f"--ServerApp.{{name}}={{value}}" for name, value in server.items()]
LabApp.launch_instance([token, "--no-browser", *arguments])
"""


def capture_lab(folder: str | None, options: Options, grant: Grant, store: BlobStore) -> Draft:
    """Its files are those of `folder` where it runs. None is the home there, or this folder."""
    root = folder or ("~" if grant.is_remote else ".")
    if not grant.is_remote:
        root = str(Path(root).expanduser().resolve())
    is_brought = options.python or options.conda_env or options.image or grant.has_own_python
    lacking = [] if is_brought or find_spec("jupyterlab") else ["jupyterlab"]
    options = replace(
        options,
        name=options.name or "JupyterLab",
        detach=True,
        mount=[f"{_ROOT}={root}", *options.mount],
        pip=[*lacking, *options.pip],
    )
    beyond = Beyond("by JupyterLab", Source(imports={"jupyterlab", "ipykernel"}))
    draft = capture_command([sys.executable], options, grant, store, beyond)
    draft.environment.private.secrets[LAB_TOKEN] = secrets.token_hex(24)
    draft.spec = replace(
        draft.spec,
        command=[sys.executable, "-c", _START],
        secrets=sorted(draft.environment.private.secrets),
        software=replace(draft.spec.software, runs_lab=True),
    )
    return draft
