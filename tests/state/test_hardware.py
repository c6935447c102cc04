"""A notebook and a job with different hardware.

There is no GPU here. A small module named `torch` answers as the test says, and tensors "move" to
`cpu:1`, which copies their memory as a GPU would. tests/cells/test_devices_on_gpu.py uses a real
one.
"""

import pytest

FAKE_TORCH = """
import os, types
def _count(): return int(open("gpus").read())
_gpus = _count()
cuda = types.SimpleNamespace(is_available=lambda: _gpus > 0, device_count=lambda: _gpus)
mps = types.SimpleNamespace(is_available=lambda: False)
backends = types.SimpleNamespace(mps=mps)
class device:
    def __init__(self, name): self.type = name
    def __str__(self): return self.type
    __repr__ = __str__
"""
CONFIG = """
import torch
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
HALF = DEVICE == "cuda"
def where(device=DEVICE): return device, DEVICE
"""
CHOICES = """
import argparse, dataclasses, functools, torch, config
from config import DEVICE as imported
plain = "cuda" if torch.cuda.is_available() else "cpu"
wrapped = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
if torch.cuda.is_available():
    branched = "cuda"
    print("Found a GPU")
elif torch.backends.mps.is_available():
    branched = "mps"
else:
    branched = "cpu"
defaulted, size = "cpu", 8
if torch.cuda.device_count() > 0:
    defaulted = "cuda"
    size *= 4
args = argparse.Namespace(no_cuda=False)
args.cuda = not args.no_cuda and torch.cuda.is_available()
flagged = torch.device("cuda" if args.cuda else "cpu")
@functools.cache
def get_device():
    if torch.cuda.is_available(): return "cuda"
    return "cpu"
helped = get_device()
table = {"device": plain, "offload": "cpu", "lr": 1}; table["lr"] = 2
class CFG:
    device = plain
@dataclasses.dataclass(frozen=True)
class Settings:
    device: str = plain
    half: bool = torch.cuda.is_available()
settings = Settings()
class Agent:
    def __init__(self): self.device = "cuda" if torch.cuda.is_available() else "cpu"
agent = Agent()
def set_up():
    global seeded
    seeded = True
    return "cuda" if torch.cuda.is_available() else "cpu"
prepared = set_up(); workers = 4 if prepared == "cuda" and agent.device == "cuda" else 0
def predict(x=1, device=plain): return device
literal = "cuda" if torch.cuda.is_available() else "cpu"
literal = "cpu"
"""
REPORT = """(plain, wrapped, branched, defaulted, size, flagged, helped, get_device(), table,
    CFG.device, settings, Settings(), agent.device, predict(), literal, imported, config.HALF,
    config.where(), prepared, workers)"""


@pytest.fixture
def gpus(notebook, monkeypatch):
    """Sets how many the processes that import torch from now on will see."""
    installed = notebook.root / "site-packages"
    installed.mkdir()
    (installed / "torch.py").write_text(FAKE_TORCH)
    (notebook.folder / "config.py").write_text(CONFIG)
    first = f"import sys; sys.path.insert(0, {str(installed)!r})"

    def set_count(count):
        (notebook.folder / "gpus").write_text(str(count))
        notebook.run(first)

    return set_count


@pytest.mark.parametrize(("here", "there"), [(0, 1), (1, 0)])
def test_a_job_has_what_the_notebook_would_have_chosen_on_its_machine(notebook, gpus, here, there):
    gpus(there)
    notebook.run(CHOICES)
    expected = notebook.run(REPORT)
    notebook.restart()
    gpus(here)
    notebook.run(CHOICES)
    before = notebook.run(REPORT)
    gpus(there)
    job = notebook.work(notebook.send(REPORT, gpus=there))
    assert (job.error, job.value) == (None, expected)
    assert before != expected
    notebook.pull(job, waited=True)
    assert notebook.run(REPORT) == before


def test_a_device_that_a_job_chose_is_chosen_again_here(notebook, gpus):
    gpus(0)
    notebook.run("import torch")
    gpus(1)
    job = notebook.detach("had = torch.cuda.is_available(); device = 'cuda' if had else 'cpu'")
    notebook.pull(job, waited=True)
    assert notebook.run("had, device") == "(True, 'cpu')"
    assert notebook.detach("device").value == "'cuda'"


def test_what_cannot_be_chosen_again_is_refused(notebook, gpus):
    gpus(0)
    notebook.run(
        "import torch\nclass Loader:\n    def __init__(self, **options): self.options = options\n"
        "use_cuda = torch.cuda.is_available()\nfast = Loader(pin_memory=use_cuda)\n"
        "loader = Loader(batch_size=64 if use_cuda else 4)"
    )
    with pytest.raises(notebook.error, match=r"(?s)loader was set up .*Move that.*Nothing was sub"):
        notebook.send("loader", gpus=1)
    gpus(1)
    with pytest.raises(notebook.error, match="loader was set up for the notebook's hardware"):
        notebook.detach("loader")
    assert notebook.work(notebook.send("fast, loader", gpus=1, extra=["loader"])).error is None


def test_models_and_tensors_follow_the_device_and_come_back(notebook):
    notebook.preload("torch")
    notebook.run(
        "import os, torch\n"
        "device = 'cpu:1' if os.environ.get('CUDA_VISIBLE_DEVICES') == 'mine' else 'cpu'\n"
        "model = torch.nn.Linear(1, 1, bias=False); model.to(device)\n"
        "X, kept = torch.ones(4, 1, device=device), torch.ones(4, 1); head = X[:1]\n"
        "optimizer = torch.optim.SGD(model.parameters(), lr=0.25, momentum=0.1)\n"
        "def step():\n    optimizer.zero_grad()\n"
        "    (model(X) - 3).square().mean().backward(); optimizer.step()\n"
        "step(); address = model.weight.data_ptr()\n"
        "from jupyterlab_jobs.state.hardware import move"
    )
    sent = notebook.send(
        "for _ in range(50): step()\nX += 1\n"
        "import gc; (mover,) = [o for o in gc.get_objects() if type(o) is move.TensorMover]\n"
        "momentum = optimizer.state[model.weight]['momentum_buffer']\n"
        "print([id(t) in mover._tensors for t in (model.weight, X, momentum, kept)], head.item())\n"
        "del mover"
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "mine")
        job = notebook.work(sent)
    assert (job.error, job.stdout) == (None, "[True, True, True, False] 2.0\n")
    assert notebook.pull(job, waited=True).errors == []
    assert (
        notebook.run(
            "device, round(model.weight.item(), 3), head.item(), model.weight.data_ptr() == address"
        )
        == "('cpu', 3.0, 2.0, True)"
    )
