"""Which environment variables belong to the work, and which to the machine or to nobody else."""

from __future__ import annotations

import re

_MACHINE = re.compile(
    r"_|PATH|HOME|USER|LOGNAME|SHELL|SHLVL|PWD|OLDPWD|HOSTNAME|DISPLAY|TMPDIR|TEMP|TMP"
    r"|VIRTUAL_ENV|PYTHON(HOME|PATH|UNBUFFERED)|(CUDA|NVIDIA|HIP|ROCR)_VISIBLE_DEVICES"
    r"|(LD|DYLD|SLURM|PBS|OMPI|PMIX?|CONDA|SSH|XDG)_.*"
    # Jupyter's own, and those that a kernel sets as it starts.
    r"|(JPY_|JUPYTER|IPYTHON|KERNEL_|PYDEVD_).*"
    r"|MPLBACKEND|TERM|CLICOLOR|CLICOLOR_FORCE|FORCE_COLOR|PAGER|GIT_PAGER"
)
_SECRET_NAME = re.compile(
    r"SECRET|PASSWORD|PASSWD|PASSPHRASE|CREDENTIAL|APIKEY|TOKEN(?![A-Z])"
    r"|(^|_)(KEY|PASS|PWD|PAT|AUTH|COOKIE|DSN|WEBHOOK)(_|$)",
    re.IGNORECASE,
)
_PASSWORD_IN_URL = re.compile(r"://[^/\s:]*:[^/\s]+@")

JOB_ID = "JUPYTERLAB_JOBS_ID"


def describes_machine(name: str) -> bool:
    return bool(_MACHINE.fullmatch(name))


def looks_secret(name: str, value: str) -> bool:
    return bool(_SECRET_NAME.search(name) or _PASSWORD_IN_URL.search(value))
