"""What every backend does. With --live, it is asked of one in the user's own configuration."""

import os
import re
from pathlib import Path

import pytest
from support import cli, cli_json, kill_process, log_of, until, until_logged

from jupyterlab_jobs.model.job import Reason, Status

pytestmark = pytest.mark.on(
    "local", "host", "slurm", "pbs", "ray", "datasphere", "mlspace", "documented"
)

AWKWARD_TEXT = """a b 'c' "d" $(touch pwned) `touch pwned` \\ %j ;\n#SBATCH --hold"""


def test_output_files_and_the_exit_code_come_back(site, write, client):
    write({"in.txt": "data\n"})
    done = site.run("cat in.txt; echo bad >&2; tr a-z A-Z <in.txt >out.txt; exit 3", code=3)
    assert done.stdout == "data\n"
    assert done.stderr.startswith("bad\n")
    assert Path("out.txt").read_text() == "DATA\n"
    [job] = client.jobs()
    assert (job.status, job.reason, job.backend) == (Status.FAILED, Reason.ERROR, site.name)
    assert job.node
    assert job.created_at < job.started_at < job.finished_at
    if site.cluster:
        assert job.engine_id
        until(lambda: not site.files("jobs") and not site.files("checkpoints"))


def test_a_cell_shows_its_output_live_and_changes_the_notebook(site, kernel, write):
    write({"helper.py": "def double(x): return 2 * x"})
    gate = site.gate()
    kernel.run(
        "import helper, numpy as np\nfrom IPython.display import HTML\n"
        "class Box: pass\nbox = Box()\nbig = np.zeros(700_000)\nview = big[-2:]"
    )
    kernel.start(
        f"%%remote_job\nprint('first')\ndisplay(HTML('<b>rich</b>'))\n{gate.py}\n"
        "big[-1] = helper.double(4)\nbox.other = Box()\nopen('made.txt', 'w').write('yes')"
    )
    kernel.read(lambda shown: "<b>rich</b>" in str(shown.of_type("display_data")))
    gate.open()
    shown = kernel.read()
    assert (shown.error, shown.stdout, shown.stderr, shown.value) == (None, "first\n", "", "3")
    assert kernel.value("view.tolist(), type(box.other) is Box") == "([0.0, 8.0], True)"
    assert Path("made.txt").read_text() == "yes"


def test_kill_ends_every_process_and_a_restart_has_the_checkpoints(site, client):
    job_id = site.detach(
        'cd "$JUPYTERLAB_JOBS_CHECKPOINTS"; [ -e seen ] && { echo resumed; exit; }; touch seen; '
        "(setsid sleep 600 & echo daemon $!); sleep 600"
    )
    daemon = re.search(r"daemon (\d+)", until_logged(client, job_id, "\n"))[1]
    assert site.is_live or site.is_running(daemon)
    cli("kill", job_id)
    assert site.is_live or not site.is_running(daemon)
    assert (client.get(job_id).status, client.get(job_id).reason) == (Status.STOPPED, Reason.KILLED)
    child = client.wait(cli("restart", job_id).stdout.strip())
    assert (child.status, child.parent) == (Status.COMPLETED, job_id)
    assert log_of(client, child.id) == "resumed\n"
    cli("delete", job_id, child.id)
    if site.cluster:
        until(lambda: not site.files("checkpoints"))


def test_a_killed_cell_keeps_what_it_had_computed(site, kernel, client):
    kernel.run(f"%%remote_job --detach\nepoch = 7\nprint('training')\n{site.gate().py}")
    [job] = client.jobs()
    until_logged(client, job.id, "training")
    cli("kill", job.id)
    assert client.get(job.id).reason is Reason.KILLED
    kernel.run("%job pull")
    assert kernel.value("epoch") == "7"


def test_force_ends_a_job_that_ignores_the_signal(site, client):
    job_id = site.detach("trap '' TERM; echo $$; while :; do sleep 1; done")
    pid = until_logged(client, job_id, "\n")
    cli("kill", "--force", job_id)
    assert client.get(job_id).reason is Reason.KILLED
    assert site.is_live or not site.is_running(pid)


def test_the_time_limit_is_an_outcome_of_its_own(site, client):
    site.run("echo part >part.txt; sleep 600", "--timeout", "1s", code=143)
    assert client.jobs()[0].reason is Reason.TIMEOUT
    assert Path("part.txt").read_text() == "part\n"


def test_a_job_that_waits_says_why_and_can_be_killed(site, client):
    if site.is_live:
        pytest.skip("It takes every GPU of the backend, which a test must not do to a real one.")
    gate, gpus = site.gate(), ["--gpus", 2 if site.kind == "slurm" else 1]
    holder = site.detach(f"echo gpus $CUDA_VISIBLE_DEVICES; {gate.sh}", *gpus)
    assert until_logged(client, holder, "\n").startswith("gpus 0")
    assert until(lambda: client.get(holder).gpu_ids)[0] == "0"
    doomed, patient = (site.detach("echo ran", *gpus) for _ in range(2))
    until(lambda: client.get(doomed).reason is Reason.RESOURCES)
    assert client.get(doomed).status is Status.QUEUED
    assert client.get(doomed).message.startswith("It waits")

    def free_gpus():
        [backend] = [b for b in cli_json("instances")["backends"] if b["name"] == site.name]
        assert backend["state"] == "ready"
        return [node["free"]["gpus"] for node in backend["nodes"] if node["total"]["gpus"]]

    until(lambda: set(free_gpus()) == {None} if site.is_on_demand else free_gpus() == [0])
    cli("kill", doomed)
    gate.open()
    assert client.wait(patient).status is Status.COMPLETED
    assert (client.get(doomed).status, log_of(client, doomed)) == (Status.STOPPED, "")


def test_a_request_that_could_never_run_does_not_wait(site, client):
    if site.kind == "local":
        assert "asks for 9 GPUs; on local it runs with 1 GPU" in site.run(":", "--gpus", 9).stderr
        return
    assert re.search("GPU|node configuration", site.run(":", "--gpus", 9, code=2).stderr)
    assert client.jobs() == []


def test_nothing_is_lost_when_the_service_and_the_link_die(site, client):
    first, second = site.gate(), site.gate()
    marker = Path("passed") if site.is_live else first.path.with_suffix(".passed")
    job_id = site.detach(
        f"seq 1 100; {first.sh}; seq 101 300000; touch {marker}; {second.sh}; seq 300001 300100; "
        "echo kept >result.txt"
    )
    until_logged(client, job_id, "100\n")
    kill_process(client.status()["pid"])
    first.open()
    until(lambda: site.is_live or marker.exists())
    if site.cluster:
        site.cluster.cut_link()
        until(lambda: client.get(job_id).reason is Reason.UNREACHABLE)
        assert client.get(job_id).status is Status.RUNNING
    second.open()
    if site.cluster:
        site.cluster.restore_link()
    assert cli("attach", job_id).stdout == "".join(f"{n}\n" for n in range(1, 300101))
    assert Path("result.txt").read_text() == "kept\n"


def test_a_runner_that_is_killed_is_lost_with_its_files_saved(site, client):
    gate = site.gate()
    job_id = site.detach(f"echo half >half.txt; echo $$; {gate.sh}; kill -9 $PPID; sleep 600")
    shell = until_logged(client, job_id, "\n").strip()
    gate.open()
    assert client.wait(job_id).reason is Reason.LOST
    assert site.is_live or not site.is_running(shell)
    cli("download-files", job_id)
    assert Path("half.txt").read_text() == "half\n"


def test_text_stays_text_and_secrets_stay_private(site, write, monkeypatch, client):
    name = AWKWARD_TEXT.replace("/", "")
    write({name: "content"})
    monkeypatch.setenv("API_KEY", secret := os.urandom(8).hex())
    monkeypatch.setenv("BYSTANDER", bystander := os.urandom(8).hex())
    gate = site.gate()
    script = f'printf "%s|" "$1" "$ODD" "$API_KEY"; cat "$1" >"$1.out"; echo; env >env; {gate.sh}'
    options = [
        "--name",
        AWKWARD_TEXT,
        "--env",
        f"ODD={AWKWARD_TEXT}",
        "--secret",
        "API_KEY",
        "--detach",
    ]
    job_id = cli("run", *options, "--", "sh", "-c", script, "sh", name).stdout.strip()
    until_logged(client, job_id, "*|")
    listings = "cat /proc/*/cmdline; qstat -f -F json; scontrol show job"
    shown = "" if site.is_live else site.sh(listings)
    shown += str(site.cluster.jobs()) if site.kind == "datasphere" else ""
    assert secret not in shown + str(site.cluster.calls() if site.kind in ("slurm", "pbs") else "")
    gate.open()
    assert cli("attach", job_id).stdout == f"{name}|{AWKWARD_TEXT}|********|\n"
    assert Path(f"{name}.out").read_text() == "content"
    assert (bystander in Path("env").read_text()) == (site.kind == "local")
    assert not Path("pwned").exists()


def test_the_doctor_finds_no_fault(site):
    said = cli("doctor", site.name).stdout
    assert f"{site.name} ({site.type})" in said
    assert "FAILED" not in said
