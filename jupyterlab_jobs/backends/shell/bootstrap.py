"""The script that finds a Python on the far side, and starts the agent from our bundle."""

from __future__ import annotations

import shlex
import sys

from jupyterlab_jobs.backends.remote.bundle import bundle
from jupyterlab_jobs.backends.remote.far_home import unset_variable, variables_in
from jupyterlab_jobs.backends.remote.script import after_setup, find_python
from jupyterlab_jobs.backends.schedulers.base import ShellSettings

# Lines on stdout. Whatever comes before one is a profile's chatter.
MARK = b"jupyterlab-jobs:"
WANTS_CODE, READY, FAILED = b"send", b"ready", b"failed "

# The files are counted, since a scratch disk's purge takes those that have not been read lately.
_LOADER = f"""
import io, os, pathlib, shutil, sys, zipfile
folder, name, size, files = sys.argv[1:]
def say(words): os.write(1, b"\\n" + {MARK!r} + words + b"\\n")
try:
    root = pathlib.Path.home() / os.path.expanduser(os.path.expandvars(folder))
    root.mkdir(0o700, parents=True, exist_ok=True)
    code = root.resolve() / "code" / name
    if len(list(code.rglob("*.py"))) < int(files):
        say({WANTS_CODE!r})
        draft = code.with_name(os.urandom(8).hex())
        zipfile.ZipFile(io.BytesIO(sys.stdin.buffer.read(int(size)))).extractall(draft)
        try: draft.rename(code)
        except OSError:
            for path in list(draft.rglob("*.py")):
                target = code / path.relative_to(draft)
                target.parent.mkdir(parents=True, exist_ok=True)
                if not target.exists(): path.replace(target)
            shutil.rmtree(draft)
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
    code = bundle()
    arguments = ["-c", _LOADER, settings.dir, code.name, str(len(code.data)), str(code.files)]
    attempt = f'{search}; [ -z "$python" ] || exec "$python" {shlex.join(arguments)}; '
    attempt += _problem(
        "It has no Python 3.10 or newer. Name one as `python`, or load one in a `setup` line."
    )
    for name in variables_in(settings.dir):
        attempt = f'if [ -n "${name}" ]; then {attempt}; else {_problem(unset_variable(name))}; fi'
    # What a bare session lacks, a login shell and the `setup` lines may have.
    last_attempt = ["sh", "-c", f"exec <&3; {attempt}; printf '\\n%s\\n' \"$problem\""]
    with_setup = shlex.join(after_setup(settings.setup, last_attempt, login=True))
    return f"{{\n{attempt}\nexec {with_setup} 3<&0 </dev/null\n}}\n".encode()


def _problem(text: str) -> str:
    return f"problem={shlex.quote((MARK + FAILED).decode() + text)}"
