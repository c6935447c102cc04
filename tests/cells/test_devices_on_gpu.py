"""A notebook and a job of which only one sees the GPU. These need a real one."""

import shutil

import pytest
from cells.test_trainers import HUGGING_FACE

pytestmark = [
    pytest.mark.own_service,
    pytest.mark.on_demand,
    pytest.mark.skipif(not shutil.which("nvidia-smi"), reason="there is no GPU"),
]

# Hidden from this kernel's torch alone: the service and its jobs still find the card.
BLIND = """
import os
os.environ["CUDA_VISIBLE_DEVICES"] = ""
import torch
torch.cuda.is_available()
del os.environ["CUDA_VISIBLE_DEVICES"]
"""
SET_UP = """
import torch
device = "cuda" if torch.cuda.is_available() else "cpu"
model = torch.nn.Linear(2, 1, bias=False).to(device)
X = torch.randn(256, 2, device=device)
y = X @ torch.tensor([[2.0], [-3.0]], device=device)
optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
def step():
    optimizer.zero_grad()
    (loss := (model(X) - y).square().mean()).backward()
    optimizer.step()
    return loss
step()
"""
TRAIN = "for _ in range(500): loss = step()\nprint(device, loss.device.type)"
AFTER = "device, step().device.type, model.weight.round(decimals=1).tolist()"


@pytest.fixture(autouse=True)
def _real_gpus(configure):
    configure("")


def test_a_model_from_a_notebook_with_no_gpu_trains_on_one(kernel):
    kernel.run(BLIND)
    kernel.run(SET_UP)
    assert kernel.run(f"%%remote_job --gpus 1\n{TRAIN}").stdout == "cuda cuda\n"
    assert kernel.value(AFTER) == "('cpu', 'cpu', [[2.0, -3.0]])"


def test_a_model_from_a_notebook_with_a_gpu_trains_without_one(kernel):
    kernel.run(SET_UP)
    assert kernel.run(f"%%remote_job --gpus 0\n{TRAIN}").stdout == "cpu cpu\n"
    assert kernel.value(AFTER) == "('cuda', 'cuda', [[2.0, -3.0]])"


def test_a_trainer_from_a_notebook_with_no_gpu_trains_on_one(kernel):
    pytest.importorskip("accelerate")
    kernel.run(BLIND)
    kernel.run(HUGGING_FACE)
    shown = kernel.run("%%remote_job --gpus 1\ntrainer.train(); print(model.device.type)")
    assert shown.stdout.endswith("cuda\n")
    assert kernel.value("model.device.type, trainer.evaluate()['eval_accuracy']") == "('cpu', 1.0)"
