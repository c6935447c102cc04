"""A job that touches a file that is here gets it, or fails and names it, however it is named."""

import os
import shlex
import sqlite3
import sys
from contextlib import ExitStack, closing
from pathlib import Path

import duckdb
import pytest
from support import Gate, cli, cli_json, until, until_logged

TEAM = ("--workers", "2", "--launcher", "plain")


def computed(name):
    """A shell word in which no search of strings finds the name."""
    return f'"$(echo {shlex.quote(name[::-1])} | rev)"'


def python(site, code):
    """Likewise for code."""
    program = site.cluster.python if site.cluster else sys.executable
    return f"{program} -c {computed(code)}"


def stored_there(site):
    return site.sh(
        f"cd {shlex.quote(site.dir)} && find blobs jobs -type f -exec cat {{}} + | strings"
    )


@pytest.mark.on("local", "host", on_demand=["slurm", "pbs"])
def test_programs_see_the_folder_as_it_is_here(site, write, folder):
    write({"a.txt": "one\n", "deep/er/b.txt": "two\n", "log": "1\n", "old": "x", "gone/c": "y"})
    write(
        {
            "go.sh": "#!/bin/sh\necho ran\n",
            "../.git/HEAD": "",
            "via/d": "four\n",
            "../up/c.txt": "three\n",
        }
    )
    (folder / "go.sh").chmod(0o755)
    (folder / "latest").symlink_to("deep/er")
    os.utime(folder / "a.txt", (1000, 1000))
    with closing(sqlite3.connect("runs.db")) as held:
        held.executescript("pragma journal_mode=wal; create table t (n); insert into t values (7)")
        query = "import sqlite3; print(*sqlite3.connect('runs.db').execute('select n from t'))"
        a, log, old, gone, latest = map(computed, ("a.txt", "log", "old", "gone", "latest"))
        steps = [
            f"stat -c '%s %Y' {a}; test -e {a}x || echo absent",
            f"cat {a} {latest}/* {computed('../up/c.txt')}; {computed('./go.sh')}",
            python(site, query),
            f"echo 2 >> {log}; cp -p {a} copy; rm -r {gone}; echo new > {old}",
            f'T=$(mktemp -u); ln -s "$PWD"/{computed("via")} $T; cat $T/d; rm $T',
            f"mv {computed('deep')} moved; find moved -type f",
        ]
        shown = site.run("; ".join(steps)).stdout
        assert held.execute("select n from t").fetchall() == [(7,)]
    assert shown == "4 1000\nabsent\none\ntwo\nthree\nran\n(7,)\nfour\nmoved/er/b.txt\n"
    texts = [Path(name).read_text() for name in ("log", "copy", "old", "moved/er/b.txt")]
    assert texts == ["1\n2\n", "one\n", "new\n", "two\n"]
    assert {path.name for path in folder.iterdir()} == {
        *("a.txt", "log", "old", "go.sh", "latest", "runs.db", "copy", "moved", "via")
    }


@pytest.mark.on("local", "host")
def test_no_spelling_of_a_path_and_no_likeness_of_files_hides_content(site, write, folder):
    write({name: name[0] * 3 for name in ("a1", "b1", "c1", "d1", "e1", "f1", "g1", "in-shm")})
    for path in folder.iterdir():
        os.utime(path, (1000, 1000))
    write({"../beyond/log": "far"})
    for name, target in {"out": folder.parent / "beyond/log", "dead": "/no/such/file"}.items():
        (folder / name).symlink_to(target)
    (folder / "quiet").symlink_to("/dev/null")
    steps = [
        'ls > quiet; cat "/$PWD/f1" /proc/self/cwd/g1 in-shm quiet c1',
        "cp -p a1 b1; cp -p a1 c1; mv d1 e1; cat b1 e1",
        "test -f out && ! test -e dead && stat -L -c %s out",
    ]
    assert site.run(f"eval {computed('; '.join(steps))}").stdout == "fffgggiiicccaaaddd3\n"
    assert [Path(name).read_text() for name in ("b1", "c1", "e1")] == ["aaa", "aaa", "ddd"]


@pytest.mark.on("local", "host")
def test_what_is_done_here_while_a_job_runs_is_kept(site, write, client):
    write({"notes": "old", "made/a": "old"})
    held = sqlite3.connect("runs.db")
    held.executescript("pragma journal_mode=wal; create table t (n); insert into t values (7)")
    gate = site.gate()
    query = "import sqlite3; print(*sqlite3.connect('runs.db').execute('select n from t'))"
    job_id = site.detach(
        f"test -e {computed('runs.db-wal')} && echo up; {gate.sh}; {python(site, query)}; "
        f"echo job > {computed('notes')}; rm -r {computed('made')}"
    )
    until_logged(client, job_id, "up\n")
    held.close()
    write({"notes": "edited", "made/b": "added"})
    gate.open()
    assert cli("attach", job_id).stdout == "up\n(7,)\n"
    texts = {str(path): path.read_text() for path in Path().rglob("[nab]*")}
    assert texts == {"notes": "edited", f"notes.job-{job_id}": "job\n", "made/b": "added"}


@pytest.mark.on("host")
def test_a_folder_that_a_job_made_read_only_is_removed(site, write):
    write({"data/a": "in"})
    script = 'cat data/a; chmod 555 data; [ "$JUPYTERLAB_JOBS_ATTEMPT" = 2 ]'
    assert site.run(script, "--retries", 1).stdout == "inin"
    until(lambda: not site.sh(f"find {shlex.quote(site.dir)}/jobs -perm 555 -name data || true"))


@pytest.mark.on("local")
def test_a_cell_sees_databases_and_tables_that_c_code_opens(site, kernel, folder):
    duckdb.sql("copy (select 5 as n) to 'sales.parquet'")
    kernel.run("""import duckdb, os
held = duckdb.connect("w.duckdb")
held.execute("create table t as select 1 n; checkpoint; insert into t values (2), (3)")
def name(backwards): return backwards[::-1]""")
    cell = """%%remote_job
with duckdb.connect(name("bdkcud.w")) as db:
    queries = ["select count(*) from t", f"from '{name('teuqrap.*')}'"]
    rows = tuple(db.sql(query).fetchall() for query in queries)
rows, sorted(os.listdir())"""
    assert kernel.value(cell).startswith("(([(3,)], [(5,)]), ['sales.parquet', 'w.duckdb'")
    assert kernel.value("held.sql('select count(*) from t').fetchall()") == "[(3,)]"
    assert not list(folder.glob("*job-*"))


@pytest.mark.on("local")
def test_a_journal_goes_wherever_its_database_does(site, write):
    write({"runs/notes": "", "kept/notes": "", ".jobsignore": "kept/*-wal"})
    names = ["runs/a.db", "kept/b.db", "c.db"]
    with ExitStack() as held:
        for name in names:
            held.enter_context(closing(sqlite3.connect(name))).executescript(
                "pragma journal_mode=wal; create table t (n); insert into t select zeroblob(2e6)"
            )
        query = (
            f"import sqlite3; print([len(sqlite3.connect(name).execute('select n from t')"
            f".fetchall()) for name in {names}])"
        )
        script = f"test -d runs -a -d kept && {python(site, query)}"
        assert site.run(script, "--input", "c.db").stdout == "[1, 1, 1]\n"


@pytest.mark.on("local")
def test_an_ignored_link_is_still_in_its_folder(site, write):
    write({"data/a": "", "../store/raw": "far", ".jobsignore": "link"})
    Path("data/link").symlink_to("../../store")
    assert site.run(f"ls data; cat {computed('data/link/raw')}").stdout == "a\nlink\nfar"


@pytest.mark.on("local")
def test_a_signal_never_makes_a_file_seem_absent(site, kernel, write):
    write({"ab": ""})
    cell = """%%remote_job
import os, signal
signal.signal(signal.SIGALRM, lambda *_: None); signal.setitimer(signal.ITIMER_REAL, 2e-4, 2e-4)
missed = sum(not os.path.exists("ba"[::-1]) for _ in range(3000))
signal.setitimer(signal.ITIMER_REAL, 0)
kept = os.stat
missed"""
    assert kernel.value(cell) == "0"
    assert kernel.value("kept is os.stat") == "True"


@pytest.mark.on("local")
def test_a_cell_does_not_attach_to_a_job_that_read_an_older_file(site, kernel, write, client):
    write({"ab": "1"})
    cell = f"%%remote_job --detach\nprint(open('ba'[::-1]).read())\n{site.gate().py}"
    first = kernel.run(cell).job_id
    until_logged(client, first, "1")
    assert kernel.run(cell).job_id == first
    write({"ab": "22"})
    assert kernel.run(cell).job_id != first


@pytest.mark.on("host")
@pytest.mark.own_service
def test_what_may_not_leave_is_named_and_stops_the_job(site, write, folder):
    secret = "aws_secret_access_key = wJalrXUtnFEMI7K7MDENGbPxRfiCY"
    write({"data/.aws/credentials": secret, "data/a": "fine", "data/raw.big": "", "x": "1"})
    write({".jobsignore": "*.big", "data/raw.big": "huge", "../beyond": "private"})
    assert site.run("ls -A data; cat data/a").stdout == ".aws\na\nraw.big\nfine"
    for name, cause in {
        "data/.aws/credentials": "it looks secret",
        "data/raw.big": ".jobsignore lists it",
        "../beyond": "outside the project",
    }.items():
        done = site.run(f"read x < {computed(name)}; echo went on", code=1)
        assert (done.stdout, cause in done.stderr) == ("", True)
        assert f"--input {name} " in done.stderr
    absolute = site.run(f"test -e {computed(f'{folder}/x')} || echo absent", code=1)
    assert (absolute.stdout, "Use the relative path x." in absolute.stderr) == ("", True)
    assert not {secret, "huge", "private"} & set(stored_there(site).splitlines())
    assert site.run("cat data/.aws/*", "--mount", "data/.aws/credentials=/dev/null").stdout == ""
    assert site.run("cat data/.aws/*", "--input", "data/.aws/credentials").stdout == secret


@pytest.mark.on("host")
def test_a_folder_too_large_to_list_in_detail_is_fetched_in_batches(site, write, client):
    write({f"many/{number}.txt": "x" for number in range(2500)})
    many = computed("many")
    assert site.run(f"test -e {many}/9.txt && cat {many}/* | wc -c").stdout == "2500\n"


@pytest.mark.on("host")
def test_a_script_in_a_large_folder_needs_no_link(site, write, client):
    write({f"{number}.jpg": "" for number in range(2001)})
    write({"train.py": "import csv; print('trained')"})
    gate, done = site.gate(), site.gate()
    job_id = site.detach(
        f"echo up; {gate.sh}; python3 train.py; touch {shlex.quote(str(done.path))}"
    )
    until_logged(client, job_id, "up\n")
    site.cluster.cut_link()
    try:
        gate.open()
        until(done.path.exists)
    finally:
        site.cluster.restore_link()
    assert cli("attach", job_id).stdout == "up\ntrained\n"


@pytest.mark.on("local")
def test_git_changes_the_index_here_only_if_the_job_stages_something(site, write):
    write({"a": "1", "long-name.txt": "2"})
    site.sh("git init -q; git add .")
    before = Path(".git/index").stat()
    assert site.run("git status --short").stdout == "A  a\nA  long-name.txt\n"
    assert Path(".git/index").stat().st_mtime_ns == before.st_mtime_ns
    site.run("git update-index --chmod=+x long-name.txt")
    assert site.sh("git ls-files --stage long-name.txt").startswith("100755")


@pytest.mark.on("host")
@pytest.mark.own_service
def test_a_restart_elsewhere_takes_the_checkpoints_and_no_secret(site, write, client):
    write({".env": "API_KEY=Zk3vQ8mW1xT7bN5r"})
    script = "ls -A out || { mkdir out; cp .env out; cp .env out/run.cfg; touch out/1.pt; false; }"
    first = site.detach(script, "--backend", "local")
    second = cli("restart", client.wait(first).id, "--backend", site.name).stdout.strip()
    assert cli("attach", second).stdout == "1.pt\n"
    assert "Zk3vQ8mW1xT7bN5r" not in stored_there(site)


@pytest.mark.on("ray", on_demand=["datasphere", "mlspace"])
def test_a_backend_that_cannot_fetch_knows_what_exists_and_names_it(site, write):
    write({"ckpt-3.bin": "weights", "../beyond": ""})
    name = computed("ckpt-3.bin")
    done = site.run(f"stat -c %s {name}; read x < {name}; echo from scratch", code=1)
    assert (done.stdout, "--input ckpt-3.bin " in done.stderr) == ("7\n", True)
    missed = site.run(f"test -e {computed('../beyond')} || true", code=None)
    assert (missed.returncode > 0, "--input ../beyond" in missed.stderr) == (True, True)


@pytest.mark.on("local", "host")
def test_ranks_see_what_exists_and_fail_on_what_they_cannot_have(site, write, folder):
    write({"model": "x" * (17 << 20), "log": "y" * (17 << 20), "old": "z" * (17 << 20)})
    model, log, old = map(computed, ("model", "log", "old"))
    first = '[ "$RANK" = 0 ] || exit 0'
    shown = site.run(f"{first}; stat -c %s {model}; echo new > {old}; cat {old}", *TEAM).stdout
    assert shown == f"[rank 0] {17 << 20}\n[rank 0] new\n"
    for script, name in (
        (f"head -c1 {model} || true", "model"),
        (f"echo more >> {log}", "log"),
        (f"mv {model} other", "model"),
    ):
        assert f"--input {name} " in site.run(f"{first}; {script}", *TEAM, code=1).stderr
    assert {path.name: set(path.read_text()) for path in folder.iterdir()} == {
        "model": {"x"},
        "log": {"y"},
        "old": set("new\n"),
    }


@pytest.mark.on("host")
def test_a_script_that_runs_sudo_may_gain_rights(site, write):
    flag = "grep NoNewPrivs /proc/self/status"
    write({"plain.sh": flag, "setup.sh": f"false && sudo true\n{flag}"})
    shown = [site.run(f"sh {script}").stdout.split()[1] for script in ("plain.sh", "setup.sh")]
    assert shown == ["1", "0"]


@pytest.mark.on("host")
@pytest.mark.parametrize("options", [(), TEAM], ids=["alone", "team"])
def test_a_purge_of_old_files_costs_nothing(site, write, client, options):
    write({"data/a": "kept", "data/b": "kept"})
    for name in ("data/a", "data/b"):
        os.utime(name, (1000, 1000))
    gate = site.gate()
    job_id = site.detach(f"echo up; {gate.sh}; cat data/a", *options)
    until_logged(client, job_id, "up\n")
    site.sh(f"find {shlex.quote(site.dir)}/jobs -type f -mtime +14 -delete")
    gate.open()
    assert "kept" in cli("attach", job_id).stdout
    assert [Path(name).read_text() for name in ("data/a", "data/b")] == ["kept", "kept"]


@pytest.mark.on("local")
def test_a_dead_runner_returns_no_stub_as_a_result(site, write, client, home):
    write({"a": "kept", "b": "read"})
    job_id = site.detach(f"ls; cat {computed('b')}; echo made > c; echo up; {site.gate().sh}")
    until_logged(client, job_id, "up\n")
    os.kill(
        int(until(lambda: home.job(job_id).started.read_text().split('"pid": ')[1].split(",")[0])),
        9,
    )
    assert cli_json("get", client.wait(job_id).id)["reason"] == "lost"
    cli("download-files", job_id)
    assert {path.name: path.read_text() for path in Path().iterdir()} == {
        "a": "kept",
        "b": "read",
        "c": "made\n",
    }


TRAINING = """
n=$(ls out 2>/dev/null | sed s/checkpoint-// | sort -n | tail -1); n=$((${n:-0} + 1))
mkdir -p out/checkpoint-$n; echo $n > out/checkpoint-$n/w; rm -rf out/checkpoint-$((n - 1))
echo step $n after $(cat last.ckpt); echo $n > last.ckpt; echo row >> data.csv
"""


@pytest.mark.on("local", "host", on_demand=["slurm", "ray"])
def test_retries_and_restarts_go_on_from_the_last_checkpoint(site, write, client, folder):
    write({"data.csv": "head\n", "last.ckpt": "0"})
    gate = site.gate()
    first = site.detach(
        f"{TRAINING} [ $n != 1 ] && {{ [ $n != 2 ] || {gate.sh}; }}", "--retries", 1
    )
    until_logged(client, first, "step 2 after 1")
    cli("kill", first)
    cli("download-files", client.wait(first).id)
    second = cli("restart", first).stdout.strip()
    assert cli("attach", second).stdout == "step 3 after 2\n"
    assert sorted(
        str(path.relative_to(folder))
        for path in folder.rglob("*")
        if path.is_file() and "job-" not in path.name
    ) == ["data.csv", "last.ckpt", "out/checkpoint-3/w"]
    assert (Path("last.ckpt").read_text(), Path("data.csv").read_text()) == ("3\n", "head\nrow\n")


@pytest.mark.on("local")
def test_a_retry_gets_no_journal_of_a_database_that_starts_afresh(site):
    with closing(sqlite3.connect("runs.db")) as database:
        database.executescript("pragma journal_mode=wal; create table t (n)")
    code = """import os, sqlite3
db = sqlite3.connect('runs.db'); db.executescript('insert into t values (1)')
print(*db.execute('select count(*) from t'), flush=True)
os._exit(os.environ['JUPYTERLAB_JOBS_ATTEMPT'] == '1')"""
    Path("add.py").write_text(code)
    assert site.run(f"{sys.executable} add.py", "--retries", 1).stdout == "(1,)\n(1,)\n"
    with closing(sqlite3.connect("runs.db")) as database:
        assert database.execute("select n from t").fetchall() == [(1,)]


@pytest.mark.on("local")
def test_a_job_fetches_from_a_folder_that_was_renamed(site, write, folder, client):
    write({"ab": "found"})
    gate = Gate(folder.with_name("renamed"))
    job_id = site.detach(f"echo up; {gate.sh}; cat {computed('ab')}")
    until_logged(client, job_id, "up\n")
    folder.rename(gate.path)
    assert cli("attach", job_id).stdout == "up\nfound"


@pytest.mark.on("host")
def test_what_stays_here_follows_a_folder_that_a_remote_job_moved(site, write):
    write({"proj/a": "sent", "proj/.git/HEAD": "stays"})
    site.run("mv proj proj2")
    assert sorted(map(str, Path().rglob("*"))) == [
        "proj2",
        "proj2/.git",
        "proj2/.git/HEAD",
        "proj2/a",
    ]
