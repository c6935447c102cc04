"""The script that finds a Python on the far side, and starts the agent from our bundle."""

from __future__ import annotations

import shlex
import sys

from jupyterlab_jobs.backends.remote.bundle import bundle
from jupyterlab_jobs.backends.remote.script import after_setup, find_python
from jupyterlab_jobs.backends.schedulers.base import ShellSettings

# Lines on stdout. Whatever comes before one is a profile's chatter.
MARK = b"jupyterlab-jobs:"
WANTS_CODE, READY, FAILED = b"send", b"ready", b"failed "

_LOADER = f"""
import io, os, pathlib, shutil, sys, zipfile
folder, name, size = sys.argv[1:]
def say(words): os.write(1, b"\\n" + {MARK!r} + words + b"\\n")
try:
    root = pathlib.Path.home() / os.path.expanduser(os.path.expandvars(folder))
    root.mkdir(0o700, parents=True, exist_ok=True)
    code = root.resolve() / "code" / name
    if not (code / "__main__.py").exists():
        say({WANTS_CODE!r})
        draft = code.with_name(os.urandom(8).hex())
        zipfile.ZipFile(io.BytesIO(sys.stdin.buffer.read(int(size)))).extractall(draft)
        if code.exists() and not (code / "__main__.py").exists(): shutil.rmtree(code)
        try: draft.rename(code)
        except OSError: shutil.rmtree(draft)
except OSError as error:
    say({FAILED!r} + os.fsencode(f"Its `dir` cannot be used: {{error}}."))
    sys.exit(1)
sys.path[0] = str(code)
sys.path.append(str(code / "vendor"))
from jupyterlab_jobs.backends.agent.server import serve
say({READY!r})
serve()
"""


def script(settings: ShellSettings) -> bytes:
    """For `sh` to read from stdin. It is one compound command, so `sh` reads it whole first."""
    search = find_python([settings.python, None if settings.ssh else sys.executable])
    arguments = ["-c", _LOADER, settings.dir, bundle().name, str(len(bundle().data))]
    start = f'[ -z "$python" ] || exec "$python" {shlex.join(arguments)}'
    attempt = f"{search}; {start}"
    none = (
        f"{MARK.decode()}{FAILED.decode()}It has no Python 3.10 or newer. Name one as `python`, "
        "or load one in a `setup` line."
    )
    last_attempt = ["sh", "-c", f"exec <&3; {attempt}; printf '\\n%s\\n' {shlex.quote(none)}"]
    with_setup = shlex.join(after_setup(settings.setup, last_attempt, login=True))
    return f"{{\n{attempt}\nexec {with_setup} 3<&0 </dev/null\n}}\n".encode()
