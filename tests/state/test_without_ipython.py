"""State travels between the globals of two plain scripts."""

import subprocess
import sys

COMMON = """
import sys
from pathlib import Path
from jupyterlab_jobs import state
from jupyterlab_jobs.blobs import BlobStore
"""
SUBMITTER = """
import decimal, subprocess
class Model:
    def __init__(self): self.log = []
    def train(self): self.log.append(RATE)
RATE, model, unused, gone = 2, Model(), 0, 0
log = model.log
decimal.getcontext().prec = 3

def submit():
    session, store = state.PythonSession(globals()), BlobStore(Path("blobs"))
    sent = state.send(session, store, reads=["model", "gone"], is_own_module=lambda _: False)
    print(sorted(each.name for each in sent.variables), sent.problems, sent.notices)
    result = subprocess.check_output([sys.executable, "job.py", sent.ref], text=True).strip()
    applied = state.apply(session, result, store, input_ref=sent.ref, sent=sent, waited=True)
    print(applied.loaded, applied.deleted, applied.notices, applied.errors)

submit()
print(log, type(other) is Model, third, decimal.getcontext().prec, "IPython" in sys.modules)
"""
JOB = """
def work():
    session, store = state.PythonSession(globals()), BlobStore(Path("blobs"))
    received = state.receive(session, sys.argv[1], store, scratch=Path("scratch"), relocate=str)
    exec(
        "model.train(); other = Model(); del gone\\n"
        "from decimal import Decimal, getcontext\\n"
        "third = Decimal(1) / 3; getcontext().prec = 4; del Decimal, getcontext",
        globals(),
    )
    print(received.collect(store))
    assert (received.notices, "IPython" in sys.modules) == ([], False)

work()
"""


def test_a_round_trip_never_imports_ipython(tmp_path):
    (tmp_path / "submitter.py").write_text(COMMON + SUBMITTER)
    (tmp_path / "job.py").write_text(COMMON + JOB)
    output = subprocess.check_output([sys.executable, "submitter.py"], cwd=tmp_path, text=True)
    assert output.splitlines() == [
        "['Model', 'RATE', 'gone', 'model'] [] []",
        "['other', 'third', 'model'] ['gone'] [] []",
        "[2] True 0.333 4 False",
    ]
