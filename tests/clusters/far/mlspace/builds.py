"""An image's build. The image is a folder of packages from the wheels in /opt/wheels."""

import re
import uuid
import zipfile
from pathlib import Path


class Build:
    def __init__(self, base, requirements):
        self.name, self.base, self.requirements = f"build-{uuid.uuid4()}", base, requirements
        self.destination = (
            f"registry.example.org/workspace/job-custom-image-{self.name[-8:]}:latest"
        )
        self.folder = f"/srv/images/{self.name}"
        self.state, self.log = "active", [f"FROM {base}\n"]

    def run(self):
        for line in self.requirements.split():
            name = re.split(r"[^\w-]", line)[0].replace("-", "_")
            if not (wheel := next(Path("/opt/wheels").glob(f"{name}-*.whl"), None)):
                self.log.append(f"ERROR: No matching distribution found for {line}\n")
                self.state = "failed"
                return
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(self.folder)
            self.log.append(f"Successfully installed {line}\n")
        self.state = "succeeded"
