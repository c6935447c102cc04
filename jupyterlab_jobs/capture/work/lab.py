"""A JupyterLab to a job."""

from __future__ import annotations

import posixpath
import secrets
import sys
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from jupyterlab_jobs.blobs import BlobStore
from jupyterlab_jobs.capture.draft import Draft
from jupyterlab_jobs.capture.work.command import capture_command
from jupyterlab_jobs.model.envvars import LAB_TOKEN
from jupyterlab_jobs.model.errors import InputError
from jupyterlab_jobs.model.job import ResolvedPlacement
from jupyterlab_jobs.options.definitions import Options

_ROOT = "lab-root"
# As arguments, these win over any configuration file there. Given from within, no `ps` shows them.
_START = f"""\
import sys
sys.path[:] = filter(None, sys.path)
import importlib.util, os, pathlib
# On top of an image or another Python, its data is beside it, where Jupyter does not look.
beside = pathlib.Path(importlib.util.find_spec("jupyterlab").origin).parents[1]
for name, part in ("JUPYTER_PATH", "share/jupyter"), ("JUPYTER_CONFIG_PATH", "etc/jupyter"):
    if (beside / part).is_dir():
        os.environ[name] = os.pathsep.join(filter(None, [os.getenv(name), str(beside / part)]))
if (beside / "share/jupyter/lab").is_dir():
    os.environ["JUPYTERLAB_DIR"] = str(beside / "share/jupyter/lab")
from jupyterlab.labapp import LabApp
server = dict(
    ip=os.environ.pop("JUPYTER_IP"), port=os.environ.pop("JUPYTER_PORT"), port_retries=0,
    root_dir=os.path.realpath("{_ROOT}"), base_url="/", allow_root=True, open_browser=False,
    sock="", certfile="", keyfile="",
    identity_provider_class="jupyter_server.auth.IdentityProvider",
)
os.chdir(server["root_dir"])
token = "--IdentityProvider.token=" + os.environ.pop("{LAB_TOKEN}")
arguments = [f"--ServerApp.{{name}}={{value}}" for name, value in server.items()]
LabApp.launch_instance([token, "--no-browser", *arguments])
"""


def capture_lab(
    folder: str | None, options: Options, grant: ResolvedPlacement, store: BlobStore
) -> Draft:
    """Its files are those of `folder` where it runs. None is the home there, or this folder."""
    is_brought = options.python or options.conda_env or options.image or grant.has_own_python
    # No state travels, so any version will do, and pins from here might not suit the Python there.
    is_here = not grant.is_remote and find_spec("jupyterlab")
    lacking = [] if is_brought or is_here else ["jupyterlab"]
    options = replace(
        options,
        name=options.name or "JupyterLab",
        detach=True,
        mount=[f"{_ROOT}={_root(folder, grant)}", *options.mount],
        pip=[*lacking, *options.pip],
    )
    draft = capture_command([sys.executable], options, grant, store)
    draft.environment.private.secrets[LAB_TOKEN] = secrets.token_hex(24)
    draft.spec = replace(
        draft.spec,
        command=[sys.executable, "-c", _START],
        secrets=sorted(draft.environment.private.secrets),
        software=replace(draft.spec.software, runs_lab=True),
    )
    return draft


def _root(folder: str | None, grant: ResolvedPlacement) -> str:
    if grant.is_remote:  # A relative path starts at the home, as it does for scp.
        return folder if folder and folder.startswith("~") else posixpath.join("~", folder or "")
    if not (root := Path(folder or ".").expanduser().resolve()).is_dir():
        raise InputError(f"--dir {folder}: {root} is no folder.")
    return str(root)
