"""Which variables a cell reads and writes, as its source shows."""

import pytest
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from jupyterlab_jobs.capture.analysis.cell_names import read_cell


@pytest.fixture(scope="module")
def shell():
    return InteractiveShell(config=Config(HistoryManager={"enabled": False}), user_ns={})


@pytest.mark.parametrize(
    ("source", "certain", "doubtful"),
    [
        ("b = a; c = b + d", "a d", ""),
        ("n += 1", "n", ""),
        ("del x", "x", ""),
        ("x: int\nx", "int x", ""),
        ("if c:\n    x = 1\nelse:\n    x = 2\nx", "c", ""),
        ("if c:\n    x = 1\nx", "c", "x"),
        ("for i in r:\n    y = i\ny", "r", "y"),
        ("try:\n    import a\nexcept E as e:\n    a = e\na", "E", ""),
        ("[x * k for x in xs]", "xs k", ""),
        ("[x for x in x]", "x", ""),
        ("[(y := x) for x in xs]", "xs", ""),
        ("def f(a=b): return a + db\ndb = 1\nf()", "b", ""),
        ("def f(): return db\nf()\ndb = 1", "db", ""),
        ("def f(): return db", "", "db"),
        ("def f(): return f()", "", ""),
        ("class A(B):\n    lr = lr\n    def m(self): return k", "B lr", "k"),
        ("class A:\n    n = 1\n    m = n", "", ""),
        ("match p:\n    case [a, *b]: a, b, c", "p c", ""),
        ("await f([x async for x in g])", "f g", ""),
        ("!echo {a.b} $c", "", "a c"),
        ("%timeit -n1 -r 2 -q f(x)", "f x", ""),
        ("%time y = f(x)\ny", "f x", ""),
        ("%%capture --no-stderr out\nf(x)", "f x", ""),
        ("Out[3]", "_3", ""),
    ],
)
def test_reads(shell, source, certain, doubtful):
    names = read_cell(source, shell)
    assert {name for name in names.reads if name not in names.maybe} == set(certain.split())
    assert {name for name in names.reads if name in names.maybe} == set(doubtful.split())


def test_writes(shell):
    source = "import a.b, c as d\nwith e as (f, g): del h\ndef i():\n    global j\n    j = k = 1"
    assert set(read_cell(source, shell).writes) == set("adfghij")


@pytest.mark.parametrize(
    ("source", "is_looked_up"),
    [
        ('df.query("a > @limit")', True),
        ('ols("y ~ limit", df)', True),
        ('sql("select * from a x, limit")', True),
        ('globals()["limit"]', True),
        ('globals().get("limit", 1)', True),
        ('eval("limit + 1")', True),
        ('for n in ["limit"]: eval(n)', True),
        ('"{limit}".format(**globals())', True),
        ("%store limit", True),
        ('model.eval(); print("limit")', False),
        ('df.query("a > @b"); print("limit")', False),
        ('sql("select limit from t")', False),
        ('"limit" in globals()', False),
        ("%cd limit", False),
    ],
)
def test_a_string_names_a_variable_only_where_it_is_code(shell, source, is_looked_up):
    hints = read_cell(source, shell).hints
    assert ("limit" in hints.reads | hints.possible_names()) == is_looked_up


def test_mentions(shell):
    source = (
        'open(f"folds/{i}.txt"), "runs/%03d.log" % i, "a/{}.csv".format(i), "b/" + n + ".npy"\n'
        "!wc -l 'my data.csv' --out=o.txt\n"
        "def f():\n    from pkg import lazy"
    )
    mentions = read_cell(source, shell).mentions
    expected = {"folds/*.txt", "runs/*.log", "a/*.csv", "b/*.npy", "my data.csv", "o.txt"}
    assert mentions.strings >= expected
    assert mentions.modules == {"pkg", "pkg.lazy"}


@pytest.mark.parametrize("source", ["1 +", "return 1", "def f(:\n  pass", "if x:\npass"])
def test_syntax_errors(shell, source):
    with pytest.raises(SyntaxError):
        read_cell(source, shell)
