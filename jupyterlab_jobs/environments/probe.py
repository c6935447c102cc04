# ruff: noqa: PTH103, PTH112, PTH118, PTH122, PTH123, PTH208 - pathlib would slow every start
"""Prints a description of the interpreter that runs it.

It is passed with -c to Python 3.7 or later. Given a folder, it also writes placeholder metadata
there for each distribution that it sees.
"""

from __future__ import annotations

import json
import os
import re
import sys

PLACEHOLDER = "PLACEHOLDER"
_KEPT = re.compile(r"(?m)^(?:Name|Version|Requires-Dist|Provides-Extra): .*\n")


def metadata_files() -> dict[str, tuple[str, str]]:
    """Return each distribution's version and metadata file. The first on the path counts."""
    found: dict[str, tuple[str, str]] = {}
    for folder in filter(os.path.isdir, sys.path):
        for entry in sorted(os.listdir(folder)) if os.access(folder, os.R_OK) else ():
            stem, kind = os.path.splitext(entry)
            name, _, version = stem.partition("-")
            file = os.path.join(folder, entry)
            if kind == ".dist-info":
                file = os.path.join(file, "METADATA")
            elif kind == ".egg-info":
                file = os.path.join(file, "PKG-INFO") if os.path.isdir(file) else file
                stated = re.search(r"(?m)^Version: (\S+)", _header(file))
                version = stated[1] if stated else ""
            else:
                continue
            if version:
                found.setdefault(re.sub(r"[_.]+", "-", name).lower(), (version, file))
    return found


def _header(file: str) -> str:
    try:
        with open(file, encoding="utf-8", errors="replace") as lines:
            return "".join(_KEPT.findall(lines.read().partition("\n\n")[0] + "\n"))
    except OSError:
        return ""


def _write_placeholders(target: str) -> None:
    for name, (version, file) in metadata_files().items():
        header = _header(file)
        if not header or not re.fullmatch(r"\d[\w.!+]*", version):
            continue
        folder = f"{name.replace('-', '_')}-{version}.dist-info"
        texts = {
            "METADATA": f"Metadata-Version: 2.1\n{header}",
            "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
            PLACEHOLDER: "",
        }
        texts["RECORD"] = "".join(f"{folder}/{part},,\n" for part in (*texts, "RECORD"))
        os.makedirs(os.path.join(target, folder))
        for part, text in texts.items():
            with open(os.path.join(target, folder, part), "w", encoding="utf-8") as written:
                written.write(text)


if __name__ == "__main__":
    sys.path[:] = filter(None, sys.path)
    if sys.argv[1:]:
        _write_placeholders(sys.argv[1])
    description = {
        "executable": sys.executable,
        "version": ".".join(map(str, sys.version_info[:3])),
        "path": sys.path,
        "packages": {name: version for name, (version, _) in metadata_files().items()},
    }
    print(f"\n{json.dumps(description)}")
