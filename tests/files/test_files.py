"""Which files and modules are sent with a job, and how its files come back."""

import os
import sys

import pytest
from support import cli, detach

from jupyterlab_jobs.blobs.trees import Kind, read_tree
from jupyterlab_jobs.service_client import ServiceClient

pytestmark = pytest.mark.usefixtures("home")


def sent_files(script, *options):
    """Return the paths that a job would be sent, relative to the current folder."""
    job_id = detach(script, "--at", "2099-01-01", *options)
    client = ServiceClient()
    tree = read_tree(client.blobs, client.spec(job_id).files)
    return [os.path.relpath(path) for path, entry in tree.items() if entry.kind is not Kind.FOLDER]


def test_only_what_is_named_is_sent(write):
    write(dict.fromkeys(("a.txt", "b.txt", "data/x", "data/deep/y", "part1.csv", "other/z"), ""))
    assert sent_files(": a.txt --in=data part*.csv") == [
        "a.txt",
        "data/deep/y",
        "data/x",
        "part1.csv",
    ]


def test_files_named_in_sql_and_in_urls_are_sent_with_their_journals(write):
    write(dict.fromkeys(("o.db", "o.db-wal", "sales.parquet", "w.duckdb", "w.duckdb.wal"), ""))
    script = """: sqlite:///o.db "select * from 'sales.parquet'" w.duckdb"""
    assert sent_files(script) == ["o.db", "o.db-wal", "sales.parquet", "w.duckdb", "w.duckdb.wal"]


def test_clutter_secrets_and_listed_files_stay_unless_asked_for(write):
    clutter = ("data/.git/HEAD", "data/env/pyvenv.cfg", "data/__pycache__/m.pyc", "data/.cache/c")
    secrets = ("data/.env", "data/.aws/credentials")
    others = ("data/keep", "data/raw.big", "data/wanted.big", "named.big")
    write(dict.fromkeys((*clutter, *secrets, *others), ""))
    write({".jobsignore": "\ufeff*.big\r\n!wanted.big\r\n"})
    assert sent_files(": data named.big data/.env") == ["data/keep", "data/wanted.big"]
    asked = ("--input", "named.big", "--input", "data", "--input", "data/.env")
    assert sent_files(":", *asked) == ["data/.env", "data/keep", "data/wanted.big", "named.big"]
    assert "data/raw.big" in cli("run", "--dry-run", "true", "data").stdout.partition("Left out")[2]


def test_a_large_folder_is_not_copied_whole(write, folder, home):
    write({"data/small": "hi"})
    with (folder / "data" / "huge").open("wb") as sparse:
        sparse.truncate(1 << 40)
    assert cli("run", "sh", "-c", "ls data; cat data/small").stdout == "huge\nsmall\nhi"
    assert "would fill the disk" in cli("run", "head", "-c1", "data/huge", code=1).stderr
    refusal = cli("run", "--workers", 2, "--launcher", "plain", "ls", "data", code=2).stderr
    assert "data: at least 1 TiB" in refusal
    assert "--mount data" in refusal
    assert cli("run", "--mount", "data", "ls", "data").stdout == "huge\nsmall\n"
    assert cli("run", "--mount", "d=data", "cat", "d/small").stdout == "hi"
    assert sum(path.stat().st_size for path in home.blobs.rglob("*") if path.is_file()) < 1 << 20
    assert (folder / "data" / "small").exists()
    assert not (folder / "d").exists()


def test_an_output_folder_is_not_sent_whole(write, folder):
    large = "x" * (2 << 20)
    write({"exp/checkpoint-9/weights": large, "exp/checkpoint-10/weights": large, "exp/args": ""})
    os.utime(folder / "exp/checkpoint-9", (0, 0))
    assert sent_files(": exp") == ["exp/args"]
    assert sent_files(": exp exp/checkpoint-9") == ["exp/args", "exp/checkpoint-9/weights"]
    # Ranks cannot fetch, so they are sent what they would resume from.
    distributed = ("--workers", 2, "--launcher", "plain")
    assert sent_files(": exp", *distributed) == ["exp/args", "exp/checkpoint-10/weights"]


def test_shared_paths_are_linked(configure, tmp_path, folder):
    (tmp_path / "nfs" / "set").mkdir(parents=True)
    (tmp_path / "nfs" / "set" / "a").write_text("shared")
    (folder / "data").symlink_to(tmp_path / "nfs" / "set")
    configure(f"backends: {{local: {{shared-paths: [{tmp_path}/nfs]}}}}")
    assert cli("run", "cat", "data/a").stdout == "shared"
    unnamed = cli("run", "sh", "-c", "realpath $(echo atad | rev)/a").stdout
    assert unnamed == f"{tmp_path}/nfs/set/a\n"
    assert "Files" not in cli("run", "--dry-run", "cat", "data/a").stdout


def test_links_are_sent_with_their_targets_and_a_loop_ends(write, folder):
    write({"data/a": "", "../elsewhere": "far"})
    (folder / "data" / "loop").symlink_to(folder / "data")
    (folder / "data" / "link").symlink_to(folder.parent / "elsewhere")
    assert sent_files(": data") == ["../elsewhere", "data/a", "data/link", "data/loop"]
    cli("run", "sh", "-c", "echo near > data/link; : data")
    assert (folder / "data" / "link").is_symlink()
    assert (folder.parent / "elsewhere").read_text() == "near\n"


def test_a_queued_job_sees_its_inputs_as_they_were(client, write, gate):
    write({"in.txt": "before", "data/a": ""})
    detach(gate.sh, "--cpus", 2)
    job_id = detach("ls data; cat in.txt")
    write({"in.txt": "after", "data/b": ""})
    gate.open()
    assert cli("attach", job_id).stdout == "a\nbefore"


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
