"""Shell scripts that check for a launcher, such as mpirun or Spark, on a node."""

from __future__ import annotations

import shlex

LAUNCHER_PACKAGES = {"torchrun": "torch", "elastic": "torch", "spark": "pyspark"}

_LOAD_IT = "or load it in the backend's `setup`."
_HOME_OF_PYSPARK = "import importlib.util as u; print(u.find_spec('pyspark').origin[:-12])"


def check_script(launcher: str, python: str | None) -> str:
    """Return a script that fails with advice if the launcher is missing.

    Without `python`, it checks only for what no Python package could install.
    """
    needs = []
    if launcher == "mpi":
        needs.append(("command -v mpirun", f"There is no mpirun. Install Open MPI, {_LOAD_IT}"))
    elif launcher == "spark":
        java = 'command -v "${JAVA_HOME:+$JAVA_HOME/bin/}java"'
        needs.append((java, f"Spark needs Java, and there is none. Install it, {_LOAD_IT}"))
        if python:
            spark = f"{find_spark(python)}; command -v spark-submit"
            needs.append((spark, f"There is no Spark. Add --pip pyspark, {_LOAD_IT}"))
    elif python and launcher in LAUNCHER_PACKAGES:
        code = "import importlib.util as u; raise SystemExit(not u.find_spec('torch'))"
        lacks = f"torchrun comes with torch, which {python} lacks. Add --pip torch."
        needs.append((shlex.join([python, "-c", code]), lacks))
    return "\n".join(
        f"{test} >/dev/null || {{ printf '%s\\n' {shlex.quote(cause)} >&2; exit 1; }}"
        for test, cause in needs
    )


def find_spark(python: str) -> str:
    """Return a script that puts the site's Spark on PATH, or else that of the pyspark package."""
    of_pyspark = shlex.join([python, "-c", _HOME_OF_PYSPARK])
    return (
        f"spark=${{SPARK_HOME:-$({of_pyspark} 2>/dev/null)}}; "
        '[ -z "$spark" ] || export SPARK_HOME="$spark" PATH="$spark/bin:$PATH"'
    )
