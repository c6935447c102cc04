"""Captures a job that only prepares the software of a script or a notebook."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

from jupyterlab_jobs.blobs import BlobStore
from jupyterlab_jobs.capture.analysis.notebook import notebook_references, read_notebook
from jupyterlab_jobs.capture.draft import Draft, Work, build_draft
from jupyterlab_jobs.capture.inputs.environment import capture_environment
from jupyterlab_jobs.capture.inputs.files import FileSelection
from jupyterlab_jobs.capture.inputs.modules import ModuleFinder
from jupyterlab_jobs.capture.inputs.software import SoftwareSelection, interpreter_for
from jupyterlab_jobs.model.errors import InputError
from jupyterlab_jobs.model.job import ResolvedPlacement


@dataclass(frozen=True)
class BuildWork(Work):
    """The environment that a file would need, or that `--pip` or `--image` describe."""

    file: Path | None

    def capture(self, target: ResolvedPlacement, store: BlobStore) -> Draft:
        options, file = self.options, self.file
        is_notebook = bool(file and file.suffix == ".ipynb")
        selection = SoftwareSelection(options, target, store, is_cell=is_notebook)
        if not selection.must_pin:
            raise InputError(
                f"Jobs on {target.backend} run in this environment, so there is nothing to build. "
                "Give --backend, --pip, --python or --image."
            )
        if not (file or selection.software.adds_packages or selection.software.image):
            raise InputError("Say what to build: a script, a notebook, --pip or --image.")
        environment = capture_environment(options, at_start=os.environ)
        folder = Path.cwd()
        imports: set[str] = set()
        if file and is_notebook:
            imports = notebook_references(read_notebook(file))[0].imports
        words = ["python"] if file else []
        python = interpreter_for(["python"], words)
        search = [file.parent.absolute()] if file else []
        search += [folder, *selection.own_import_folders(python, words, imports)]
        # The code is only followed for its imports, so the files that this selects are dropped.
        modules = ModuleFinder(FileSelection(folder, options, target, store), search)
        modules.follow(imports, [os.path.relpath(file)] if file else [], "by the command")
        files = FileSelection(folder, options, target, store)
        files.notices += selection.add_used(python, modules, words)
        name = f"build {file.name}" if file else "build"
        work = {"command": ["/bin/sh", "-c", ":"], "software": selection.software}
        return build_draft(options, target, files, environment, name, **work)
