"""What becomes of each file that a job wrote, and how that is undone."""

import json
import os
import sqlite3
import subprocess
import sys
import zipfile
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

import pytest
from returning_support import Bench, snapshot, texts
from support import Running

from jupyterlab_jobs.blobs.trees import Entry, Kind, put_tree, read_tree
from jupyterlab_jobs.model.errors import StorageError

WAL = "pragma journal_mode=wal; create table t (n); insert into t values (1);"


@pytest.fixture
def bench(tmp_path, folder):
    return Bench(tmp_path)


@contextmanager
def other_process(first, last):
    """Runs `first` before the block, and `last` after it."""
    code = f"{first}\nprint(flush=True); input()\n{last}"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with Running([sys.executable, "-c", code], **pipes) as process:
        process.stdout.readline()
        yield
        process.communicate(b"\n")
    assert process.returncode == 0


def python(code):
    return f"{sys.executable} - <<'END'\n{code}\nEND"


def in_sqlite(script, end="db.close()"):
    return python(
        f"import os, sqlite3\ndb = sqlite3.connect('a.db')\ndb.executescript({script!r})\n{end}"
    )


def rows(path="a.db"):
    with closing(sqlite3.connect(path)) as database:
        return [n for (n,) in database.execute("select n from t")]


def found_unsent(bench, job):
    """As if the job had found its files here, which are then known by size and time alone."""
    sent, changed = (read_tree(bench.blobs, ref) for ref in (job.spec.files, job.results.files))
    seen = {name: replace(entry, ref="") for name, entry in sent.items() if name in changed}
    job.spec = replace(job.spec, files=None)
    job.results = replace(job.results, seen=put_tree(bench.blobs, seen))
    return job


def test_a_deletion_is_named_made_once_and_undone(bench, write, folder):
    write({"a.txt": "precious", "b.txt": "old"})
    job = bench.run("rm a.txt; echo new > b.txt; echo c > c.txt").bring()
    assert f"deleted a.txt. `jupyter jobs undo {job.id}`" in bench.heard()
    assert texts(folder) == {"b.txt": "new\n", "c.txt": "c\n"}
    write({"a.txt": "precious"})
    (folder / "c.txt").unlink()
    job.bring()
    assert texts(folder) == {"a.txt": "precious", "b.txt": "new\n"}
    job.bring(again=True, force=True)
    assert texts(folder) == {"a.txt": "precious", "b.txt": "new\n", "c.txt": "c\n"}
    job.undo()
    job.bring()
    assert texts(folder) == {"a.txt": "precious", "b.txt": "old"}
    assert job.undo() == []
    job.bring(again=True)
    assert texts(folder) == {"b.txt": "new\n", "c.txt": "c\n"}


def test_undo_spares_later_work(bench, write, folder):
    write({"a.txt": "old", "gone": "old"})
    job = bench.run("echo job > a.txt; rm gone; mkdir out; echo job > out/x; touch out/y").bring()
    write(later := {"a.txt": "later", "gone": "later", "out/x": "later"})
    job.undo()
    earlier = {f"a.before-job-{job.id}.txt": "old", f"gone.before-job-{job.id}": "old"}
    assert texts(folder) == later | earlier
    assert "out/x" in bench.heard()


def test_a_file_changed_on_both_sides_stays_until_forced_and_that_is_undone(bench, write, folder):
    write({"notes.txt": "base", "gone.txt": "base"})
    job = bench.run("echo job > notes.txt; echo job > fresh.txt; rm gone.txt")
    write(mine := dict.fromkeys(("notes.txt", "fresh.txt", "gone.txt"), "mine"))
    beside = dict.fromkeys((f"notes.job-{job.id}.txt", f"fresh.job-{job.id}.txt"), "job\n")
    for _ in range(2):
        job.bring(again=True)
        assert "changed both here and in the job" in bench.heard()
        assert texts(folder) == mine | beside
    job.bring(force=True)
    assert texts(folder) == mine | beside | {"notes.txt": "job\n", "fresh.txt": "job\n"}
    job.undo()
    assert texts(folder) == mine


def test_only_a_file_that_the_job_saw_or_declared_is_displaced(bench, write, folder):
    write({"unseen": "years", "out/model": "old", "blocked": "file", "found": "old", "gone": "old"})
    os.utime(folder / "out/model", (1, 1))
    script = "mkdir blocked; for f in unseen out/model blocked/x found; do printf job > $f; done"
    job = bench.run(f"{script}; rm gone", unseen=["unseen", "out", "blocked"], outputs=["out/"])
    before = snapshot(folder)
    found_unsent(bench, job).bring()
    assert texts(folder) == {
        "unseen": "years",
        "blocked": "file",
        **dict.fromkeys((f"unseen.job-{job.id}", f"blocked.job-{job.id}/x"), "job"),
        **dict.fromkeys(("out/model", "found"), "job"),
    }
    job.undo()
    assert snapshot(folder) == before


def test_a_restart_replaces_what_its_parent_brought(bench, write, folder):
    write({"last.ckpt": "0"})
    parent, child = bench.run("printf 1 > last.ckpt"), bench.run("printf 2 > last.ckpt")
    child.spec = replace(child.spec, carried=parent.results.files)
    parent.bring()
    child.bring()
    assert texts(folder) == {"last.ckpt": "2"}


def test_a_failed_jobs_cut_off_file_goes_beside_and_its_checkpoints_come_home(bench, write, folder):
    write({"data.csv": "row\n" * 40, "state.json": '{"loss": 0.123456}', "log": "1"})
    with zipfile.ZipFile(folder / "last.pt", "w") as old:
        old.writestr("weights", "longer")
    code = """import os, zipfile
with zipfile.ZipFile("last.pt", "w") as new: new.writestr("weights", "new")
os.mkdir("step-9")
for name, text in {"data.csv": "row\\n" * 36, "state.json": '{"loss": 0.1}', "log": "12",
                   "step-9/w": "9"}.items():
    open(name, "w").write(text)
os._exit(1)"""
    job = bench.run(python(code)).bring()
    assert (folder / "data.csv").read_text() == "row\n" * 40
    assert (folder / f"data.job-{job.id}.csv").read_text() == "row\n" * 36
    assert json.loads((folder / "state.json").read_text()) == {"loss": 0.1}
    assert zipfile.Path(folder / "last.pt", "weights").read_text() == "new"
    assert (folder / "step-9/w").read_text() == "9"
    assert "replaced last.pt, log, state.json. `jupyter jobs undo" in bench.heard()


def test_nothing_is_deleted_while_a_file_cannot_be_written(bench, write, folder):
    write({"m.txt": "only copy"})
    job = bench.run("mv m.txt n.txt; echo + >> n.txt; echo sound > other")
    chunk = bench.blobs.path(read_tree(bench.blobs, job.results.files)[f"{folder}/n.txt"].ref)
    chunk.write_text("damaged")
    with pytest.raises(StorageError, match=r"n\.txt: Stored data is damaged"):
        job.bring()
    assert texts(folder) == {"m.txt": "only copy", "other": "sound\n"}
    bench.blobs.put(b"only copy+\n")
    job.bring()
    assert texts(folder) == {"n.txt": "only copy+\n", "other": "sound\n"}


def test_a_deleted_file_is_kept_whole_though_its_stored_copy_was_damaged(bench, write, folder):
    write({"a": "sound"})
    job = bench.run("rm a")
    bench.blobs.path(bench.blobs.put(b"sound")).write_text("wrong")
    job.bring().undo()
    assert texts(folder) == {"a": "sound"}


@pytest.mark.parametrize("renamed", ["project/notebooks", "project"])
@pytest.mark.parametrize("is_inside", [True, False])
def test_files_follow_a_renamed_folder(bench, write, folder, tmp_path, renamed, is_inside):
    write({"a": "old"})
    job = bench.run("echo new > a")
    os.chdir(folder if is_inside else tmp_path)
    (tmp_path / renamed).rename(tmp_path / f"{renamed}2")
    job.bring()
    assert not (tmp_path / renamed).exists()
    assert list(texts(tmp_path / f"{renamed}2").values()) == ["new\n"]
    (tmp_path / f"{renamed}2").rename(tmp_path / f"{renamed}3")
    job.undo()
    assert list(texts(tmp_path / f"{renamed}3").values()) == ["old"]


def test_a_folder_that_is_gone_is_not_made_again(bench, folder):
    job = bench.run("touch a")
    folder.rmdir()
    with pytest.raises(StorageError, match="is gone"):
        job.bring()
    assert not folder.exists()


def test_hard_links_follow_a_file_that_was_written_into(bench, write, folder):
    write({"a": "1", "edited": "1", "shared": "1"})
    for name, link in (("a", "b"), ("edited", "backup"), ("shared", "../far")):
        os.link(name, link)
    job = bench.run("printf 2 >> a; printf 2 >> shared; sed -i s/1/2/ edited")
    job.bring()
    assert texts(folder) == {"a": "12", "b": "12", "edited": "2", "backup": "1", "shared": "12"}
    assert (folder / "a").samefile("b")
    assert "hard links, which keep the old content: shared." in bench.heard()
    job.undo()
    assert set(texts(folder).values()) == {"1"}
    assert (folder / "a").samefile("b")
    job = bench.run("mkdir new; mv a new/c").bring()
    assert ((folder / "new/c").samefile("b"), (folder / "a").exists()) == (True, False)
    job.undo()
    assert ((folder / "a").samefile("b"), (folder / "new").exists()) == (True, False)


def test_a_moved_folder_takes_along_what_the_job_never_saw(bench, write, folder):
    files = {"proj/a.py": "a", "proj/.git/HEAD": "h", "proj/sub/b": "b", "proj/sub/.env": "e"}
    write(kept := {"junk/.git/HEAD": "j"})
    write({**files, "junk/c": "c"})
    job = bench.run("mkdir old; mv proj old/proj2; rm -r junk", unseen=[".git", ".env"]).bring()
    assert texts(folder) == kept | {f"old/proj2{name[4:]}": text for name, text in files.items()}
    assert not (folder / "proj").exists()
    assert "never saw: junk." in bench.heard()
    job.undo()
    assert texts(folder) == {**kept, **files, "junk/c": "c"}


def test_nothing_is_written_through_a_link_that_the_job_made(bench, folder, tmp_path):
    job = bench.run(f"ln -s {tmp_path} out")
    changes = read_tree(bench.blobs, job.results.files)
    changes[f"{folder}/out/x"] = Entry(Kind.FILE, bench.blobs.put(b"x"), 1, 0o644)
    job.results = replace(job.results, files=put_tree(bench.blobs, changes))
    with pytest.raises(StorageError, match="behind a link"):
        job.bring()
    assert not (tmp_path / "x").exists()


def test_a_log_keeps_its_later_lines_whoever_holds_it(bench, folder):
    held = "logs = [open(name, 'a', buffering=1) for name in ('theirs', 'doomed')]"
    with (
        other_process(held, "for log in logs: log.write('later')"),
        (folder / "ours").open("a", buffering=1) as ours,
    ):
        job = bench.run("echo job | tee ours theirs; rm doomed").bring()
        ours.write("later")
    assert texts(folder) == {
        "ours": "job\nlater",
        f"theirs.job-{job.id}": "job\n",
        **dict.fromkeys(("theirs", "doomed"), "later"),
    }


@pytest.mark.parametrize("was_sent", [True, False])
def test_a_database_that_another_process_holds_loses_no_commit(bench, folder, was_sent):
    def run(script):
        job = bench.run(script)
        return job if was_sent else found_unsent(bench, job)

    held = f"import sqlite3; db = sqlite3.connect('a.db'); db.executescript({WAL!r})"
    with other_process(held, "db.execute('insert into t values (100)'); db.commit()"):
        before = snapshot(folder).keys(), (folder / "a.db-wal").read_bytes()
        for end in ("db.close()", "os._exit(0)"):
            run(in_sqlite("select * from t", end)).bring()
        assert (snapshot(folder).keys(), (folder / "a.db-wal").read_bytes()) == before
        assert bench.heard() == ""
        run(in_sqlite("insert into t values (2)")).bring()
        killed = run(in_sqlite("insert into t values (3)", "os._exit(1)")).bring()
        assert rows() == [1, 2, 3]
        killed.undo()
    assert rows() == [1, 2, 100]
    assert os.listdir() == ["a.db"]  # noqa: PTH208


@pytest.mark.parametrize("mode", ["wal", "delete"])
def test_a_connection_here_sees_the_jobs_rows_unless_both_wrote(bench, folder, mode):
    subprocess.run(in_sqlite(WAL.replace("wal", mode)), shell=True, check=True)
    reader, first, second = (
        bench.run(in_sqlite(script))
        for script in ("select * from t", "insert into t values (2)", "insert into t values (3)")
    )
    with closing(sqlite3.connect("a.db")) as held:
        held.execute("insert into t values (7)")
        first.bring()
        assert "has these open" in bench.heard()
        held.rollback()
        first.bring(again=True)
        held.executescript("insert into t values (4)")
        reader.bring()
        second.bring()
        assert [n for (n,) in held.execute("select n from t")] == [1, 2, 4]
    assert rows(f"a.job-{second.id}.db") == [1, 3]
    assert not list(folder.glob(f"*{reader.id}*"))


@pytest.mark.parametrize("end", ["db.close()", "os._exit(1)"])
def test_a_journal_never_meets_another_version_of_its_database(bench, tmp_path, end):
    bench.shell(in_sqlite(WAL, "os._exit(0)"))
    job = bench.run(
        in_sqlite("insert into t values (2); pragma wal_checkpoint; insert into t values (3)", end)
    )
    job.bring(into=tmp_path / "copy").bring(into=tmp_path / "one", only="a.db")
    assert rows(tmp_path / "copy/a.db") == rows(tmp_path / "one/a.db") == [1, 2, 3]
    for how in ({}, {"again": True}, {"force": True}):
        job.bring(**how)
        assert rows() == [1, 2, 3]
    job.undo()
    assert (rows(), os.listdir()) == ([1], ["a.db"])  # noqa: PTH208


def test_reading_an_open_database_here_leaves_its_lock(bench):
    with closing(sqlite3.connect("a.db")) as held:
        held.executescript(WAL)
        bench.run(in_sqlite("insert into t values (2)")).bring()
        bench.shell(in_sqlite("select * from t"))  # The last to close would remove the log.
        assert Path("a.db-wal").exists()


def test_a_database_that_the_job_never_saw_is_not_emptied(bench):
    subprocess.run(in_sqlite(WAL, "os._exit(0)"), shell=True, check=True)
    job = bench.run(
        in_sqlite("create table t (n)"), unseen=["a.db", "a.db-wal", "a.db-shm"]
    ).bring()
    assert (rows(), rows(f"a.job-{job.id}.db")) == ([1], [])


def test_duckdb_and_its_log_are_one(bench, folder):
    import duckdb

    def job(sql):
        return bench.run(
            python(f"import duckdb; duckdb.connect('w.duckdb').execute({sql!r}).close()")
        )

    def count():
        with duckdb.connect("w.duckdb") as database:
            return database.execute("select count(*) from t").fetchone()[0]

    with duckdb.connect("w.duckdb") as held:
        held.execute("create table t (n int); insert into t values (1); checkpoint")
        held.execute("insert into t values (2), (3)")
        before = snapshot(folder)
        job("select * from t; checkpoint").bring()
        assert (snapshot(folder), bench.heard()) == (before, "")
        writer = job("insert into t values (4)").bring()
        assert "has these open" in bench.heard()
    assert count() == 3
    writer.bring(again=True)
    assert count() == 4
    writer.undo()
    assert (count(), os.listdir()) == (3, ["w.duckdb"])  # noqa: PTH208


def test_bytecode_does_not_keep_a_package_that_the_job_deleted(bench):
    bench.shell("mkdir -p pkg/__pycache__; echo a > pkg/m.py; echo b > pkg/__pycache__/m.pyc")
    before = snapshot(bench.folder)
    job = bench.run("rm -r pkg", unseen=["__pycache__"]).bring()
    assert snapshot(bench.folder) == {}
    job.undo()
    assert snapshot(bench.folder) == before


def test_a_copy_of_the_results_has_the_database_whose_journal_the_job_wrote(bench):
    bench.shell(in_sqlite(WAL))
    job = bench.run(in_sqlite("insert into t values (2)", end="os._exit(0)"))
    job.bring(into=bench.top / "trial")
    assert (rows(bench.top / "trial/a.db"), rows()) == ([1, 2], [1])
