"""A variable gets the whole of a job's change, or stays as it was."""

SET_UP = """
import threading, numpy as np, pandas as pd
class Part: pass
class Fussy:
    def __setstate__(self, state):
        vars(self).update(state)
        if self.n: raise ValueError("no")
class Unloadable:
    def __reduce__(self): return int, ("x",)
def make():
    a = Part(); a.h, a.n, a.log, a.w = None, 0, [], np.zeros(2)
    a.fussy, a.df, a.rng = Fussy(), pd.DataFrame({"v": [1]}), np.random.default_rng(0)
    a.fussy.n = 0
    return a
def seen(a):
    drawn = a.rng.bit_generator.state != np.random.default_rng(0).bit_generator.state
    return a.h, a.n, a.log, a.w.tolist(), vars(a.fussy), a.df.v.tolist(), drawn
def train(a):
    a.n = 1; a.log.append(1); a.w += 1; a.df.loc[0, "v"] = 2; a.rng.random()
"""
AS_IT_WAS = "(None, 0, [], [0.0, 0.0], {'n': 0}, [1], False)"


def test_a_part_that_fails_at_any_step_leaves_its_variable_as_it_was(notebook):
    notebook.preload("pandas")
    notebook.run(SET_UP + "unsaved, unloaded, unset, fine = (make() for _ in range(4)); log = 0")
    job = notebook.detach(
        "for each in (unsaved, unloaded, unset, fine): train(each)\n"
        "unsaved.h, unloaded.h, unset.fussy.n = threading.Lock(), Unloadable(), 1\n"
        "log, score = unset.log, 3"
    )
    applied = notebook.pull(job, waited=True)
    for name in ("unsaved", "unloaded", "unset"):
        assert notebook.run(f"seen({name})") == AS_IT_WAS
    assert notebook.run("seen(fine)") == "(None, 1, [1], [1.0, 1.0], {'n': 0}, [2], True)"
    assert notebook.run("log, score") == "(0, 3)"
    assert set(applied.loaded) == {"fine", "each", "score"}
    unsaved, unloaded, unset = applied.errors
    assert "unsaved.h is a lock" in unsaved
    assert "The notebook keeps unloaded as before" in unloaded
    assert "ValueError: no. The notebook keeps log, unset as before" in unset


def test_what_was_held_back_can_still_be_taken(notebook):
    notebook.preload("pandas")
    notebook.run(SET_UP + "a = make(); w = a.w")
    job = notebook.detach("train(a); a.h = threading.Lock(); w")
    assert "keeps a, w as before" in notebook.pull(job, waited=True).errors[0]
    job.sent.key = None  # A kernel lets go of what it sent for a cell that it waited for.
    assert notebook.pull(job, names=["w"], force=True).errors == []
    assert notebook.run("w.tolist(), a.n") == "([1.0, 1.0], 0)"
    assert "a.h is a lock" in notebook.pull(job, force=True).errors[0]
    assert notebook.run("seen(a)") == "(None, 1, [1], [1.0, 1.0], {'n': 0}, [2], True)"


def test_a_lazy_copy_made_since_submission_is_not_written_to(notebook):
    notebook.preload("pandas")
    notebook.run(
        "import pandas as pd\n"
        "written, grown = (pd.DataFrame({'v': [1, 2]}) for _ in range(2))\n"
        "views = written.values, grown.values"
    )
    job = notebook.detach("written.iloc[0, 0] = 9; grown['new'] = 0")
    notebook.run("copies = written.copy(deep=False), grown.copy(deep=False)")
    applied = notebook.pull(job)
    if notebook.run("int(pd.__version__.split('.')[0]) < 3") == "True":  # There they are views.
        assert notebook.run("copies[0].v.tolist()") == "[9, 2]"
    else:
        assert (applied.skipped, applied.loaded) == (["written"], ["grown"])
        notebook.run("grown.iloc[0, 0] = 5")
        assert notebook.run("[each.v.tolist() for each in copies]") == "[[1, 2], [1, 2]]"


def test_a_secret_that_a_hook_leaves_out_stays_behind(notebook):
    notebook.run("class Client:\n    def __getstate__(self): return {'url': self.url}")
    notebook.run(
        "client = Client(); client.url, client.calls, client._password = 'u', 2, 'hunter22'"
    )
    assert notebook.remote("client.calls += 1; vars(client).copy()").value == (
        "{'url': 'u', 'calls': 3}"
    )
    assert notebook.run("client.calls, client._password") == "(3, 'hunter22')"
    stored = (path.read_bytes() for path in (notebook.root / "blobs").glob("*/*"))
    assert not any(b"hunter22" in data for data in stored)


def test_what_would_arrive_different_is_refused_with_its_remedy(notebook):
    notebook.run(
        "import numpy as np, sqlalchemy as sa, sqlalchemy.orm as orm\n"
        "Base, Other, grown = orm.declarative_base(), orm.declarative_base(), np.zeros(1)\n"
        "class A(Base):\n    __tablename__ = 'a'; id = sa.Column(sa.Integer, primary_key=True)\n"
        "class B(Other):\n    __tablename__ = 'b'; id = sa.Column(sa.Integer, primary_key=True)\n"
        "query = sa.select(A); B.late = sa.Column(sa.Integer)"
    )
    problems = {text.split()[0]: text for text, _ in notebook.send("query, B").problems}
    assert "Build the statement in the cell" in problems["query"]
    assert "was given `late` after its `class` statement" in problems["B"]
    assert "refcheck=False" in notebook.detach("grown.resize(3)").error
