"""Changes to libraries that need care. tests/cases/libraries.yaml has the ordinary ones."""

import pytest

LIBRARY = """
import pickle
TABLE, LEVEL, key = {}, 0, None
def tune(level):
    global LEVEL
    LEVEL = level
def plugin(name):
    def add(function):
        TABLE[name] = function
        return function
    return add
def register_file(name):
    open(name, "a").write("x")
def set_weight(graph, weight):
    graph.weight += weight
class set_options:
    def __init__(self, **options):
        self.before = dict(TABLE)
        TABLE.update(options)
    def __enter__(self): pass
    def __exit__(self, *_): TABLE.update(self.before)
class Config:
    def update(self, name, value):
        setattr(self, name, value)
config = Config()
class Net:
    def __getstate__(self):
        return {"packed": pickle.dumps(self.module)}
    def __setstate__(self, state):
        self.module = pickle.loads(state["packed"])
def init_printing():
    TABLE["shell"] = type(get_ipython()).__name__
"""


@pytest.fixture(autouse=True)
def _installed(notebook):
    folder = notebook.root / "site-packages"
    folder.mkdir()
    (folder / "shop.py").write_text(LIBRARY)
    notebook.run(f"import sys; sys.path.insert(0, {str(folder)!r}); import shop")


def test_a_change_is_known_by_its_source_and_data_is_left_alone(notebook):
    notebook.run(
        "shop.tune(3)\n@shop.plugin('a')\ndef a(): return 1\n"
        "class Graph: weight = 0\ngraph = Graph(); shop.set_weight(graph, 2)"
    )
    job = notebook.remote("print(shop.LEVEL, shop.TABLE['a'](), graph.weight); shop.tune(4)")
    assert (job.stdout, notebook.run("shop.LEVEL")) == ("3 1 2\n", "4")


def test_a_write_is_never_repeated(notebook):
    notebook.run("shop.register_file('log')")
    with pytest.raises(notebook.error, match=r"register_file\('log'\).*it writes a file.*Put that"):
        notebook.detach("shop.LEVEL")
    assert notebook.remote("1 + 1").value == "2"
    assert (notebook.folder / "log").read_text() == "x"


def test_a_change_that_cannot_be_told_stops_only_jobs_that_use_its_library(notebook):
    notebook.run("levels = iter([1, 2])\nshop.tune(next(levels))")
    with pytest.raises(notebook.error, match=r"(?s)`shop.tune\(next\(levels\)\)`.*Nothing was sub"):
        notebook.send("shop.LEVEL")
    assert notebook.remote("shop.tune(1); shop.LEVEL").value == "1"
    assert notebook.run("list(levels)") == "[2]"


def test_a_secret_goes_only_to_a_job_that_uses_its_library(notebook):
    token = "hf_" + "a1B2" * 9
    notebook.run(f"token = shop.key = {token!r}; shop.TABLE['f'] = lambda: token")
    notebook.send("1 + 1")
    stored = b"".join(path.read_bytes() for path in (notebook.root / "blobs").glob("*/*"))
    assert token.encode() not in stored
    assert "shop.key looks like a secret" in notebook.detach("len(__import__('shop').key)").error
    assert notebook.remote("shop.key == shop.TABLE['f']()").value == "True"


def test_a_loop_that_submits_jobs_gives_each_its_own_round(kernel):
    shown = kernel.run(
        "import csv\nfor limit in (5, 6):\n    csv.field_size_limit(limit)\n"
        "    get_ipython().run_cell_magic('remote_job', '', 'print(csv.field_size_limit())')"
    )
    assert shown.stdout.split() == ["5", "6"]


def test_options_set_by_a_class_or_an_update_travel_unless_they_were_temporary(notebook):
    notebook.run("shop.set_options(join='outer'); shop.config.update('bits', 64)")
    notebook.run("with shop.set_options(join='left'): pass")
    job = notebook.remote(
        "print(shop.TABLE['join'], shop.config.bits)\n"
        "shop.set_options(join='right'); shop.config.update('bits', 16)"
    )
    assert job.stdout == "outer 64\n"
    assert notebook.run("shop.TABLE['join'], shop.config.bits") == "('right', 16)"


def test_a_repeated_call_finds_the_shell_as_in_a_cell(notebook):
    notebook.run("shop.init_printing()")
    assert notebook.remote("shop.TABLE['shell']").value == "'InteractiveShell'"


def test_an_attribute_that_a_library_pickles_apart_keeps_its_aliases(notebook):
    notebook.run("class Model: steps = 0\nnet = shop.Net(); net.module = model = Model()")
    assert notebook.remote("net.module.steps += 1; net.module is model").value == "True"
    notebook.remote("net.module.steps += 1")
    assert notebook.run("model.steps, net.module is model") == "(2, True)"
    notebook.remote("class Later: steps = 7\nother = shop.Net(); other.module = Later()")
    assert notebook.run("type(other.module) is Later") == "True"
