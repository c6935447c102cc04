"""What looks like a secret, and so leaves this machine only when the user names it."""

from __future__ import annotations

import re
from pathlib import Path

_SECRET_FILE = re.compile(r"\.env(\..*)?|\.netrc|.*\.pem")
_SECRET_FOLDERS = {".aws", ".ssh"}


def is_secret_file(path: Path) -> bool:
    return bool(_SECRET_FILE.fullmatch(path.name) or _SECRET_FOLDERS.intersection(path.parts))
