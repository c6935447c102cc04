"""A script or a notebook to a job that only prepares its software."""

from __future__ import annotations

import os
from pathlib import Path

from jupyterlab_jobs.blobs import BlobStore
from jupyterlab_jobs.capture.analysis.notebook import read_notebook, uses_of
from jupyterlab_jobs.capture.draft import Draft, build_spec
from jupyterlab_jobs.capture.inputs.environment import capture_environment
from jupyterlab_jobs.capture.inputs.files import Files
from jupyterlab_jobs.capture.inputs.modules import Modules
from jupyterlab_jobs.capture.inputs.software import (
    asked_for,
    interpreter_for,
    must_pin,
    own_import_folders,
    with_uses,
)
from jupyterlab_jobs.model.errors import InputError
from jupyterlab_jobs.model.job import ResolvedPlacement
from jupyterlab_jobs.options.definitions import Options


def capture_build(
    file: Path | None, options: Options, grant: ResolvedPlacement, store: BlobStore
) -> Draft:
    software = asked_for(options, grant, store)
    if not must_pin(software, grant):
        raise InputError(
            f"Jobs on {grant.backend} run in this environment, so there is nothing to build. "
            "Give --backend, --pip, --python or --image."
        )
    if not (file or software.adds_packages or software.image):
        raise InputError("Say what to build: a script, a notebook, --pip or --image.")
    environment = capture_environment(options, at_start=os.environ)
    folder, home = Path.cwd(), store.root.parent
    is_notebook = bool(file and file.suffix == ".ipynb")
    imports = uses_of(read_notebook(file))[0].imports if file and is_notebook else set()
    words = ["python"] if file else []
    python = interpreter_for(["python"], words)
    search = [file.parent.absolute()] if file else []
    search += [folder, *own_import_folders(python, words, imports)]
    # The code is followed for its imports, and none of it is sent.
    modules = Modules(Files(folder, options, grant, home), search)
    modules.follow(imports, [os.path.relpath(file)] if file else [], "by the command")
    software, notices = with_uses(software, python, modules, words, grant, store, cell=is_notebook)
    files = Files(folder, options, grant, home)
    files.notices += notices
    name = f"build {file.name}" if file else "build"
    nothing = ["/bin/sh", "-c", ":"]
    spec = build_spec(options, name, files, environment, store, command=nothing, software=software)
    return Draft(spec, grant, files, environment, options=options)
