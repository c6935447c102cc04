"""What the stand-in has, and the settings that tests change."""

import json
from dataclasses import dataclass, field
from pathlib import Path

GIVEN = json.loads(Path("/etc/mlspace.json").read_text())
REGIONS = ["DGX2-MT", "A100-MT", "SR003", "SR004", "SR005", "SR006", "SR008"]
# CPUs, GiB, GPUs, and how many there are
TYPES = {
    "cpu.2C.8G": (2, 8, 0, 8),
    "v100.1gpu": (8, 48, 1, 1),
    "a100.2gpu.80vG.24C.192G": (24, 192, 2, 1),
}
ALLOCATED = {"SR006": "main"}  # SR003 is paid for as it is used.
OPEN = ["SR003", "SR006"]
IMAGES = [GIVEN["image"].replace("py3.11", "py3.9"), GIVEN["image"]]


@dataclass
class Knobs:
    hidden_seconds: float = 0.1  # for which a new job is not found. The service takes 2 to 3
    token_seconds: float = 3600
    grace_seconds: float = 5  # between SIGTERM and SIGKILL
    page_size: int = 6000
    is_paused: bool = False  # No job leaves the queue, and no build ends.
    deletes_to_ignore: int = 0
    logs_to_break: int = 0
    lingers: bool = False  # A job whose command has ended goes on running.
    types: list = field(default_factory=lambda: list(TYPES)[:2])
    unlisted_regions: list = field(default_factory=list)
    faults: list = field(default_factory=list)


class RefusalError(Exception):
    def __init__(self, status, body, headers=None):
        self.status, self.body, self.headers = status, body, headers or {}

    @classmethod
    def coded(cls, status, code, message):
        return cls(status, {"error_code": code, "error_message": message})

    @classmethod
    def invalid(cls, place, name, message):
        return cls(422, {"detail": [{"loc": [place, name], "msg": message, "type": "value_error"}]})
