"""Signing in over SSH, and starting the agent."""

import os
import pty
import shlex
import subprocess
from contextlib import ExitStack

import pytest
from support import CLI, cli, cli_json, until

from jupyterlab_jobs.model.job import Reason

pytestmark = [pytest.mark.on("host"), pytest.mark.own_service]


def attempts(site):
    return site.cluster.ssh_log.read_text().count("Connection from")


def state_of(name):
    return next(b for b in cli_json("instances")["backends"] if b["name"] == name)


def log_in(password):
    """At a terminal, which then closes."""
    pid, terminal = pty.fork()
    if not pid:
        os.execv(CLI[0], [*CLI, "login", "far"])
    said = b""
    while b"assword" not in said:
        said += os.read(terminal, 1024)
    os.write(terminal, f"{password}\n".encode())
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    said += os.read(terminal, 1024)
    os.close(terminal)
    return code, said.decode()


def test_all_work_shares_one_connection(site):
    before = attempts(site)
    for job_id in [site.detach("true") for _ in range(3)]:
        cli("wait", job_id)
    cli("instances")
    assert attempts(site) == before + 1


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*:DeprecationWarning")
def test_a_second_factor_is_asked_for_only_by_login(site, client):
    site.configure(ssh=site.cluster.second_factor_alias)
    before = attempts(site)
    submitted = cli("run", "--detach", "--", "echo", "in")
    assert "needs sign-in: run `jupyter jobs login far`" in submitted.stderr
    job_id = submitted.stdout.strip()
    cli("service", "stop")
    until(lambda: client.get(job_id).reason is Reason.NEEDS_SIGN_IN)
    assert state_of("far")["state"] == "needs_sign_in"
    assert attempts(site) == before + 1
    try:
        code, said = log_in(site.cluster.password)
        assert code == 0, said
        assert "Signed in to far" in said
        assert cli("attach", job_id).stdout == "in\n"
        cli("service", "stop")
        assert site.run("echo again").stdout == "again\n"
        assert attempts(site) == before + 2
    finally:
        cli("login", "--close", "far")
    until(lambda: state_of("far")["state"] == "needs_sign_in")


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*:DeprecationWarning")
def test_a_shared_connection_with_no_session_to_spare_is_no_cause_to_retry(site, client):
    site.configure(ssh=site.cluster.second_factor_alias)
    assert log_in(site.cluster.password)[0] == 0
    session = [*client.sign_in("far").open[:-1], "echo in; cat"]
    cli("service", "stop")
    with ExitStack() as stack:
        stack.callback(cli, "login", "--close", "far")
        for _ in range(10):  # sshd's MaxSessions
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            held = subprocess.Popen([session[0], "-oBatchMode=yes", *session[1:]], **pipes)
            stack.enter_context(held).stdout.readline()
        before = attempts(site)
        for _ in range(5):
            assert client.backends()[1].state == "needs_sign_in"
        assert attempts(site) <= before + 2


def test_an_unknown_host_key_is_not_accepted(site, tmp_path):
    config = tmp_path / "ssh config"
    config.write_text(
        f"Host {site.cluster.backend['ssh']}\nUserKnownHostsFile {tmp_path}/none\n"
        f"StrictHostKeyChecking ask\nHost *\nInclude {site.cluster.backend['ssh-config']}\n"
    )
    site.configure(ssh_config=str(config))
    said = cli("doctor", "far", code=1).stdout
    assert "Host key verification failed" in said
    assert "jupyter jobs login far" in said
    assert not (tmp_path / "none").exists()


def test_a_host_that_has_never_answered_is_refused(site, client):
    site.cluster.cut_link()
    assert "jupyter jobs doctor far" in site.run("true", code=2).stderr
    assert client.jobs() == []
    assert "FAILED  Connection: far cannot be reached" in cli("doctor", code=1).stdout


def test_a_profile_that_prints_changes_nothing(site):
    lines = "echo Welcome; printf no-newline; export CUDA_VISIBLE_DEVICES=7; cd /"
    site.sh(f"echo '{lines}' | tee ~/.bashrc >~/.profile")
    try:
        assert site.run("echo $CUDA_VISIBLE_DEVICES", "--gpus", 1).stdout == "0\n"
    finally:
        site.sh("rm ~/.bashrc ~/.profile")


def test_a_variable_in_dir_may_come_from_the_profile_and_an_unset_one_is_reported(site):
    site.configure(dir="$SCRATCH/jobs")
    assert "$SCRATCH, which is not set there" in cli("doctor", "far", code=1).stdout
    site.sh(f"echo {shlex.quote(f'export SCRATCH={site.cluster.home}/scratch')} >~/.profile")
    try:
        assert site.run("pwd").stdout.startswith(f"{site.cluster.home}/scratch/jobs/")
    finally:
        site.sh("rm ~/.profile")


def test_code_that_a_purge_has_partly_removed_is_sent_again(site):
    site.run("true")
    cli("service", "stop")
    site.sh(f"rm -r {shlex.quote(site.dir)}/code/*/jupyterlab_jobs/runner")
    assert site.run("echo ran").stdout == "ran\n"


def test_a_daemon_from_a_setup_line_does_not_keep_the_host_busy(site):
    gate = site.gate()
    site.configure(setup=[f"(setsid sh -c '{gate.sh}' &)"])
    try:
        for _ in range(2):
            site.run("true", "--cpus", 2)
    finally:
        gate.open()


def test_the_doctor_says_what_to_correct(site):
    site.configure(python="/no/python", wheels="/no/wheels", image="x.sif")
    said = cli("doctor", "far", code=1).stdout
    for remedy in ("Correct the key `python`", "Correct the key `wheels`", "Load one in `setup`"):
        assert remedy in said
    site.configure(dir="/usr/jobs")
    assert "Its `dir` cannot be used" in cli("doctor", "far", code=1).stdout
    site.configure(pyton="x")
    assert "line 1: Unknown key 'pyton'. Did you mean 'python'" in cli("doctor", code=1).stdout
