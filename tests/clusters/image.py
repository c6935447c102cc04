"""An Apptainer image with a shell and a bare Python, put together from this machine's files."""

import re
import shutil
import subprocess
from pathlib import Path

from .programs import PYTHON_NAME, made_once, system_program, system_python

_COMMANDS = [
    "basename", "bash", "cat", "chmod", "cp", "dirname", "env", "id", "ln", "ls", "mkdir", "mv",
    "readlink", "realpath", "rm", "sh", "sleep", "touch", "true", "uname",
]  # fmt: skip
# Binary wheels may count on these.
_LIBRARIES = [
    "libdl.so.2", "libgcc_s.so.1", "libpthread.so.0", "librt.so.1", "libstdc++.so.6",
    "libutil.so.1",
]  # fmt: skip


def image_folder():
    return made_once(f"image-{PYTHON_NAME}", _fill)


def _fill(image):
    for name in ("usr/bin", "usr/lib", "usr/lib64", "dev", "etc", "proc", "sys", "tmp", "var/tmp"):
        (image / name).mkdir(parents=True)
    for name in ("bin", "lib", "lib64"):
        (image / name).symlink_to(f"usr/{name}")
    for name in ("passwd", "group", "hosts", "resolv.conf"):
        (image / "etc" / name).touch()
    (image / "etc/os-release").write_text('ID=test-image\nNAME="Test image"\n')
    (image / "usr/bin/python3").symlink_to(PYTHON_NAME)

    standard_library = Path("/usr/lib", PYTHON_NAME)
    left_out = shutil.ignore_patterns("config-*", "test", "sitecustomize.py", "EXTERNALLY-MANAGED")
    shutil.copytree(standard_library, image / "usr/lib" / PYTHON_NAME, ignore=left_out)

    programs = [system_python(), *(Path(system_program(name, "coreutils")) for name in _COMMANDS)]
    for program in programs:
        shutil.copy(program, image / "usr/bin")
    for library in _libraries([*programs, *standard_library.glob("lib-dynload/*.so")]):
        copy = image / library.relative_to("/")
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(library, copy)


def _libraries(binaries):
    listing = subprocess.run(["ldd", *binaries], capture_output=True, text=True, check=True).stdout
    linked = set(map(Path, re.findall(r"(/\S+) \(0x", listing)))
    folder = next(path.parent for path in linked if path.name == "libc.so.6")
    return linked | {folder / name for name in _LIBRARIES}
