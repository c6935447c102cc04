"""Job files: their keys, their errors, `${VAR}`s in `cmd`, and DataSphere's commands."""

import json
import subprocess
from pathlib import Path

import jsonschema
import pytest
import yaml
from software import make_wheel
from support import ROOT, cli, until_logged

from jupyterlab_jobs.blobs import BlobStore
from jupyterlab_jobs.capture.jobfile.reader import JobFileWork
from jupyterlab_jobs.capture.jobfile.schema import json_schema
from jupyterlab_jobs.capture.jobfile.template import render_command
from jupyterlab_jobs.model.errors import InputError
from jupyterlab_jobs.model.job import ResolvedPlacement, Resources, Status
from jupyterlab_jobs.model.software import PackageIndex
from jupyterlab_jobs.model.spec import Placement, PlacementQuery, Stall, Template

pytestmark = pytest.mark.usefixtures("home")

HOSTILE = """a  b 'c' "d" $(touch hacked) `touch hacked` * \\ ${X}\n;"""
EVERYTHING = """\
name: 007
desc: no
cmd: python main.py ${RATE} ${DATA} ${OUT} ${SET}  # a comment
args: {RATE: 7e-5}
inputs:
  - main.py:
  - данные 1.txt: {var: DATA}
outputs:
  - out/a.txt: OUT
datasets:
  - bt1aaaaaaaaaaaaaaaaa: SET
cloud-instance-types: [g1.1, c1.4]
working-storage: {type: SSD, size: 100 gb}
graceful-shutdown: {signal: SIGINT, timeout: 1m30s}
env:
  vars:
    - EMPTY:
    - VERSION: 3.10
  python:
    type: manual
    version: 3.10
    requirements-file: requirements.txt
    pip: {extra-index-urls: ["http://127.0.0.1:1/simple"], no-deps: "true"}
stall: 20m:kill
retries: 2
option: {partition: gpu}
"""


def read(text, **overrides):
    Path("job.yaml").write_text(text)
    return JobFileWork.read(Path("job.yaml"), {}, overrides)


def execute(text, *options, code=0):
    Path("job.yaml").write_text(text)
    return cli("execute", "-c", "job.yaml", *options, code=code)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_every_key_is_read_as_typed_in_each_encoding(encoding, write, client, tmp_path):
    write({"main.py": "import yaml", "данные 1.txt": ""})
    listing = "# pins\nnumpy>=1  # why\n\n--trusted-host 127.0.0.1\ntqdm \\\n <9\n"
    for name, text in (("job.yaml", EVERYTHING), ("requirements.txt", listing)):
        Path(name).write_text(text, encoding, newline="\r\n")
    file = JobFileWork.read(
        Path("job.yaml"), {"bt1aaaaaaaaaaaaaaaaa": str(tmp_path / "project")}, {}
    )
    draft = file.capture(client.resolve_placement(PlacementQuery(Placement())), client.blobs)
    assert draft.notices == ["The code uses pyyaml, which `requirements-file` does not name."]
    spec = draft.spec
    assert (spec.name, spec.desc, spec.env) == ("007", "no", {"EMPTY": "", "VERSION": "3.10"})
    assert spec.template.args == {"RATE": "7e-5"}
    assert (spec.template.inputs, spec.outputs) == ({"DATA": "данные 1.txt"}, ["out/a.txt"])
    place = spec.placement
    assert (place.instances, place.disk) == (["g1.1", "c1.4"], 100 << 30)
    assert (place.options, spec.stall, spec.retries) == (
        {"partition": "gpu"},
        Stall(1200, "kill"),
        2,
    )
    assert (spec.stop_signal, spec.grace) == ("SIGINT", 90)
    software = spec.software
    assert (software.python, software.pip, software.packages) == (
        "3.10",
        ["numpy>=1", "tqdm<9"],
        [],
    )
    assert software.index == PackageIndex(
        None, ["http://127.0.0.1:1/simple"], ["127.0.0.1"], no_deps=True
    )


def test_the_schema_fits_the_examples():
    schema = json_schema()
    jsonschema.validate(yaml.safe_load(EVERYTHING), schema)
    for example in ROOT.glob("examples/*/config.yaml"):
        jsonschema.validate(yaml.safe_load(example.read_text()), schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({"cmd": "a", "retrys": 1}, schema)


@pytest.mark.parametrize(
    "cmd",
    [
        "printf %s <${V}>",
        'printf %s "<${V}>"',
        "printf\xa0%s '<${V}>'",
        'printf %s "<$(printf %s ${V})>"',
        "# it's a comment\nf() { printf %s \"<\"${V}'>'; }; f",
        'unset NONE; printf %s "${NONE:-<}$NONE${V}>"',
    ],
)
@pytest.mark.parametrize("value", [HOSTILE, "", "plain"])
def test_a_value_stays_text_in_and_out_of_quotes(cmd, value):
    command = render_command(Template(cmd.replace(" <${V}>", r" \<${V}\>"), {"V": value}))
    assert subprocess.check_output(command, text=True) == f"<{value}>"
    assert not Path("hacked").exists()


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("ouputs: [a]", "2: Unknown key 'ouputs'. Did you mean 'outputs'"),
        ("cmd: b", "2: The key 'cmd' is given twice"),
        ("inputs:\n- job.yml", "3: The input 'job.yml' does not exist. Did you mean 'job.yaml'"),
        ("args: {A: 1}\noutputs:\n- b: A", "4: The variable A is given twice"),
        ("env:\n  python:\n    pip:\n    - numpy", "5: .* Packages go in a `requirements-file`"),
        ("env:\n  python:\n    pip: {packages: [a]}", "4: .* Packages go in"),
        ("env:\n  python: {root-path: [a]}", "3: .* Did you mean 'root-paths'"),
        ("env:\n  vars: [NOT_SET_ANYWHERE]", "3: NOT_SET_ANYWHERE is not set here"),
        ("env:\n  vars: [A=1]", "3: Write a variable as"),
        ("output-datasets: [{name: a}]", "2: `output-datasets` cannot be honoured"),
        ("spark: {connector: a}", "2: `spark` cannot be honoured"),
        ("flags: [attach-disk]", "2: .* Did you mean 'attach-project-disk'"),
        ("graceful-shutdown: {signal: SIGTREM}", "2: .* Did you mean 'SIGTERM'"),
        ("memory: 4", "2: `memory`: '4' is not a size"),
        ("instance: a\ncloud-instance-type: b", "3: This sets `instance`, and so does another"),
        ("timezone: UTC", "2: --timezone has no use"),
    ],
)
def test_a_mistake_is_reported_with_its_line_and_a_remedy(text, said):
    with pytest.raises(InputError, match=f"job.yaml, line {said}"):
        read(f"cmd: a\n{text}")


@pytest.mark.parametrize(
    ("cmd", "said"),
    [
        ("cat ${DTA}", r"Did you mean '\$\{DATA\}'"),
        ("cat ${HOME}", r"write \$HOME"),
        ("cat ${DS_PROJECT_HOME}", "attach-project-disk"),
        ("bash -c 'cat ${DATA}'", "might not stay text"),
        ("cat 'a", "never closed"),
    ],
)
def test_a_command_that_cannot_be_filled_in_is_refused(cmd, said):
    with pytest.raises(InputError, match=f"line 2: .*{said}"):
        read(f"args: {{DATA: a b}}\ncmd: {cmd}")


@pytest.mark.parametrize(
    ("text", "attaches", "said"),
    [
        ("env:\n  docker: b1gaaaaaaaaaaaaaaaaa", [], "3: `env.docker` is the id of an image"),
        ("s3-mounts: [b1gaaaaaaaaaaaaaaaaa]", [], "2: `s3-mounts` needs 'b1ga+'. Say where"),
        ("datasets: [a]", ["datasets"], "2: `datasets` needs 'a'.* Or give its id"),
        ("env: {docker: {image: a, password: b}}", ["base-image"], "2: A password would be stored"),
    ],
)
def test_data_or_an_image_that_the_backend_lacks_is_reported_with_its_line(
    text, attaches, said, tmp_path
):
    target = ResolvedPlacement("far", None, Resources(), attaches=attaches)
    with pytest.raises(InputError, match=f"job.yaml, line {said}"):
        read(f"cmd: a\n{text}").capture(target, BlobStore(tmp_path))


def test_errors_found_at_submission_are_reported_with_their_line(client, write):
    write({"needs.txt": "# a\nnumpy=1"})
    for text, said in (
        ("cloud-instance-type: g1.9", "job.yaml, line 2: Unknown instance 'g1.9'"),
        ("timeout: 0", "job.yaml, line 2: The time limit must be above zero"),
        ("mount: [absent]", "job.yaml, line 2: --mount absent"),
        ("pip: needs.txt", "needs.txt, line 2 has 'numpy=1'"),
    ):
        assert said in execute(f"cmd: a\n{text}", code=2).stderr
    assert not client.jobs()


def test_the_command_line_wins(monkeypatch):
    monkeypatch.setenv("A_TOKEN", "12345678")
    text = "cmd: a\ninstance: c1.4\ncron: 0 3 * * *\ngpus: 1\nenv: {vars: [A: 1, B: 2, A_TOKEN]}"
    options = read(text, instance=["g1.1"], at="+1h", gpus=0, env=["B=3", "A_TOKEN=x"]).options
    assert (options.instance, options.cron, options.gpus) == (["g1.1"], None, 0)
    assert (options.env, options.secret) == (["A=1", "B=3", "A_TOKEN=x"], [])


def test_folders_data_modules_and_secrets_reach_the_job(write, configure, tmp_path, monkeypatch):
    monkeypatch.setenv("API_TOKEN", "hunter2hunter2")
    configure(
        json.dumps({"data": {"set": f"{tmp_path}/a set", "project-disk": f"{tmp_path}/disk"}})
    )
    write({"../../a set/s": "set", "../../disk/d": "disk", "../../far/in 1/i": "in"})
    write({"src/lib/__init__.py": "print('lib')", "out dir/old": "", "kept.txt": "old"})
    text = f"""
        cmd: |
          python -c 'import lib'; cat ${{SET}}/s ${{DS_PROJECT_HOME}}/d ${{IN}}/i; echo $API_TOKEN
          test -e kept.txt && echo stale; test -e ${{OUT}}/old && echo stale
          echo 1 >${{OUT}}/new; echo 2 >${{DEEP}}; exit 3
        inputs: ["{tmp_path}/far/in 1": IN]
        outputs: [out dir/: OUT, a/b/c.txt: DEEP, kept.txt]
        datasets: [set: SET]
        flags: [attach-project-disk]
        env:
          vars: [API_TOKEN]
          docker: system-python-3-10
          python: {{type: manual, local-paths: [src/lib]}}
    """
    done = execute(text, "-p", "project", code=3)
    assert done.stdout == "lib\nsetdiskin********\n"
    assert Path("out dir/new").read_text() + Path("a/b/c.txt").read_text() == "1\n2\n"
    for said in ("-p project is not used", "line 12: `env.docker`", "kept.txt was not written"):
        assert said in done.stderr
    assert not Path("job-data").exists()


def test_packages_come_from_the_files_index(tmp_path, write, monkeypatch):
    monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path / "uv"))
    wheel = make_wheel(tmp_path / "index/tiny", "tiny", needs=["absent"])
    (wheel.parent / "index.html").write_text(f'<a href="{wheel.name}">{wheel.name}</a>')
    write({"needs.txt": "--no-deps\ntiny"})
    python = {"requirements-file": "needs.txt", "pip": {"index-url": f"file://{tmp_path}/index"}}
    job = {"cmd": "python -c 'import tiny; print(tiny.VERSION)'", "env": {"python": python}}
    assert execute(json.dumps(job)).stdout == "1.0\n"


def test_a_restart_or_a_fork_changes_only_what_it_names(write, client):
    write({"a.txt": "a", "b c.txt": "b", "fixed.txt": "old"})
    text = "cmd: echo ${N} $E $(cat ${IN} fixed.txt) >${OUT}\nargs: {N: 1}\n"
    execute(f"{text}inputs: [a.txt: IN]\noutputs: [1.txt: OUT]", "--env", "E=e")
    write({"fixed.txt": "new"})
    child = cli("restart", "job", "--arg", "N=2 *", "--var", "IN=b c.txt", "--var", "OUT=d/2.txt")
    cli("attach", "--id", child.stdout.strip())
    assert Path("d/2.txt").read_text() == "2 * e bold\n"
    write({"b c.txt": "B"})
    cli("fork", "--id", "job", "--env-var", "E=f", "--var", "IN=b c.txt", "--var", "OUT=3.txt")
    assert Path("3.txt").read_text() == "2 * f Bold\n"
    assert client.jobs()[0].lineage != client.jobs()[1].lineage
    assert "Did you mean 'N'" in cli("restart", "job", "--arg", "n=1", code=2).stderr


def test_the_commands_and_flags_of_datasphere_work(gate, client):
    text = f"cmd: trap 'echo saved; exit' USR1; echo up; while :; do {gate.sh}; done"
    execute(f"{text}\ngraceful-shutdown: {{signal: SIGUSR1}}", "--async", "-o", "id.json")
    job_id = json.loads(Path("id.json").read_text())["job_id"]
    until_logged(client, job_id, "up")
    cli("fork", "--id", job_id, "--async")
    cli("get", "--id", job_id, "--format", "json", "-o", "job.json")
    assert json.loads(Path("job.json").read_text())["status"] == "running"
    cli("cancel", "--id", job_id, "-g")
    assert client.get(job_id).status is Status.STOPPED
    assert "saved" in client.last_lines(job_id, 5)


def test_a_dry_run_shows_all_that_takes_effect(write, home):
    text = """
cmd: cat ${DATA}/* > ${OUT}; echo ${DAY} "on ${DAY}"
args: {DAY: 3 Feb}
inputs: [data: DATA]
outputs: [runs/all.txt: OUT]
env: {vars: {SEED: 7}}
graceful-shutdown: {signal: SIGINT, timeout: 30s}
retries: 2
cron: 0 3 * * *
timezone: Europe/Prague
"""
    write({"job.yaml": text, **{f"data/sub/{number}.csv": "" for number in range(30)}})
    shown = cli("execute", "-c", "job.yaml", "--dry-run").stdout
    lines = {" ".join(line.split()) for line in shown.splitlines()}
    assert lines >= {
        """cat data/* > runs/all.txt; echo '3 Feb' "on 3 Feb\"""",
        "graceful-shutdown SIGINT, and SIGKILL after 30s",
        "retries 2",
        "cron 0 3 * * * in Europe/Prague",
        "runs/all.txt",
        "SEED 7 --env",
        *(f"data/sub/{number}.csv 0 B" for number in range(30)),
    }
