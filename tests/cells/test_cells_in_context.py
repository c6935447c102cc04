"""A job's cell means what its place says: in a function, in a loop, or after --no-return."""

import pytest
from support import Gate

from jupyterlab_jobs.service_client import ServiceClient


@pytest.fixture
def kernel(kernel):
    kernel.run("magic = get_ipython().run_cell_magic\nx = 100")
    return kernel


def test_a_magic_in_a_function_has_the_functions_variables(kernel):
    kernel.run("""
def f(a):
    return 2 * a

def call(x):
    magic("remote_job", "--quiet", "r = f(x)")
    return r

def update(x, items):
    total, name = None, "named"
    magic("remote_job", "--quiet --name {name}", "x += 1; items.append(x); total = sum(items)")
    return x, total

def each(k):
    return [(magic("remote_job", "--quiet", "r = k * i"), r)[1] for i in (1, 2)]
""")
    assert kernel.value("call(3), x") == "(6, 100)"
    assert kernel.value("update(1, held := [5]), held, x") == "((2, 7), [5, 2], 100)"
    assert kernel.value("'items' in globals()") == "False"
    assert ServiceClient().jobs()[0].name == "named"
    assert kernel.value("each(7)") == "[7, 14]"
    assert kernel.value("[magic('remote_job', '--quiet', 'x += i') for i in (1, 2)]; x") == "103"


def test_threads_each_have_their_own_variables(kernel):
    kernel.run("""
from concurrent.futures import ThreadPoolExecutor

def square(x):
    magic("remote_job", "--quiet", "x = x * x")
    return x
""")
    assert kernel.value("list(ThreadPoolExecutor().map(square, [2, 3])), x") == "([4, 9], 100)"


def test_a_name_that_could_mean_two_variables_is_refused(kernel):
    kernel.run("""
def reads_global():
    return x

def hides(x):
    magic("remote_job", "--quiet", "r = x + reads_global()")

def outer(x):
    return lambda: magic("remote_job", "--quiet", "r = x")

def outer_option(x):
    return lambda: magic("remote_job", "--quiet --name {x}", "r = 1")

def wrapper(code, x=1):
    magic("remote_job", "--quiet", code)
""")
    assert "rename one of them" in kernel.fail("hides(1)").traceback
    assert "Make it an argument" in kernel.fail("outer(1)()").traceback
    assert "Make it an argument" in kernel.fail("outer_option(1)()").traceback
    assert "both the notebook and wrapper()" in kernel.fail("wrapper('r = x')").traceback
    assert kernel.value("wrapper('code = 5'); code, x, 'r' in globals()") == "(5, 100, False)"


def test_a_variable_that_stayed_in_a_job_is_never_read_unawares(kernel):
    kernel.run("import os\nitems = []\ndef f():\n    return new")
    cell = "%%remote_job --quiet --return kept\nimport os\nnew = kept = 1; x += 1; items.append(1)"
    for _ in range(2):
        assert kernel.run(cell).stderr == ""
    before = len(ServiceClient().jobs())
    for code in ("new", "f()"):
        refusal = kernel.fail(f"%%remote_job\n{code}").traceback
        assert "stayed there because of --return kept" in refusal
        assert "again with --return new" in refusal
    assert "add --send x" in kernel.fail("%%remote_job\nx").traceback
    assert len(ServiceClient().jobs()) == before
    shown = kernel.run("%%remote_job --quiet --send x\nx, kept, items, os.sep")
    assert shown.value == "(100, 1, [], '/')"
    assert shown.stderr.startswith("items was changed by job")
    assert "this cell reads an older value" in kernel.run("x").stderr
    assert "new was assigned by job" in kernel.fail("new").stderr
    kernel.run("x = 100; new = 2")
    shown = kernel.run("%%remote_job --quiet\nx + f()")
    assert (shown.value, shown.stderr) == ("102", "")


def test_a_loop_starts_a_job_each_time_and_warns_of_none(kernel, tmp_path):
    gate, client = Gate(tmp_path / "gate"), ServiceClient()
    source = f"{gate.py}\nlate = i"
    kernel.run(f"source = {source!r}")
    loop = "for i in (0, 1, 1):\n    magic('remote_job', '--detach --quiet --no-return', source)"
    assert kernel.run(loop).stderr == ""
    assert len(jobs := client.jobs(active=True)) == 3
    assert "because of --no-return" in kernel.fail("%%remote_job\nlate").traceback
    assert kernel.run(loop).stderr.count("so it is attached to") == 3
    assert len(client.jobs(active=True)) == 3
    gate.open()
    assert {client.wait(job.id).exit_code for job in jobs} == {0}


def test_a_traceback_is_in_the_notebooks_mode(kernel):
    kernel.run("%xmode Verbose\ndef fail(argument):\n    raise ValueError(len(argument))")
    assert "wordword" in kernel.fail("%%remote_job --quiet\nfail('word' * 2)").traceback
    kernel.run("%xmode Minimal")
    assert "fail" not in kernel.fail("%%remote_job --quiet\nfail('word' * 2)").traceback
    kernel.run("%xmode Context")


def test_methods_of_the_kernels_streams_and_shell_are_those_of_the_jobs(kernel):
    """transformers gives its log handler the `flush` of the kernel's stderr."""
    kernel.run("""
import logging, sys
handler = logging.StreamHandler()
handler.flush = sys.stderr.flush
logging.getLogger("library").addHandler(handler)
write, system = sys.stdout.write, get_ipython().system
""")
    shown = kernel.run("""%%remote_job --quiet
logging.getLogger("library").warning("logged")
write("written\\n")
system("echo ran")
""")
    assert (shown.stdout.split(), shown.stderr) == (["written", "ran"], "logged\n")
