"""Which files and modules travel, and how files come back."""

import os
import sys

import pytest
from support import cli, detach

pytestmark = pytest.mark.usefixtures("home")

LIST_FILES = "find . \\( -type f -o -type l \\) | sort"


def seen_by_job(script, *options):
    return cli("run", *options, "--", "sh", "-c", f"{script}; {LIST_FILES}").stdout.split()


def test_only_what_is_named_travels(write):
    write(
        {"a.txt": "", "b.txt": "", "data/x": "", "data/deep/y": "", "part1.csv": "", "other/z": ""}
    )
    assert seen_by_job(": a.txt --in=data part*.csv") == [
        "./a.txt",
        "./data/deep/y",
        "./data/x",
        "./part1.csv",
    ]


def test_clutter_and_listed_files_stay_unless_asked_for(write):
    clutter = ("data/.git/HEAD", "data/env/pyvenv.cfg", "data/__pycache__/m.pyc", "data/.cache/c")
    write(
        dict.fromkeys((*clutter, "data/keep", "data/raw.big", "data/wanted.big", "named.big"), "")
    )
    write({".jobsignore": "\ufeff*.big\r\n!wanted.big\r\n"})
    assert seen_by_job(": data") == ["./data/keep", "./data/wanted.big"]
    assert "--input named.big" in cli("run", "true", "named.big").stderr
    assert seen_by_job(":", "--input", "named.big") == ["./named.big"]
    assert "data/raw.big" in cli("run", "--dry-run", "true", "data").stdout.partition("Left out")[2]


def test_a_large_folder_stops_automatic_shipping_and_mounts_for_nothing(
    write, folder, home, client
):
    write({"data/small": "hi"})
    with (folder / "data" / "huge").open("wb") as sparse:
        sparse.truncate(200 << 30)
    refusal = cli("run", "cat", "data/small", "--", "data", code=2).stderr
    assert "data: 200 GiB" in refusal
    assert "--mount data" in refusal
    assert cli("run", "--mount", "data", "ls", "data").stdout == "huge\nsmall\n"
    assert cli("run", "--mount", "d=data", "cat", "d/small").stdout == "hi"
    assert sum(path.stat().st_size for path in home.root.rglob("*") if path.is_file()) < 1 << 20
    assert (folder / "data" / "small").exists()
    assert not (folder / "d").exists()


def test_shared_paths_are_linked(configure, tmp_path, folder):
    (tmp_path / "nfs" / "set").mkdir(parents=True)
    (tmp_path / "nfs" / "set" / "a").write_text("shared")
    (folder / "data").symlink_to(tmp_path / "nfs" / "set")
    configure(f"backends: {{local: {{shared-paths: [{tmp_path}/nfs]}}}}")
    assert seen_by_job("cat data/a; echo; : data") == ["shared", "./data"]
    assert "Files" not in cli("run", "--dry-run", "cat", "data/a").stdout


def test_links_bring_their_targets_but_not_round_a_loop(write, folder):
    write({"data/a": "", "../elsewhere": "far"})
    (folder / "data" / "loop").symlink_to(folder / "data")
    (folder / "data" / "link").symlink_to(folder.parent / "elsewhere")
    assert seen_by_job("echo near > data/link; : data") == [
        "./data/a",
        "./data/link",
        "./data/loop",
    ]
    assert (folder / "data" / "link").is_symlink()
    assert (folder.parent / "elsewhere").read_text() == "near\n"


def test_a_queued_job_sees_its_inputs_as_they_were(client, write, gate):
    write({"in.txt": "before"})
    detach(gate.sh, "--cpus", 2)
    job_id = detach("cat in.txt")
    write({"in.txt": "after"})
    gate.open()
    assert cli("attach", job_id).stdout == "before"


def test_a_script_brings_its_modules_and_the_files_they_name(write, folder):
    write({
        "src/train.py": "import util\ndef later():\n  from pkg import sub\n  return sub.V\n"
        "print(util.load(), later())",
        "src/util.py": "def load(): return open(f'data/{1}.txt').read()",
        "src/pkg/__init__.py": "",
        "src/pkg/sub.py": "from pathlib import Path\n"
        "V = (Path(__file__).parents[1] / 'cfg.ini').read_text()",
        "src/cfg.ini": "cfg",
        "src/unused.py": "",
        "data/1.txt": "one",
    })  # fmt: skip
    assert cli("run", sys.executable, "src/train.py").stdout == "one cfg\n"
    assert "unused" not in cli("run", "--dry-run", sys.executable, "src/train.py").stdout
    assert not list(folder.rglob("__pycache__"))


def test_writes_renames_and_modes_come_back_also_after_a_failure(write, folder):
    write({"old.txt": "text", "run.sh": "", "../up/keep": ""})
    script = (
        "mv old.txt new.txt; chmod +x run.sh; mkdir empty; ln -s new.txt best; echo u > ../up/made"
    )
    cli("run", "sh", "-c", f"{script}; exit 1", code=1)
    assert sorted(path.name for path in folder.iterdir()) == ["best", "empty", "new.txt", "run.sh"]
    assert (folder / "best").read_text() == "text"
    assert os.access(folder / "run.sh", os.X_OK)
    assert (folder.parent / "up" / "made").read_text() == "u\n"


def test_a_file_changed_on_both_sides_is_kept_in_both_versions(client, write, folder):
    write({"notes.txt": "base", "gone.txt": "base"})
    job_id = client.wait(detach("echo job > notes.txt; echo job > fresh.txt; rm gone.txt")).id
    write(dict.fromkeys(("notes.txt", "fresh.txt", "gone.txt"), "mine"))
    for _ in range(2):
        assert "changed both here and in the job" in cli("download-files", job_id).stderr
    assert {path.name: path.read_text() for path in folder.iterdir()} == {
        **dict.fromkeys(("notes.txt", "fresh.txt", "gone.txt"), "mine"),
        **dict.fromkeys((f"notes.job-{job_id}.txt", f"fresh.job-{job_id}.txt"), "job\n"),
    }


def test_a_file_that_the_job_never_saw_is_not_lost(client, write, folder):
    write({"ab": "years of notes"})
    done = cli("run", "sh", "-c", r"echo new >> $(printf '\141\142')")
    kept = folder / f"job-{client.jobs()[0].id}-before" / "ab"
    assert kept.parent.name in done.stderr
    assert (kept.read_text(), (folder / "ab").read_text()) == ("years of notes", "new\n")


def test_files_do_not_land_outside_the_folders_that_were_sent(client, folder, tmp_path):
    cli("run", "sh", "-c", "cd ..; cd ..; echo x > stray")
    assert not (tmp_path / "stray").exists()
    (stray,) = (folder / f"job-{client.jobs()[0].id}-outside").rglob("stray")
    assert stray.read_text() == "x\n"


def test_output_makes_the_folder_and_a_missing_one_is_named(client, folder, tmp_path):
    done = cli("run", "--output", "out/a.txt", "--output", "*.pt", "sh", "-c", "echo a > out/a.txt")
    assert "*.pt was not written" in done.stderr
    cli("download-files", client.jobs()[0].id, "--output-dir", tmp_path / "copy")
    assert (folder / "out/a.txt").read_text() == (tmp_path / "copy/out/a.txt").read_text() == "a\n"


def test_a_missing_file_that_is_here_gets_a_hint(kernel, write):
    write({"ab": "found"})
    cell = "\nopen(chr(97) + chr(98)).read()"
    assert "--input ab" in kernel.fail(f"%%remote_job{cell}").traceback
    assert kernel.value(f"%%remote_job --input ab{cell}") == "'found'"
    assert "--input ab" in cli("run", "sh", "-c", r"cat $(printf '\141\142')", code=1).stderr


@pytest.mark.parametrize(
    "code",
    [
        "os.listdir(HERE)",
        "listing()",
        "list(os.walk(HERE))",
        "list(pathlib.Path().iterdir())",
        "list(pathlib.Path().rglob(chr(42)))",
        "glob.glob(chr(42))",
        "try: open(chr(97) + chr(98))\nexcept OSError: pass",
        "!ls -l",
    ],
)
def test_going_on_without_a_file_that_is_here_warns(kernel, write, code):
    write({"ab": ""})
    kernel.run("import glob, os, pathlib; HERE = '.'\ndef listing(): return list(os.scandir())")
    assert "--input" in kernel.run(f"%%remote_job\n{code}").stderr
    assert kernel.run(f"%%remote_job --input .\n{code}").stderr == ""


def test_ordinary_lookups_make_no_noise(kernel, write):
    write({"a.csv": "", "other.txt": "", "data/x": "", "util.py": ""})
    cell = """import glob, importlib.metadata, os, pathlib, util
importlib.metadata.version("ipython"), glob.glob("*.csv"), list(pathlib.Path().glob("*.csv"))
os.listdir("data"), open("new.log", "a").close()"""
    assert kernel.run(f"%%remote_job\n{cell}").stderr == ""


def test_paths_joined_from_parts_and_held_in_variables(kernel, write):
    write({"../raw/a.txt": "1", "train.csv": "2", "models/big": "", "../unrelated/x": ""})
    kernel.run("import os; UP, split = '..', 'train'")
    cell = "\nopen(os.path.join(UP, 'raw', 'a.txt')).read() + open(split + '.csv').read() + f'{1}s'"
    assert kernel.value(f"%%remote_job{cell}") == "'121s'"
    preview = kernel.run(f"%%remote_job --dry-run{cell}").stdout
    assert "unrelated" not in preview
    assert "models" not in preview


def test_a_path_made_in_the_job_is_valid_in_the_notebook(kernel, folder):
    kernel.run(
        "%%remote_job\nfrom pathlib import Path\nout = Path('a').resolve(); out.write_text('x')"
    )
    assert kernel.run("print(out, out.read_text())").stdout == f"{folder}/a x\n"


def test_modules_on_added_paths_and_editable_installs_are_frozen(kernel, write, folder, gate):
    write(
        {
            "../lib/added.py": "V = 1",
            "../checkout/edited/__init__.py": "import pathlib\n"
            "N = pathlib.Path(__file__).with_name('n')\n"
            "def get():\n from . import lazy\n return lazy.V + int(N.read_text())",
        }
    )
    write({"../checkout/edited/lazy.py": "V = 10", "../checkout/edited/n": "100"})
    # As setuptools installs a package editable: by a finder, with nothing on sys.path.
    kernel.run(f"""import sys, importlib.machinery as m
sys.path.append({str(folder.parent / "lib")!r})
class Finder:
    def find_spec(name, *_):
        if name == "edited":
            return m.PathFinder.find_spec(name, [{str(folder.parent / "checkout")!r}])
sys.meta_path.append(Finder)
import edited""")
    kernel.run(f"%%remote_job --detach\n{gate.py}\nimport added\ntotal = added.V + edited.get()")
    write({"../lib/added.py": "V = 2000", "../checkout/edited/lazy.py": "V = 20000"})
    write({"../checkout/edited/n": "0"})
    gate.open()
    kernel.run("%job attach")
    assert kernel.value("total") == "111"


def test_a_path_added_in_the_job_works_there_and_here(kernel, write):
    write({"../shared.py": "class Thing: pass"})
    kernel.run("%%remote_job\nimport sys; sys.path += ['..']\nimport shared\nt = shared.Thing()")
    assert kernel.value("isinstance(t, shared.Thing), sys.path[-1]") == "(True, '..')"


def test_a_module_edited_but_not_reloaded_warns(kernel, write):
    write({"util.py": "def f(): return 1"})
    kernel.run("import util")
    assert kernel.run("%%remote_job\nutil.f()").stderr == ""
    write({"util.py": "def f(): return 200"})
    assert "importlib.reload(util)" in kernel.run("%%remote_job\nutil.f()").stderr


def test_a_file_named_like_a_standard_module_breaks_nothing_of_ours(kernel, write):
    write({"json.py": "raise SystemExit", "data.txt": "ok"})
    assert kernel.value("%%remote_job --input .\nopen('data.txt').read()") == "'ok'"


def test_a_file_replaced_by_one_of_the_same_size_and_age_comes_back(write, folder):
    write({"a": "first", "b": "other"})
    for name in "ab":
        os.utime(folder / name, (1000, 1000))
    cli("run", "mv", "a", "b")
    assert (folder / "b").read_text() == "first"


def test_a_file_used_in_place_that_changed_meanwhile_is_named(write, folder, gate):
    write({"in.txt": "before"})
    detach(gate.sh, "--cpus", 2)
    job_id = detach(f"cat {folder}/in.txt")
    write({"in.txt": "after"})
    gate.open()
    assert f"{folder}/in.txt has changed" in cli("attach", job_id).stderr


def test_a_new_kernel_finds_the_modules_of_the_results(kernel, client, write):
    write({"lib/shapes.py": "class Square: side = 2"})
    kernel.run("import sys; sys.path.insert(0, 'lib'); import shapes")
    client.wait(kernel.run("%%remote_job --detach\ns = shapes.Square()").job_id)
    kernel.restart()
    kernel.run("%job pull")
    assert kernel.value("s.side") == "2"


def test_an_absolute_path_in_a_variable_means_what_it_does_here(kernel, write, folder):
    write({"data/1": "", "data/2": "", "../sets/a.csv": ""})
    kernel.run("from pathlib import Path\nTOP = Path.cwd().parent; D = TOP / 'notebooks/data'")
    cell = "open('data/new', 'w').close(); len(list(D.iterdir())), len(list(TOP.glob('sets/*')))"
    assert kernel.value(f"%%remote_job\n{cell}") == "(2, 1)"
    cli("run", "--output", folder / "made/r", "--quiet", "touch", folder / "made/r")
    assert (folder / "made/r").exists()


def test_removing_or_replacing_a_link_leaves_its_target_alone(write, folder):
    write({"run1/m": "one", "run2/m": "two", "e1": "kept"})
    for link, target in (("gone", "run1"), ("latest", "run1"), ("best", folder / "e1")):
        (folder / link).symlink_to(target)
    script = "rm -rf gone; ln -sfn run2 latest; cat latest/m best; echo new > t; mv t best"
    assert cli("run", "sh", "-c", script).stdout == "twokept"
    assert [(folder / name).read_text() for name in ("run1/m", "latest/m", "e1", "best")] == [
        "one",
        "two",
        "kept",
        "new\n",
    ]
    assert sorted(path.name for path in folder.iterdir()) == [
        "best",
        "e1",
        "latest",
        "run1",
        "run2",
    ]


def test_a_script_imports_from_its_own_folder_first(kernel, write):
    write({"src/go.py": "import statistics, util\nprint(statistics.X, util.X)", "util.py": "X = 0"})
    write({"src/statistics.py": "X = 1", "src/util.py": "X = 2"})
    assert cli("run", sys.executable, "src/go.py").stdout == "1 2\n"
    assert kernel.run(f"%%remote_job\nimport util\n!{sys.executable} src/go.py").stdout == "1 2\r\n"


def test_returned_files_keep_their_times(folder):
    cli("run", "sh", "-c", "touch -t 202001010000 z; touch -t 202101010000 a")
    assert (folder / "z").stat().st_mtime < (folder / "a").stat().st_mtime


def test_a_handle_that_the_notebook_holds_stays_good(kernel, folder):
    kernel.run("log = open('log.txt', 'a', buffering=1); log.write('1\\n')")
    kernel.run("%%remote_job\nwith open('log.txt', 'a') as f: f.write('2\\n')")
    kernel.run("log.write('3\\n')")
    assert (folder / "log.txt").read_text() == "1\n2\n3\n"


def test_a_database_that_is_open_here_is_read_whole_and_not_replaced(kernel):
    kernel.run("""import sqlite3
held = sqlite3.connect("a.db")
held.executescript("pragma journal_mode=wal; create table t (n); insert into t values (1)")""")
    shown = kernel.run("""%%remote_job --no-return
db = sqlite3.connect("a.db"); db.executescript("insert into t values (2)")
print(db.execute("select * from t").fetchall()); db.close()""")
    assert (shown.stdout, "is open here" in shown.stderr) == ("[(1,), (2,)]\n", True)
    assert kernel.value("held.execute('select * from t').fetchall()") == "[(1,)]"


def test_a_search_for_packages_misses_no_files(kernel, write):
    write({"lib/unused.py": ""})
    kernel.run("import os, sys; sys.path.append(os.path.abspath('l' + 'ib'))")
    cell = "%%remote_job\nimport importlib.metadata\ncount = len(importlib.metadata.entry_points())"
    assert "not sent" not in kernel.run(cell).stderr
