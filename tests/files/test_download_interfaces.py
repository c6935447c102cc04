"""Downloads and their undoing, through kernels, the command line and the Python API."""

import signal

import pytest
from download_support import texts
from support import cli, is_running, until

from jupyterlab_jobs import Client, JobsWarning

pytestmark = pytest.mark.usefixtures("home")

DIE_HALFWAY = f"""import itertools, os, sys
renames = itertools.count()
def die(event, arguments):
    if event == "os.rename" and "/parts/" in str(arguments[1]) and next(renames) == 20:
        os.kill(os.getpid(), {signal.SIGKILL.value})
sys.addaudithook(die)
os.getpid()"""


def test_a_cell_that_is_run_again_after_its_kernel_died_appends_once(kernel, write, folder):
    write(names := {f"parts/{number}": "0" for number in range(50)})
    cell = """%%remote_job
import os
for name in os.listdir("parts"):
    with open(f"parts/{name}", "a") as file:
        file.write("1")"""
    pid = int(kernel.value(DIE_HALFWAY))
    kernel.start(cell)
    until(lambda: not is_running(pid))
    assert {(folder / name).read_text() for name in names} == {"0", "01"}
    kernel.restart()
    assert "rolled back" in kernel.run(cell).stderr
    assert texts(folder) == dict.fromkeys(names, "01")
    assert [path.name for path in (*folder.iterdir(), *folder.glob("parts/.*"))] == ["parts"]
    assert "parts/0" in kernel.run("%job undo").stdout
    assert texts(folder) == names


def test_a_waiting_cell_keeps_open_files_valid_and_follows_its_renamed_folder(kernel, folder, gate):
    kernel.run("""import sqlite3
log = open("log.txt", "a", buffering=1); log.write("1\\n")
held = sqlite3.connect("a.db")
held.executescript("pragma journal_mode=wal; create table t (n); insert into t values (1)")""")
    shown = kernel.run("""%%remote_job --no-return
with open("log.txt", "a") as f: f.write("2\\n")
db = sqlite3.connect("a.db"); db.executescript("insert into t values (2)")
print(db.execute("select * from t").fetchall()); db.close()""")
    assert (shown.stdout, shown.stderr) == ("[(1,), (2,)]\n", "")
    assert kernel.value("log.write('3\\n'); held.execute('select * from t').fetchall()") == (
        "[(1,), (2,)]"
    )
    assert (folder / "log.txt").read_text() == "1\n2\n3\n"

    kernel.start(f"%%remote_job\nprint('up')\n{gate.py}\nopen('out', 'w').close()")
    kernel.read(lambda shown: "up" in shown.stdout)
    renamed = folder.rename(folder.with_name("renamed"))
    gate.open()
    assert str(renamed) in kernel.read().stderr
    assert ((renamed / "out").exists(), folder.exists()) == (True, False)


def test_a_deletion_happens_once_and_the_cli_and_the_api_undo_it(write, folder):
    write(files := {"a.txt": "precious"})
    done = cli("run", "--", "rm", "a.txt")
    (job,) = Client().list()
    assert f"deleted a.txt. `jupyter jobs undo {job.id}`" in done.stderr
    assert "a.txt" in cli("undo", job.id).stderr
    cli("attach", job.id)
    assert texts(folder) == files
    with pytest.warns(JobsWarning, match="deleted a.txt"):
        job.download()
    assert texts(folder) == {}
    assert job.undo() == [folder / "a.txt"]
    assert texts(folder) == files


@pytest.mark.on_demand
def test_an_open_optuna_study_gets_the_jobs_trials(kernel):
    pytest.importorskip("optuna")
    kernel.run("""import optuna
study = optuna.create_study(storage="sqlite:///o.db", study_name="s")
def objective(trial): return trial.suggest_float("x", 0, 1)
study.optimize(objective, 3)""")
    kernel.run("""%%remote_job --no-return --input o.db
optuna.load_study(storage="sqlite:///o.db", study_name="s").optimize(objective, 4)""")
    assert kernel.value("study.optimize(objective, 1); len(study.trials)") == "8"
