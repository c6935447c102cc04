"""The Python half of scripts/with-cluster, which has checked the arguments."""

import json
import os
import signal
import subprocess
import sys
from contextlib import ExitStack

import clusters
from jupyterlab_jobs.service_client.discovery import stop_service
from jupyterlab_jobs.storage.layout import Home


def run_with_cluster(name, with_wheels, command):
    with clusters.start(name, tuned=False) as cluster, ExitStack() as cleanup:
        # In the sandbox's folder, which is removed even if this process is killed.
        folder = cluster.sandbox.folder
        packages = {"wheels": cluster.wheels} if with_wheels else {"python": cluster.python}
        (config := folder / "jupyter_jobs.yaml").write_text(
            json.dumps({"backends": {name: cluster.backend | packages}}, indent=2)
        )
        for variable in ("JUPYTERLAB_JOBS_URL", "JUPYTERLAB_JOBS_TOKEN"):
            os.environ.pop(variable, None)
        os.environ.update(
            JUPYTERLAB_JOBS_HOME=str(folder / "home"),
            JUPYTERLAB_JOBS_CONFIG=str(config),
        )
        cleanup.callback(stop_service, Home.default())
        return run(command)


def run(command):
    try:
        process = subprocess.Popen(command)
    except OSError as error:
        print(f"Cannot run {command[0]}: {error.strerror}.", file=sys.stderr)
        return 127 if isinstance(error, FileNotFoundError) else 126
    # The command decides when to end. The terminal sends Ctrl-C to it directly.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: process.send_signal(number))
    code = process.wait()
    return code if code >= 0 else 128 - code


if __name__ == "__main__":
    divider = sys.argv.index("--")
    try:
        sys.exit(
            run_with_cluster(sys.argv[1], "--wheels" in sys.argv[:divider], sys.argv[divider + 1 :])
        )
    except clusters.MissingProgram as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(130)
