"""Spark on a job's workers: local mode for one executor, and a standalone cluster for more."""

from __future__ import annotations

import os
import shlex
from pathlib import Path

from jupyterlab_jobs.environments.launchers import find_spark
from jupyterlab_jobs.model.software import PYTHON_PROGRAM
from jupyterlab_jobs.runner.team.launchers import A_RANK, PYTHON, Launcher, Seat

_MIB = 1 << 20
_DEFAULTS = "spark-defaults.conf"
_AWAIT_PORT = """import socket, sys, time
for _ in range(1200):
    try: socket.create_connection((sys.argv[1], sys.argv[2])).close(); break
    except OSError: time.sleep(0.1)
else: sys.exit("Spark's master did not start.")"""


class Spark(Launcher):
    def script(self, seat: Seat) -> str | None:
        lineup, folder = seat.lineup, seat.folder / "spark"
        _configure(seat, folder)
        lines = [find_spark(seat.python), f"export SPARK_CONF_DIR={shlex.quote(str(folder))}"]
        driver = f"RANK=0 LOCAL_RANK=0 exec {A_RANK}"
        if not _is_cluster(seat):
            return "\n".join((*lines, driver))
        # Their pages are for this node alone.
        daemon = "SPARK_LOCAL_IP=127.0.0.1 spark-class org.apache.spark.deploy"
        where = f"--host {lineup.addresses[seat.index]} --webui-port 0"
        size = f"--cores {_cores(seat) * seat.processes}"
        size += f" --memory {_memory(seat) * seat.processes}m"
        work = shlex.quote(str(folder / "work"))
        worker = f"{daemon}.worker.Worker {where} {size} --work-dir {work} {_master(seat)}"
        wait = shlex.join([seat.python, "-c", _AWAIT_PORT, lineup.addresses[0], str(lineup.port)])
        if seat.index:
            return "\n".join((*lines, f"{wait} && {worker}"))
        master = f"{daemon}.master.Master {where} --port {lineup.port}"
        return "\n".join((*lines, f"{master} &", f"{wait} || exit", f"{worker} &", driver))

    def variables(self, seat: Seat) -> dict[str, str]:
        return {
            "PYSPARK_PYTHON": PYTHON,
            "PYSPARK_DRIVER_PYTHON": seat.python,
            "SPARK_LOCAL_IP": seat.lineup.addresses[seat.index],
        }

    def command(self, command: list[str]) -> list[str]:
        """A site's Spark puts its pyspark on the path only of what it starts itself."""
        is_python = PYTHON_PROGRAM.fullmatch(Path(command[0]).name)
        is_script = is_python and command[1:] and command[1].endswith(".py")
        return ["spark-submit", *command[1:]] if is_script else command


def _is_cluster(seat: Seat) -> bool:
    return seat.order.team.workers * seat.processes > 1


def _master(seat: Seat) -> str:
    return f"spark://{seat.lineup.addresses[0]}:{seat.lineup.port}"


def _cores(seat: Seat) -> int:
    return max(1, seat.cpus // seat.processes)


def _memory(seat: Seat) -> int:
    """Of an executor, in MiB. By default what is left beside Java's own needs."""
    if asked := seat.order.team.executor_memory:
        return asked // _MIB
    whole = (seat.order.launch.memory or 0) // _MIB
    return max(512, int((whole - 512) / 1.2 / seat.processes)) if whole else 1024


def _configure(seat: Seat, folder: Path) -> None:
    """The site's own settings stay, and ours come after them."""
    folder.mkdir(mode=0o700)
    env = {**(seat.order.private.environment or os.environ), **seat.order.spec.env}
    site = Path(env.get("SPARK_CONF_DIR") or f"{env.get('SPARK_HOME', folder)}/conf")
    for path in site.glob("*"):
        if path.name != _DEFAULTS:
            (folder / path.name).symlink_to(path)
    settings = {"master": f"local[{seat.cpus}]", "driver.memory": f"{_memory(seat)}m"}
    if _is_cluster(seat):
        settings = {
            "master": _master(seat),
            "master.rest.enabled": "false",
            "authenticate": "true",
            "authenticate.secret": seat.lineup.secret,
            "executor.memory": f"{_memory(seat)}m",
            "executor.cores": str(_cores(seat)),
            "cores.max": str(_cores(seat) * seat.processes * seat.order.team.workers),
            "scheduler.minRegisteredResourcesRatio": "1",
            "ui.killEnabled": "false",
        }
    theirs = (site / _DEFAULTS).read_text() if (site / _DEFAULTS).is_file() else ""
    ours = "".join(f"spark.{name} {value}\n" for name, value in settings.items())
    (folder / _DEFAULTS).write_text(f"spark.ui.enabled false\n{theirs}\n{ours}")
