"""The test clusters themselves: a far side that shared our disk would let broken backends pass."""

import json
import re
import shlex
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import clusters
import psutil
import pytest
from support import ROOT, Running, is_running, until

TRANSCRIPTS = json.loads((ROOT / "tests/clusters/pbs-transcripts.json").read_text())

pytestmark = [pytest.mark.xdist_group("test-clusters"), pytest.mark.slow]


@pytest.fixture(scope="module")
def start(pytestconfig):
    @contextmanager
    def start_or_skip(name, **options):
        try:
            with clusters.start(name, **options) as cluster:
                yield cluster
        except clusters.MissingProgram as error:
            (pytest.fail if pytestconfig.getoption("--no-skips") else pytest.skip)(str(error))

    return start_or_skip


@pytest.fixture(scope="module")
def host(start):
    with start("host") as cluster:
        yield cluster


@pytest.fixture
def pbs(start):
    with start("pbs") as cluster:
        cluster.run(
            "echo 'echo hello' >ok.sh; echo 'exit 3' >fail.sh;"
            "echo 'until [ -e gate ]; do sleep 0.05; done' >long.sh"
        )
        yield cluster


def ssh_command(cluster, script, alias=None):
    config, alias = cluster.backend["ssh-config"], alias or cluster.backend["ssh"]
    return ["ssh", "-F", config, "-oBatchMode=yes", alias, script]


def ssh(*arguments):
    return subprocess.run(ssh_command(*arguments), capture_output=True, text=True, check=False)


def test_the_far_side_sees_none_of_our_files(host, tmp_path):
    paths = shlex.join(map(str, [ROOT, Path.home(), tmp_path, sys.prefix]))
    assert ssh(host, f"ls -d {paths}; id -un; command -v uv").stdout == "far\n"


def test_the_far_side_has_only_its_own_loopback(host):
    assert host.run("ls /sys/class/net").stdout.split() == ["lo"]
    with socket.create_server(("127.0.0.1", 0)) as ours:
        assert not host.sandbox.is_listening(ours.getsockname()[1])


def test_the_far_interpreters_lack_what_the_product_must_bring(host):
    names = ["numpy", "IPython", "pip", "jupyterlab_jobs", "blake3", "uv"]
    code = shlex.quote(f"import importlib.util as u; print(*filter(u.find_spec, {names}))")
    assert host.run(f"python3 -c {code}").stdout.split() == []
    assert host.run(f"{host.python} -c {code}").stdout.split() == names[:3]


def test_both_sides_own_the_shared_folder(host):
    (host.shared / "ours").mkdir(mode=0o700)
    host.run(f"echo hello >{host.shared}/ours/theirs")
    assert (host.shared / "ours/theirs").read_text() == "hello\n"


def test_the_key_alone_does_not_pass_the_second_factor(host):
    assert "Permission denied (password)" in ssh(host, "true", host.second_factor_alias).stderr
    assert "Partial publickey" in host.ssh_log.read_text()


def test_cutting_the_link_ends_connections_and_spares_jobs(host):
    script = "setsid sleep 600 >/dev/null 2>&1 </dev/null & echo $!; cat"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with Running(ssh_command(host, script), **pipes) as connection:
        job = int(connection.stdout.readline())
        host.cut_link()
        assert connection.wait() == 255
    assert ssh(host, "true").returncode == 255
    host.restore_link()
    assert ssh(host, f"kill {job}").returncode == 0


@pytest.mark.usefixtures("host")
def test_nothing_outlives_a_killed_caller():
    code = "import clusters\nwith clusters.start('host') as c: print(c.shared.parent); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with Running([sys.executable, "-uc", code], cwd=ROOT / "tests", **pipes) as caller:
        folder = Path(caller.stdout.readline().decode().strip())
        started = psutil.Process(caller.pid).children(recursive=True)
        assert folder.is_dir()
        assert {"sshd", "head"} <= {process.name() for process in started}
        caller.kill()
        until(lambda: not any(is_running(process.pid) for process in started))
    assert not folder.exists()


def test_slurm_runs_a_job_on_both_nodes_and_logs_the_call(start):
    with start("slurm") as slurm:
        assert sorted(ssh(slurm, "srun -N2 printenv SLURMD_NODENAME").stdout.split()) == [
            "n1",
            "n2",
        ]
        assert slurm.calls() == [["srun", "-N2", "printenv", "SLURMD_NODENAME"]]


def test_the_far_user_runs_an_image_that_has_a_bare_python(start):
    code = "import sys, importlib.util as u; print(sys.version_info[1], u.find_spec('pip'))"
    with start("host", containers=True) as host:
        done = ssh(host, shlex.join(["apptainer", "exec", host.image, "python3", "-c", code]))
    assert done.stdout == f"{sys.version_info[1]} None\n", done.stderr


def steady(reply):
    """Without what depends on the time, the account or the order of jobs."""
    for pattern, replacement in [
        (r'\t+"(session_id|PBS_O_PATH)":.*\n', ""),
        (r"\w{3} \w{3} [ \d]\d (at \d\d:\d\d|\d\d:\d\d:\d\d \d{4})|\b\d{10}\b", "TIME"),
        (r'(?s)("resources_used":.*?\})', lambda used: re.sub(r"\d+", "0", used[1])),
        (r'"exec_host":.*', lambda hosts: re.sub(r"/\d", "/0", hosts[0])),
        (r"\bfar (?= )", "user"),
        (r"\bfar\b", "user"),
    ]:
        reply = re.sub(pattern, replacement, reply)
    return reply


def replay(pbs, *names):
    for name in names:
        recorded = TRANSCRIPTS[name]
        done = pbs.run(recorded["command"], check=False)
        assert steady(done.stdout) == steady(recorded["stdout"]), name
        assert (done.returncode, done.stderr) == (recorded["exit"], recorded["stderr"]), name


def until_state(pbs, state, *numbers):
    def states():
        reply = json.loads(pbs.run(f"qstat -x -f -F json {' '.join(map(str, numbers))}").stdout)
        return {job["job_state"] for job in reply["Jobs"].values()}

    until(lambda: states() == {state})


def test_pbs_refuses_as_recorded(pbs):
    refusals = [n for n, t in TRANSCRIPTS.items() if n.startswith("qsub") and not t["stdout"]]
    replay(pbs, *refusals, "version", "qdel-unknown", "qstat-unknown", "qstat-illegal-id")
    assert pbs.run("X='a\"b\\c,\t' qsub -v X ok.sh", check=False).returncode == 1


def test_pbs_jobs_live_and_end_as_recorded(pbs):
    # Extra jobs give the recorded ones their numbers.
    def submit(*lines):
        pbs.run("; ".join(f"qsub {line}" for line in lines))

    replay(pbs, "qsub-ok")
    submit(*["ok.sh"] * 3, "-l walltime=0:00:05 long.sh", "fail.sh")
    # This one outlasts qdel until the gate opens, and then ends as if by that signal.
    pbs.run("""sed -i "1i trap '' TERM" long.sh; echo 'exit 143' >>long.sh""")
    submit(*["-l select=1:ncpus=1:ngpus=1 long.sh"] * 2, "-l select=1:ncpus=999 long.sh")
    submit("-h long.sh")
    until_state(pbs, "F", 0, 4, 5)
    replay(pbs, "qstat-finished", "qstat-failed", "qstat-walltime-exceeded", "qstat-running")
    replay(pbs, "qstat-queued", "qstat-queued-never-runs", "qstat-held", "qdel-finished")
    replay(pbs, "qstat-several-one-unknown", "qstat-finished-without-x")
    table = steady(pbs.run("qstat -x").stdout)
    assert table == TRANSCRIPTS["qstat-table"]["stdout"].replace(" R ", " F ", 1)
    replay(pbs, "qdel-queued", "qstat-deleted-queued", "qdel-running", "qstat-just-after-qdel")
    pbs.run("touch gate; qdel 8 9")

    submit(*["ok.sh"] * 4)
    replay(pbs, "qsub-block")
    submit("ok.sh", "-o /nonexistent/x ok.sh", "ok.sh")
    pbs.run("Y=007 Z=1e5 N=1 T=true qsub -v Y,Z,N,T ok.sh")
    submit("-N 123 ok.sh", "-l select=2:ncpus=1:mpiprocs=1 ok.sh")
    until_state(pbs, "F", *range(21))
    replay(pbs, "qstat-deleted-running", "qstat-stageout-failed", "qstat-numeric-looking-variables")
    replay(pbs, "qstat-numeric-name", "qstat-two-chunks", "qstat-queues", "pbsnodes")
    assert pbs.run("cat ok.sh.o0").stdout == "hello\n"


def test_pbs_writes_output_live_only_when_asked(pbs):
    script = """#!/bin/sh
#PBS -j oe -l select=1:ngpus=1:scratch_local=1gb
echo "$PWD $PBS_JOBID $CUDA_VISIBLE_DEVICES $SCRATCHDIR $LEAK" >&2
sh long.sh
"""
    pbs.run("qsub -o late long.sh")
    pbs.run("cd /tmp; LEAK=1 qsub -k oed -o 'live log'", input=script)
    line = until(lambda: pbs.run("cat '/tmp/live log'", check=False).stdout)
    assert line.split() == [pbs.home, "1.pbshost", "0", "/scratch/far/job_1.pbshost"]
    pbs.run("test ! -e late && touch gate")
    until_state(pbs, "F", 0, 1)
    pbs.run("test -e late")


def test_pbs_ends_a_job_that_outgrows_its_memory(pbs):
    script = "python3 -c 'import time; held = b\"x\" * 10**8; time.sleep(600)'"
    pbs.run("qsub -W block=true -l select=1:mem=50mb", input=script, check=False)
    assert '"Exit_status":\t-27' in pbs.run("qstat -x -f -F json 0").stdout
