"""The shell scripts with which torchrun and mpirun start a worker's ranks.

Each rank is `sh "$RANK_SCRIPT"`, which hands its output to the worker and runs the job's command.
"""

from __future__ import annotations

import shlex
from dataclasses import dataclass
from pathlib import Path

from jupyterlab_jobs.runner.team.gathering import is_loopback
from jupyterlab_jobs.runner.team.order import Lineup, Order
from jupyterlab_jobs.util.host import cpu_count

RANK_SCRIPT = "JUPYTERLAB_JOBS_RANK_SCRIPT"
AGENT = "jupyterlab-jobs-agent"  # in mpirun's eyes, ssh
PYTHON = "jupyterlab-jobs-python"  # the job's, with the user's modules on its path
A_RANK = f"sh -c '. \"${RANK_SCRIPT}\"'"

_RESTARTS = 5
_LAST_CALL_SECONDS = 10  # for which an elastic job waits for more than its least workers


@dataclass(frozen=True)
class Seat:
    """A worker's place in the job."""

    order: Order
    index: int
    python: str
    folder: Path
    lineup: Lineup

    @property
    def processes(self) -> int:
        return self.order.team.processes or 1

    @property
    def is_one_machine(self) -> bool:
        return all(map(is_loopback, self.lineup.addresses))

    @property
    def cpus(self) -> int:
        sharing = self.lineup.addresses.count(self.lineup.addresses[self.index])
        return self.order.launch.cpus or max(1, cpu_count() // sharing)


class Launcher:
    """`plain`: the ranks start at once, with the variables that torchrun would set."""

    rank, local_rank = '"$RANK"', '"$LOCAL_RANK"'

    def script(self, seat: Seat) -> str | None:
        """None where another worker's launcher starts the ranks."""
        ranks = (
            f"RANK={seat.index * seat.processes + local} LOCAL_RANK={local} {A_RANK}"
            for local in range(seat.processes)
        )
        # A pipeline, since a shell makes what it starts with & deaf to SIGINT.
        return f"trap : TERM\n{' | '.join(ranks)}"

    def variables(self, seat: Seat) -> dict[str, str]:
        """Defaults for the launcher and its ranks."""
        team, lineup = seat.order.team, seat.lineup
        if not seat.order.spec.team:
            return {}
        numbers = {
            "WORLD_SIZE": team.ranks,
            "LOCAL_WORLD_SIZE": seat.processes,
            "GROUP_RANK": seat.index,
            "NODE_RANK": seat.index,
            "MASTER_ADDR": lineup.addresses[0],
            "MASTER_PORT": lineup.port,
            "OMP_NUM_THREADS": max(1, seat.cpus // seat.processes),
        }
        if seat.is_one_machine:
            numbers["GLOO_SOCKET_IFNAME"] = "lo" if Path("/sys/class/net/lo").exists() else "lo0"
        return {name: str(value) for name, value in numbers.items()}

    def command(self, command: list[str]) -> list[str]:
        return command


class Torchrun(Launcher):
    def script(self, seat: Seat) -> str | None:
        words = [seat.python, "-m", "torch.distributed.run", *self.meeting(seat)]
        words += [f"--nproc-per-node={seat.processes}", "--no-python"]
        return f"exec {shlex.join(words)} {A_RANK}"

    def meeting(self, seat: Seat) -> list[str]:
        lineup = seat.lineup
        master = [f"--master-addr={lineup.addresses[0]}", f"--master-port={lineup.port}"]
        return [f"--nnodes={len(lineup.addresses)}", f"--node-rank={seat.index}", *master]


class Elastic(Torchrun):
    def meeting(self, seat: Seat) -> list[str]:
        team, lineup = seat.order.team, seat.lineup
        first = f"[{lineup.addresses[0]}]" if ":" in lineup.addresses[0] else lineup.addresses[0]
        return [
            f"--nnodes={team.min_workers or 1}:{team.workers}",
            f"--max-restarts={_RESTARTS if team.max_restarts is None else team.max_restarts}",
            "--rdzv-backend=c10d",
            f"--rdzv-endpoint={first}:{lineup.port}",
            f"--rdzv-id={seat.order.launch.job_id}",
            f"--rdzv-conf=is_host={not seat.index},last_call_timeout={_LAST_CALL_SECONDS}",
            f"--local-addr={lineup.addresses[seat.index]}",
        ]

    def variables(self, seat: Seat) -> dict[str, str]:
        # In a store that outlives them, new ranks would find the addresses of the dead ones.
        return {**super().variables(seat), "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}


class Mpi(Launcher):
    """mpirun runs on worker 0, and starts its daemons through the other workers."""

    rank = '"${OMPI_COMM_WORLD_RANK:-$PMI_RANK}"'
    local_rank = '"${OMPI_COMM_WORLD_LOCAL_RANK:-$MPI_LOCALRANKID}"'

    def script(self, seat: Seat) -> str | None:
        if seat.index:
            return None
        team = seat.order.team
        names = ["localhost", *(f"worker{index}" for index in range(1, team.workers))]
        hosts = ",".join(f"{name}:{seat.processes}" for name in names)
        hydra = f'-launcher rsh -launcher-exec "$(command -v {AGENT})" -genvnone -hosts {hosts}'
        # Either would otherwise take the nodes from the scheduler, and start daemons by itself.
        return (
            "case $(mpirun --version 2>&1) in\n"
            f"*Open*) exec mpirun --oversubscribe --bind-to none -H {hosts} "
            f"-n {team.ranks} {A_RANK} ;;\n"
            f"*) exec mpirun -rmk user {hydra} {'-localhost 127.0.0.1 ' * seat.is_one_machine}"
            f"-n {team.ranks} {A_RANK} ;;\n"
            "esac"
        )

    def variables(self, seat: Seat) -> dict[str, str]:
        is_spread = len(seat.lineup.addresses) > 1
        settings = {"ras": "^slurm,tm,pbs", "if_base_do_not_resolve": "1"}
        for shell in ("rsh", "ssh"):  # Open MPI 5 renamed it.
            settings |= {f"plm_{shell}_agent": AGENT, f"plm_{shell}_no_tree_spawn": "1"}
        settings |= {"orte_leave_session_attached": "1", "prte_leave_session_attached": "1"}
        if seat.is_one_machine:
            interfaces = ("oob_tcp_if_include", "btl_tcp_if_include", "prte_if_include")
            settings |= dict.fromkeys(interfaces, "127.0.0.0/8")
            # Workers on one machine would give their shared memory the same names.
            settings |= {"pml": "ob1", "btl": "self,tcp" if is_spread else "self,vader"}
        return {
            **super().variables(seat),
            **{f"{by}_MCA_{k}": v for by in ("OMPI", "PRTE") for k, v in settings.items()},
            "OMPI_MCA_plm": "rsh",
            "PRTE_MCA_plm": "ssh",
            "OMPI_ALLOW_RUN_AS_ROOT": "1",
            "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
        }
