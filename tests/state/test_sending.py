"""What goes to a job, what it costs, and when two inputs count as the same."""

import random
import sys

import pytest

SET_UP = """
import logging, numpy as np, random
class Model:
    def __init__(self): self.w = np.ones(3)
    def predict(self): return self.w * SCALE
SCALE, model, rows = 2, Model(), [{"i": i} for i in range(1000)]
"""
CELL = "model.predict(), rows"


def stored_bytes(notebook):
    return sum(path.stat().st_size for path in (notebook.root / "blobs").glob("*/*"))


def test_only_what_is_needed_goes(notebook):
    notebook.run(SET_UP + "big, other, path = np.ones(1_000_000), 1, 'data/a.csv'")
    sent = notebook.send(
        "model.predict(), print('big', path), rows", extra=["other"], skip=["rows"]
    )
    assert {name: each["why"] for name, each in sent.variables.items()} == {
        "Model": "used by another variable",
        "np": "read by Model.__init__()",
        "SCALE": "read by Model.predict()",
        "model": "read by the cell",
        "path": "read by the cell",
        "other": "asked for with --send",
    }
    assert "data/a.csv" in sent.strings
    assert "numpy" in sent.modules
    assert stored_bytes(notebook) < 100_000


def test_functions_mention_their_files_and_modules(notebook):
    notebook.run("def load(i):\n    import lazy.part\n    return open(f'folds/{i}.txt')")
    sent = notebook.send("load(1)")
    assert "folds/*.txt" in sent.strings
    assert "lazy.part" in sent.modules


def test_unchanged_data_is_stored_once(notebook):
    notebook.run(
        "import numpy as np; big = np.arange(4_000_000); column = np.ones((999, 999))[:, 1]"
    )
    notebook.send("big")
    before = stored_bytes(notebook)
    job = notebook.remote("big[0] = 5; view = big[10:]; column += 1")
    assert job.sent.variables["column"]["size"] < 10_000
    assert stored_bytes(notebook) - before < 4_500_000
    assert (
        notebook.run("view.base is big, int(big[0]), int(column.base.sum())")
        == f"(True, 5, {999 * 1000})"
    )


def test_added_column_is_all_that_is_stored(notebook):
    notebook.preload("pandas")
    notebook.run(
        "import numpy as np, pandas as pd; df = pd.DataFrame(np.arange(4e6).reshape(-1, 8))"
    )
    assert notebook.remote("df.describe(), df[0].sum()").applied.loaded == []
    before = stored_bytes(notebook)
    notebook.remote("df['new'] = -df[0]")
    assert stored_bytes(notebook) - before < 4_500_000
    assert notebook.run("float(df['new'][1])") == "-8.0"


def test_fingerprint_follows_the_inputs(notebook):
    notebook.run(SET_UP)
    first = notebook.send(CELL).fingerprint
    notebook.run("unrelated = 1")
    assert notebook.send(CELL).fingerprint == first
    notebook.restart()
    notebook.run("pass")
    notebook.run(SET_UP)
    seen = [notebook.send(CELL).fingerprint]
    assert seen == [first]
    for change in [
        "model.w[0] = 2",
        "rows[5]['i'] = 0",
        "SCALE = 3",
        "random.seed(1)",
        "random.seed(2)",
        "np.random.seed(1)",
        "logging.disable()",
    ]:
        notebook.run(change)
        seen.append(notebook.send(CELL).fingerprint)
    assert len(set(seen)) == len(seen)


def test_a_job_imports_no_library_that_it_does_not_need(notebook):
    notebook.run("import pandas as pd, sys; pd.set_option('display.max_rows', 3); pd.Series([1])")
    job = notebook.remote(
        "print('numpy' in sys.modules); import pandas; pandas.options.display.max_rows"
    )
    assert (job.stdout, job.value) == ("False\n", "3")


def test_paths_move_with_the_job(notebook):
    notebook.run("from pathlib import Path; a, b = '/data/x', Path('/data/x'); many = [a] * 999")
    job = notebook.work(
        notebook.send("c = [a + '/y', b / 'z', many.copy()]; print(a, b, many[5])"),
        moved={"/data/x": "/job/data/x"},
        work_root="/job",
    )
    assert job.stdout.split() == ["/job/data/x"] * 3
    notebook.pull(job, waited=True)
    assert notebook.run("c[0], str(c[1]), set(c[2])") == "('/data/x/y', '/data/x/z', {'/data/x'})"


def test_adapter_from_the_notebook_works_in_both_directions(notebook):
    notebook.run(
        "import csv\nfrom jupyterlab_jobs.state import Adapter, register_adapter\nKEY = 'limit'\n"
        "register_adapter(Adapter('csv', module='csv', get=lambda: {KEY: csv.field_size_limit()},"
        " set=lambda settings: csv.field_size_limit(settings[KEY])))\ncsv.field_size_limit(10)"
    )
    job = notebook.remote("csv.field_size_limit(20)")
    assert "csv" in job.sent.settings
    assert (job.value, notebook.run("csv.field_size_limit()")) == ("10", "20")


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_workers_know_the_notebook(notebook, method):
    notebook.run(
        "K = 2\nclass Out:\n    def __init__(self, n): self.n = n * K\nimport multiprocessing"
    )
    notebook.remote(
        "K = 3\ndef work(n): return Out(n)\n"
        f"with multiprocessing.get_context({method!r}).Pool(1) as pool:\n"
        "    out = pool.map(work, [1, 2])"
    )
    assert notebook.run("[(type(o) is Out, o.n) for o in out]") == "[(True, 3), (True, 6)]"


def test_spawned_loader_workers_know_the_dataset(notebook):
    notebook.preload("torch")
    notebook.run(
        "import torch\ndata = torch.arange(4)\nclass Numbers(torch.utils.data.Dataset):\n"
        "    def __len__(self): return 4\n    def __getitem__(self, i): return data[i]"
    )
    loader = (
        "torch.utils.data.DataLoader(Numbers(), 2, num_workers=1, multiprocessing_context='spawn')"
    )
    assert notebook.remote(f"[b.tolist() for b in {loader}]").value == "[[0, 1], [2, 3]]"


def test_cells_are_real_files_in_the_job(notebook):
    notebook.run("import inspect, pathlib\ndef old(): return 'old'")
    read = "[f() in pathlib.Path(inspect.getfile(f)).read_text() for f in (old, new)]"
    assert notebook.remote(f"def new(): return 'new'\n{read}").value == "[True, True]"
    assert notebook.run("inspect.getsource(new)") == repr("def new(): return 'new'\n")


@pytest.mark.skipif(sys.version_info < (3, 12), reason="The syntax is from Python 3.12.")
def test_type_parameters(notebook):
    notebook.run(
        "class Box[T: int]:\n    def get[**P](self, v: T) -> T: return v\ntype Many[T] = list[T]"
    )
    job = notebook.remote(
        "def first[T](x: Many[T]) -> T: return x[0]\nBox[int]().get(1), Box.get.__annotations__"
    )
    assert job.value == "(1, {'v': T, 'return': T})"
    assert notebook.run("first([2]), first.__annotations__") == "(2, {'x': Many[T], 'return': T})"


@pytest.mark.skipif(sys.version_info < (3, 14), reason="Annotations are lazy from Python 3.14.")
def test_lazy_annotations(notebook):
    notebook.run(
        "import abc, dataclasses\n@dataclasses.dataclass\nclass A(abc.ABC):\n    b: Later\n"
        "def f(x: Later): pass"
    )
    job = notebook.remote("Later = int\nA(1), A.__annotations__, f.__annotations__")
    assert job.value == "(A(b=1), {'b': <class 'int'>}, {'x': <class 'int'>})"


def test_a_generator_seeded_by_an_import_travels_and_the_systems_does_not(new_kernel, write):
    write({"seeds.py": "import random\nrandom.seed(7)\nrandom.random()"})
    kernel = new_kernel()
    assert " random" not in kernel.run("%%remote_job --dry-run\n1").stdout
    kernel.run("%unload_ext jupyterlab_jobs\nimport seeds, random\n%load_ext jupyterlab_jobs")
    reference = random.Random(7)
    expected = [reference.random(), reference.random()][1]
    assert kernel.value("%%remote_job\nrandom.random()") == repr(expected)
