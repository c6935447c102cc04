"""What stays in the notebook, and what a job meets when it reaches for it."""

TOKEN = "hf_" + "a1B2" * 9


def stored(notebook):
    return b"".join(path.read_bytes() for path in (notebook.root / "blobs").glob("*/*"))


def test_a_string_that_equals_a_name_sends_nothing(notebook):
    notebook.run(f"hf_token, s, limit = {TOKEN!r}, [1], 2")
    sent = notebook.send("print('hf_token', 's'); '%s' % 1; 'limit' in dir()")
    assert sent.variables == {}
    assert TOKEN.encode() not in stored(notebook)
    assert notebook.work(sent).value == "True"
    assert list(notebook.send("globals()['hf_token']").variables) == ["hf_token"]


def test_a_loop_over_globals_sees_all_but_secrets(notebook):
    notebook.run(f"score_b, score_a, login = 1, [2], {{'key': {TOKEN!r}}}; lines = (x for x in '')")
    job = notebook.remote("[(k, v) for k, v in list(globals().items()) if k.startswith('score')]")
    assert job.value == "[('score_b', 1), ('score_a', [2])]"
    assert job.applied.loaded == job.applied.deleted == []
    assert TOKEN.encode() not in stored(notebook)
    error = notebook.detach("[str(v) for k, v in list(globals().items()) if k[0] == 'l']").error
    assert "login looks like a secret" in error
    assert "--send login" in error


def test_a_job_never_goes_on_without_a_variable_that_was_not_sent(notebook):
    notebook.run("rate_2 = 0.5")
    job = notebook.detach(
        "try: rate = globals().get('rate_' .__add__('2'), 1) * 2\nexcept Exception: rate = 0"
    )
    assert "rate_2 is in the notebook, but was not sent" in job.error
    assert notebook.pull(job, waited=True).loaded == []
    job = notebook.detach("kept, fine = [globals().get('rate_'.__add__('2'))], 1")
    applied = notebook.pull(job, waited=True)
    assert (applied.loaded, "was not sent" in applied.notices[0]) == (["fine"], True)


SURVEY = """
def survey(function):
    names = "__module__", "__name__", "__qualname__"
    return [
        (key, hasattr(value, "__wrapped__"), *(getattr(value, name, None) for name in names))
        for key, value in dict(function.__globals__).items() if key.startswith("my_")
    ]
"""
SURVEYED = """
from __future__ import annotations as my_feature
import collections, json as my_module, library
class my_class:
    def method(self): pass
    def __getattr__(self, name): raise AttributeError(name)
my_object, my_number, my_builtin, my_native_class = my_class(), 1, len, collections.deque
my_method = my_object.method
def my_function(): pass
def step(): pass
"""


def test_a_library_may_ask_what_each_global_of_a_function_is(notebook):
    """As TensorFlow's AutoGraph does."""
    (folder := notebook.root / "site-packages").mkdir()
    (folder / "library.py").write_text(SURVEY)
    notebook.run(f"import sys; sys.path.insert(0, {str(folder)!r})")
    notebook.run(SURVEYED)
    job = notebook.remote("library.survey(step)")
    assert set(job.sent.variables) == {"library", "step"}
    assert job.value == notebook.run("library.survey(step)")
    error = notebook.detach("hasattr(globals().get('my_'.__add__('number')), 'real')").error
    assert "my_number is in the notebook, but was not sent" in error


def test_a_secret_of_an_own_module_goes_only_to_code_that_reads_it(notebook):
    (notebook.folder / "api.py").write_text(
        "KEY = None\ndef _head(): return KEY[:3]\ndef call(): return _head()\ndef one(): return 1"
    )
    notebook.run(f"import api\nfrom api import call\napi.KEY = {TOKEN!r}")
    assert "one" in notebook.remote("print('KEY'); api.one(); api.one").value
    assert notebook.run("len(api.KEY)") == str(len(TOKEN))
    assert "api.KEY looks like a secret" in notebook.detach("len(getattr(api, 'KEY'))").error
    assert TOKEN.encode() not in stored(notebook)
    assert notebook.remote("api.call()").value == "'hf_'"


def test_an_own_modules_unpicklable_attribute_is_remade_or_refused(notebook):
    (notebook.folder / "db.py").write_text(
        "import sqlite3, threading\nlink, state = None, {'lock': threading.Lock(), 'n': 0}\n"
        "def connect():\n    global link\n    link = sqlite3.connect(':memory:')\n"
        "def count(): return link.execute('select 1').fetchall() if link else []"
    )
    notebook.run("import db; db.connect()")
    assert notebook.remote("with db.state['lock']: n = db.state['n']").applied.loaded == ["n"]
    job = notebook.detach("db.state['n'] += 1; db.count()")
    assert "db.link cannot travel: it is a connection" in job.error
    assert "change to db.state did not return" in notebook.pull(job, waited=True).notices[0]
    assert notebook.run("db.count()") == "[(1,)]"
