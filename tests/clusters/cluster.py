"""What all clusters have in common."""

import os
from itertools import islice
from typing import ClassVar

from . import image, programs
from .filesystem import HOME, UID
from .wheels import ray_wheel_folder, wheel_folder

_CALLS = "/var/log/calls"
_WHEELS = "/opt/wheels"


class Cluster:
    """A kind of cluster adds its files in `prepare`, and starts its daemons in `start`."""

    hostname = "farhost"
    home = HOME
    test_settings: ClassVar = {}  # What tests/backends adds to `backend`. None removes a key.

    def __init__(self, sandbox, cleanup, tuned):
        self.sandbox, self.files, self.cleanup = sandbox, sandbox.files, cleanup
        self.is_tuned = tuned
        self.backend = {}
        self.python = self.files.add_test_environment()
        self.shared = sandbox.folder / "shared"
        self.shared.mkdir()
        self.files.mount("as-user", self.shared, self.shared, UID)
        self.files.write(_CALLS, "", mode=0o666)
        if tuned:
            self.files.add_bytecode_cache()

    def prepare(self):
        raise NotImplementedError

    def start(self):
        raise NotImplementedError

    def cut_link(self):
        """Drop every connection from the caller, and refuse new ones."""
        raise NotImplementedError

    def restore_link(self):
        raise NotImplementedError

    def reset(self):
        """Before a test: forget what a stand-in has recorded of earlier ones."""

    def recover(self):
        """After a test: undo its faults, so that the jobs which it left can be killed."""
        self.restore_link()

    @property
    def wheels(self):
        return self._wheels_at(_WHEELS, wheel_folder)

    @property
    def wheels_with_ray(self):
        return self._wheels_at(f"{_WHEELS}-with-ray", ray_wheel_folder)

    def _wheels_at(self, far_path, source):
        # On first use, so that a test which needs no wheels never waits for their download.
        if not (folder := self.files.path(far_path)).exists():
            folder.mkdir()
            for wheel in source().iterdir():
                programs.link_or_copy(wheel, folder / wheel.name)
        return far_path

    def run(self, script, check=True, **options):
        return self.sandbox.run(script, check=check, **options)

    def run_as_root(self, script, check=True, **options):
        return self.sandbox.run(script, as_root=True, check=check, **options)

    def calls(self):
        """The arguments of each scheduler command that the far user has run, oldest first."""
        words = map(os.fsdecode, self.files.path(_CALLS).read_bytes().split(b"\0")[:-1])
        return [list(islice(words, int(count) + 1)) for count in words]

    def log_calls(self, folder, names):
        for name in names:
            self.files.write(
                f"/opt/local/bin/{name}",
                f'#!/bin/sh\nprintf "%s\\0" $# {name} "$@" >>{_CALLS}\nexec {folder}/{name} "$@"\n',
                mode=0o755,
            )

    def add_containers(self):
        apptainer = programs.apptainer()
        self.image = str(image.image_folder())
        self.files.show(apptainer.parent.parent)
        self.files.show(self.image)
        self.files.link("/opt/local/bin/apptainer", apptainer)
