"""What a download does with each file that a job wrote, and how it is undone."""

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
from download_support import Project, snapshot, texts
from support import Running

from jupyterlab_jobs.blobs.trees import Entry, Kind, put_tree, read_tree
from jupyterlab_jobs.model.errors import StorageError

WAL = "pragma journal_mode=wal; create table t (n); insert into t values (1);"


@pytest.fixture
def project(tmp_path, folder):
    return Project(tmp_path)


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


def as_if_read_in_place(project, job):
    """Pretend that the job read its files in place, so that only size and time are known."""
    sent, changed = (read_tree(project.blobs, ref) for ref in (job.spec.files, job.results.files))
    seen = {name: replace(entry, ref="") for name, entry in sent.items() if name in changed}
    job.spec = replace(job.spec, files=None)
    job.results = replace(job.results, seen=put_tree(project.blobs, seen))
    return job


def test_a_deletion_is_named_made_once_and_undone(project, write, folder):
    write({"a.txt": "precious", "b.txt": "old"})
    job = project.run("rm a.txt; echo new > b.txt; echo c > c.txt").download()
    assert f"deleted a.txt. `jupyter jobs undo {job.id}`" in project.take_notices()
    assert texts(folder) == {"b.txt": "new\n", "c.txt": "c\n"}
    write({"a.txt": "precious"})
    (folder / "c.txt").unlink()
    job.download()
    assert texts(folder) == {"a.txt": "precious", "b.txt": "new\n"}
    job.download(again=True, force=True)
    assert texts(folder) == {"a.txt": "precious", "b.txt": "new\n", "c.txt": "c\n"}
    job.undo()
    job.download()
    assert texts(folder) == {"a.txt": "precious", "b.txt": "old"}
    assert job.undo() == []
    job.download(again=True)
    assert texts(folder) == {"b.txt": "new\n", "c.txt": "c\n"}


def test_undo_spares_later_work(project, write, folder):
    write({"a.txt": "old", "gone": "old"})
    job = project.run(
        "echo job > a.txt; rm gone; mkdir out; echo job > out/x; touch out/y"
    ).download()
    write(later := {"a.txt": "later", "gone": "later", "out/x": "later"})
    job.undo()
    earlier = {f"a.before-job-{job.id}.txt": "old", f"gone.before-job-{job.id}": "old"}
    assert texts(folder) == later | earlier
    assert "out/x" in project.take_notices()


def test_a_file_changed_on_both_sides_stays_until_forced_and_that_is_undone(project, write, folder):
    write({"notes.txt": "base", "gone.txt": "base"})
    job = project.run("echo job > notes.txt; echo job > fresh.txt; rm gone.txt")
    write(mine := dict.fromkeys(("notes.txt", "fresh.txt", "gone.txt"), "mine"))
    beside = dict.fromkeys((f"notes.job-{job.id}.txt", f"fresh.job-{job.id}.txt"), "job\n")
    for _ in range(2):
        job.download(again=True)
        assert "changed both here and in the job" in project.take_notices()
        assert texts(folder) == mine | beside
    job.download(force=True)
    assert texts(folder) == mine | beside | {"notes.txt": "job\n", "fresh.txt": "job\n"}
    job.undo()
    assert texts(folder) == mine


def test_only_a_file_that_the_job_saw_or_declared_is_replaced(project, write, folder):
    write({"unseen": "years", "out/model": "old", "blocked": "file", "found": "old", "gone": "old"})
    os.utime(folder / "out/model", (1, 1))
    script = "mkdir blocked; for f in unseen out/model blocked/x found; do printf job > $f; done"
    job = project.run(f"{script}; rm gone", unseen=["unseen", "out", "blocked"], outputs=["out/"])
    before = snapshot(folder)
    as_if_read_in_place(project, job).download()
    assert texts(folder) == {
        "unseen": "years",
        "blocked": "file",
        **dict.fromkeys((f"unseen.job-{job.id}", f"blocked.job-{job.id}/x"), "job"),
        **dict.fromkeys(("out/model", "found"), "job"),
    }
    job.undo()
    assert snapshot(folder) == before


def test_a_restart_replaces_the_files_of_its_parent(project, write, folder):
    write({"last.ckpt": "0"})
    parent, child = project.run("printf 1 > last.ckpt"), project.run("printf 2 > last.ckpt")
    child.spec = replace(child.spec, carried=parent.results.files)
    parent.download()
    child.download()
    assert texts(folder) == {"last.ckpt": "2"}


def test_a_failed_job_replaces_complete_files_but_not_truncated_ones(project, write, folder):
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
    job = project.run(python(code)).download()
    assert (folder / "data.csv").read_text() == "row\n" * 40
    assert (folder / f"data.job-{job.id}.csv").read_text() == "row\n" * 36
    assert json.loads((folder / "state.json").read_text()) == {"loss": 0.1}
    assert zipfile.Path(folder / "last.pt", "weights").read_text() == "new"
    assert (folder / "step-9/w").read_text() == "9"
    assert "replaced last.pt, log, state.json. `jupyter jobs undo" in project.take_notices()


def test_nothing_is_deleted_while_a_file_cannot_be_written(project, write, folder):
    write({"m.txt": "only copy"})
    job = project.run("mv m.txt n.txt; echo + >> n.txt; echo sound > other")
    chunk = project.blobs.path(read_tree(project.blobs, job.results.files)[f"{folder}/n.txt"].ref)
    chunk.write_text("damaged")
    with pytest.raises(StorageError, match=r"n\.txt: Stored data is damaged"):
        job.download()
    assert texts(folder) == {"m.txt": "only copy", "other": "sound\n"}
    project.blobs.put(b"only copy+\n")
    job.download()
    assert texts(folder) == {"n.txt": "only copy+\n", "other": "sound\n"}


def test_a_deleted_file_is_kept_whole_though_its_stored_copy_was_damaged(project, write, folder):
    write({"a": "sound"})
    job = project.run("rm a")
    project.blobs.path(project.blobs.put(b"sound")).write_text("wrong")
    job.download().undo()
    assert texts(folder) == {"a": "sound"}


@pytest.mark.parametrize("renamed", ["project/notebooks", "project"])
@pytest.mark.parametrize("is_inside", [True, False])
def test_files_follow_a_renamed_folder(project, write, folder, tmp_path, renamed, is_inside):
    write({"a": "old"})
    job = project.run("echo new > a")
    os.chdir(folder if is_inside else tmp_path)
    (tmp_path / renamed).rename(tmp_path / f"{renamed}2")
    job.download()
    assert not (tmp_path / renamed).exists()
    assert list(texts(tmp_path / f"{renamed}2").values()) == ["new\n"]
    (tmp_path / f"{renamed}2").rename(tmp_path / f"{renamed}3")
    job.undo()
    assert list(texts(tmp_path / f"{renamed}3").values()) == ["old"]


def test_a_folder_that_is_gone_is_not_made_again(project, folder):
    job = project.run("touch a")
    folder.rmdir()
    with pytest.raises(StorageError, match="is gone"):
        job.download()
    assert not folder.exists()


def test_hard_links_follow_a_file_that_was_written_into(project, write, folder):
    write({"a": "1", "edited": "1", "shared": "1"})
    for name, link in (("a", "b"), ("edited", "backup"), ("shared", "../far")):
        os.link(name, link)
    job = project.run("printf 2 >> a; printf 2 >> shared; sed -i s/1/2/ edited")
    job.download()
    assert texts(folder) == {"a": "12", "b": "12", "edited": "2", "backup": "1", "shared": "12"}
    assert (folder / "a").samefile("b")
    assert "hard links, which keep the old content: shared." in project.take_notices()
    job.undo()
    assert set(texts(folder).values()) == {"1"}
    assert (folder / "a").samefile("b")
    job = project.run("mkdir new; mv a new/c").download()
    assert ((folder / "new/c").samefile("b"), (folder / "a").exists()) == (True, False)
    job.undo()
    assert ((folder / "a").samefile("b"), (folder / "new").exists()) == (True, False)


def test_a_moved_folder_takes_along_what_the_job_never_saw(project, write, folder):
    files = {"proj/a.py": "a", "proj/.git/HEAD": "h", "proj/sub/b": "b", "proj/sub/.env": "e"}
    write(kept := {"junk/.git/HEAD": "j"})
    write({**files, "junk/c": "c"})
    job = project.run(
        "mkdir old; mv proj old/proj2; rm -r junk", unseen=[".git", ".env"]
    ).download()
    assert texts(folder) == kept | {f"old/proj2{name[4:]}": text for name, text in files.items()}
    assert not (folder / "proj").exists()
    assert "never saw: junk." in project.take_notices()
    job.undo()
    assert texts(folder) == {**kept, **files, "junk/c": "c"}


def test_nothing_is_written_through_a_link_that_the_job_made(project, folder, tmp_path):
    job = project.run(f"ln -s {tmp_path} out")
    changes = read_tree(project.blobs, job.results.files)
    changes[f"{folder}/out/x"] = Entry(Kind.FILE, project.blobs.put(b"x"), 1, 0o644)
    job.results = replace(job.results, files=put_tree(project.blobs, changes))
    with pytest.raises(StorageError, match="behind a link"):
        job.download()
    assert not (tmp_path / "x").exists()


def test_a_log_keeps_its_later_lines_whoever_holds_it(project, folder):
    held = "logs = [open(name, 'a', buffering=1) for name in ('theirs', 'doomed')]"
    with (
        other_process(held, "for log in logs: log.write('later')"),
        (folder / "ours").open("a", buffering=1) as ours,
    ):
        job = project.run("echo job | tee ours theirs; rm doomed").download()
        ours.write("later")
    assert texts(folder) == {
        "ours": "job\nlater",
        f"theirs.job-{job.id}": "job\n",
        **dict.fromkeys(("theirs", "doomed"), "later"),
    }


@pytest.mark.parametrize("was_sent", [True, False])
def test_a_database_that_another_process_holds_loses_no_commit(project, folder, was_sent):
    def run(script):
        job = project.run(script)
        return job if was_sent else as_if_read_in_place(project, job)

    held = f"import sqlite3; db = sqlite3.connect('a.db'); db.executescript({WAL!r})"
    with other_process(held, "db.execute('insert into t values (100)'); db.commit()"):
        before = snapshot(folder).keys(), (folder / "a.db-wal").read_bytes()
        for end in ("db.close()", "os._exit(0)"):
            run(in_sqlite("select * from t", end)).download()
        assert (snapshot(folder).keys(), (folder / "a.db-wal").read_bytes()) == before
        assert project.take_notices() == ""
        run(in_sqlite("insert into t values (2)")).download()
        killed = run(in_sqlite("insert into t values (3)", "os._exit(1)")).download()
        assert rows() == [1, 2, 3]
        killed.undo()
    assert rows() == [1, 2, 100]
    assert os.listdir() == ["a.db"]  # noqa: PTH208


@pytest.mark.parametrize("mode", ["wal", "delete"])
def test_a_connection_here_sees_the_jobs_rows_unless_both_wrote(project, folder, mode):
    subprocess.run(in_sqlite(WAL.replace("wal", mode)), shell=True, check=True)
    reader, first, second = (
        project.run(in_sqlite(script))
        for script in ("select * from t", "insert into t values (2)", "insert into t values (3)")
    )
    with closing(sqlite3.connect("a.db")) as held:
        held.execute("insert into t values (7)")
        first.download()
        assert "has these open" in project.take_notices()
        held.rollback()
        first.download(again=True)
        held.executescript("insert into t values (4)")
        reader.download()
        second.download()
        assert [n for (n,) in held.execute("select n from t")] == [1, 2, 4]
    assert rows(f"a.job-{second.id}.db") == [1, 3]
    assert not list(folder.glob(f"*{reader.id}*"))


@pytest.mark.parametrize("end", ["db.close()", "os._exit(1)"])
def test_a_journal_is_never_paired_with_another_version_of_its_database(project, tmp_path, end):
    project.shell(in_sqlite(WAL, "os._exit(0)"))
    job = project.run(
        in_sqlite("insert into t values (2); pragma wal_checkpoint; insert into t values (3)", end)
    )
    job.download(into=tmp_path / "copy").download(into=tmp_path / "one", only="a.db")
    assert rows(tmp_path / "copy/a.db") == rows(tmp_path / "one/a.db") == [1, 2, 3]
    for options in ({}, {"again": True}, {"force": True}):
        job.download(**options)
        assert rows() == [1, 2, 3]
    job.undo()
    assert (rows(), os.listdir()) == ([1], ["a.db"])  # noqa: PTH208


def test_reading_an_open_database_here_leaves_its_lock(project):
    with closing(sqlite3.connect("a.db")) as held:
        held.executescript(WAL)
        project.run(in_sqlite("insert into t values (2)")).download()
        project.shell(in_sqlite("select * from t"))  # The last to close would remove the log.
        assert Path("a.db-wal").exists()


def test_a_database_that_the_job_never_saw_is_not_emptied(project):
    subprocess.run(in_sqlite(WAL, "os._exit(0)"), shell=True, check=True)
    job = project.run(
        in_sqlite("create table t (n)"), unseen=["a.db", "a.db-wal", "a.db-shm"]
    ).download()
    assert (rows(), rows(f"a.job-{job.id}.db")) == ([1], [])


def test_a_duckdb_database_and_its_log_are_replaced_together(project, folder):
    import duckdb

    def job(sql):
        return project.run(
            python(f"import duckdb; duckdb.connect('w.duckdb').execute({sql!r}).close()")
        )

    def count():
        with duckdb.connect("w.duckdb") as database:
            return database.execute("select count(*) from t").fetchone()[0]

    with duckdb.connect("w.duckdb") as held:
        held.execute("create table t (n int); insert into t values (1); checkpoint")
        held.execute("insert into t values (2), (3)")
        before = snapshot(folder)
        job("select * from t; checkpoint").download()
        assert (snapshot(folder), project.take_notices()) == (before, "")
        writer = job("insert into t values (4)").download()
        assert "has these open" in project.take_notices()
    assert count() == 3
    writer.download(again=True)
    assert count() == 4
    writer.undo()
    assert (count(), os.listdir()) == (3, ["w.duckdb"])  # noqa: PTH208


def test_bytecode_does_not_keep_a_package_that_the_job_deleted(project):
    project.shell("mkdir -p pkg/__pycache__; echo a > pkg/m.py; echo b > pkg/__pycache__/m.pyc")
    before = snapshot(project.folder)
    job = project.run("rm -r pkg", unseen=["__pycache__"]).download()
    assert snapshot(project.folder) == {}
    job.undo()
    assert snapshot(project.folder) == before


def test_a_copy_of_the_results_has_the_database_whose_journal_the_job_wrote(project):
    project.shell(in_sqlite(WAL))
    job = project.run(in_sqlite("insert into t values (2)", end="os._exit(0)"))
    job.download(into=project.top / "trial")
    assert (rows(project.top / "trial/a.db"), rows()) == ([1, 2], [1])
