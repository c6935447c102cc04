"""`jupyter jobs`: streams, exit codes, finding jobs, interrupts and bad input."""

import json
import re
import signal
import subprocess
import sys
from datetime import datetime

import pytest
from support import CLI, Running, cli, cli_json, detach, until_logged

pytestmark = pytest.mark.usefixtures("home")


def test_run_passes_streams_and_the_exit_code_through():
    done = cli("run", "--", "sh", "-c", "echo out; echo err >&2; exit 3", code=3)
    assert done.stdout == "out\n"
    assert "err\n" in done.stderr
    assert "exited with code 3" in done.stderr


def test_bytes_that_are_not_utf8_pass_unchanged():
    script = r"printf 'a\377\376\000b\r\n'"
    assert cli("run", "--", "sh", "-c", script, text=False).stdout == b"a\xff\xfe\x00b\r\n"


def test_arguments_stay_text():
    words = ["$(touch hacked)", "a b", "'", '"', "\n", "--name", "é"]
    done = cli("run", "--", sys.executable, "-c", "import sys; print(sys.argv[1:])", *words)
    assert done.stdout == f"{words}\n"


def test_a_job_has_the_documented_keys():
    job_id = detach("true", "--name", "first", "--desc", "why", "--instance", "c1.4")
    cli("wait", job_id)
    job = cli_json("get", job_id)
    expected = {"id": job_id, "name": "first", "desc": "why", "status": "completed", "reason": None}
    expected |= {
        "exit_code": 0,
        "instance": "c1.4",
        "backend": "local",
        "attempt": 1,
        "parent": None,
    }
    assert expected.items() <= job.items()
    times = [job[key].replace("Z", "+00:00") for key in ("created_at", "started_at", "finished_at")]
    assert list(map(datetime.fromisoformat, times)) == sorted(map(datetime.fromisoformat, times))
    statuses = [change["status"] for change in job["history"]]
    assert (statuses[0], *statuses[-2:]) == ("queued", "running", "completed")


def test_a_job_is_found_by_id_prefix_or_name():
    older, newer = detach("true", "--name", "a/b ?#."), detach("true", "--name", "a/b ?#.")
    dots = detach("true", "--name", "..")
    assert cli_json("get", older[:7])["id"] == older
    assert cli_json("get", "a/b ?#.")["id"] == newer
    assert cli_json("get", "..")["id"] == dots
    assert [job["id"] for job in cli_json("list")] == [dots, newer, older]


def test_control_characters_in_a_name_are_not_printed():
    detach("true", "--name", "\x1b[2Jboo\nsecond")
    table = cli("list").stdout
    assert "\x1b" not in table
    assert len(table.splitlines()) == 2


def test_logs_tail_counts_only_the_programs_lines():
    job_id = detach("seq 100000; printf last")
    cli("wait", job_id)
    assert cli("logs", job_id, "--tail", 3).stdout == "99999\n100000\nlast"
    assert cli("logs", job_id, "--tail", 0).stdout == ""
    assert cli("logs", job_id, "--tail", 50001).stdout.startswith("50001\n")
    assert cli("logs", job_id).stderr == ""
    assert "Job completed" in cli("logs", job_id, "--verbose").stderr


def test_an_interrupt_detaches_and_attach_replays(client, gate):
    command = [
        *CLI,
        "run",
        "--",
        "sh",
        "-c",
        f"echo one; {gate.sh}; echo two; echo x > made; exit 4",
    ]
    with Running(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as run:
        assert run.stdout.readline() == "one\n"
        run.send_signal(signal.SIGINT)
        said = run.communicate()[1]
    (job,) = client.jobs()
    assert (run.returncode, job.status) == (130, "running")
    assert f"jupyter jobs attach {job.id}" in said
    gate.open()
    assert cli("attach", job.id, code=4).stdout == "one\ntwo\n"
    assert cli("wait", job.id, code=4).stdout == ""


def test_delete_refuses_a_live_job(client, home, gate):
    job_id = detach(f"echo up; {gate.sh}")
    until_logged(client, job_id, "up")
    assert "Kill it" in cli("delete", job_id, code=2).stderr
    cli("kill", job_id)
    cli("delete", job_id)
    assert cli_json("list") == []
    assert list(home.jobs.iterdir()) == list(home.checkpoints.iterdir()) == []


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["run", "--instance", "g1.11", "--", "true"], "Did you mean 'g1.1'"),
        (["run", "--instnace", "g1.1", "--", "true"], "Did you mean '--instance'"),
        (["run", "--backend", "locl", "--", "true"], "Did you mean 'local'"),
        (["run", "--timeout", "soon", "--", "true"], "not a duration"),
        (["run", "--timeout", "0", "--", "true"], "above zero"),
        (["run", "--cpus", "0", "--", "true"], "--cpus"),
        (["run", "--env", "A", "--", "true"], "NAME=VALUE"),
        (["run", "--input", "absent.csv", "--", "true"], "absent.csv"),
        (["run", "--secret", "NOT_SET_ANYWHERE", "--", "true"], "NOT_SET_ANYWHERE"),
        (["run"], "Give a command"),
        (["lsit"], "Did you mean 'list'"),
        (["get", "nothing"], "No job has"),
        (["logs", ""], "empty"),
    ],
)
def test_bad_input_exits_2_with_one_message(client, arguments, said):
    done = cli(*arguments, code=2)
    assert said in done.stderr
    assert len(done.stderr.splitlines()) == 1
    assert client.jobs() == []


def test_instances_lists_the_catalogue_and_the_configured(configure):
    configure("instances: {small: {cpus: 1, memory: 2GB}, g1.1: {cpus: 3}}")
    found = {item["name"]: item for item in cli_json("instances")["instances"]}
    assert (found["small"]["cpus"], found["small"]["memory"]) == (1, 2 << 30)
    assert (found["g1.1"]["cpus"], found["g1.1"]["gpus"]) == (3, 1)
    assert re.search(r"g2\.8 +local +224 +952 GiB +8", cli("instances").stdout)


@pytest.mark.own_service
def test_the_service_starts_reports_its_status_and_stops():
    assert json.loads(cli("service", "status", "--json", code=1).stdout)["pid"] is None
    cli("service", "start")
    assert cli_json("service", "status")["url"].startswith("http://127.0.0.1:")
    assert "already runs" in cli("service", "run", code=1).stderr
    cli("service", "stop")
    assert "not running" in cli("service", "status", code=1).stdout


def test_run_follows_its_job_through_a_restart(client, gate, folder):
    command = [*CLI, "run", "--", "sh", "-c", f"echo up; {gate.sh}; touch made"]
    with Running(command, stdout=subprocess.PIPE, text=True) as run:
        assert run.stdout.readline() == "up\n"
        cli("restart", client.jobs()[0].id)
        gate.open()
        assert run.stdout.read() == "up\n"
    assert (run.returncode, (folder / "made").exists()) == (0, True)


def test_a_script_or_a_quoted_line_in_place_of_a_program_is_explained(write):
    write({"train.py": ""})
    assert "python train.py" in cli("run", "train.py", code=2).stderr
    assert "sh -c 'echo a'" in cli("run", "echo a", code=2).stderr
