"""Jobs on a real NVIDIA GPU. They need one, and a build of torch that can use it."""

import shutil
import subprocess

import pytest
from software import PYTHON
from support import cli, cli_json, detach, log_of, until

from jupyterlab_jobs.model.job import Reason

pytestmark = [
    pytest.mark.own_service,
    pytest.mark.on_demand,
    pytest.mark.skipif(not shutil.which("nvidia-smi"), reason="there is no GPU"),
]

SET_UP = """
import torch
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(2, 1, bias=False))
X = torch.randn(256, 2)
y = X @ torch.tensor([[2.0], [-3.0]])
"""
TRAIN = """
optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
for _ in range(300):
    optimizer.zero_grad()
    (loss := (net(X.cuda()) - y.cuda()).square().mean()).backward()
    optimizer.step()
print(loss.device)
"""
DISTRIBUTE = """torch.distributed.init_process_group('nccl')
net = torch.nn.parallel.DistributedDataParallel(model.cuda())"""
WEIGHTS = "model[0].weight.device.type, model[0].weight.round(decimals=2).tolist()"


@pytest.fixture(autouse=True)
def _real_gpus(configure):
    configure("")


@pytest.mark.parametrize(
    ("options", "start"),
    [
        ("", "net = model.cuda()"),
        (
            "--launcher torchrun",
            DISTRIBUTE,
        ),
    ],
)
def test_a_model_trained_with_cuda_loads_where_no_gpu_is_visible(
    new_kernel, monkeypatch, options, start
):
    kernel = new_kernel()
    kernel.run(SET_UP)
    shown = kernel.run(f"%%remote_job --gpus 1 {options}\n{start}{TRAIN}")
    assert shown.stdout.endswith("cuda:0\n")
    assert kernel.value(WEIGHTS) == "('cuda', [[2.0, -3.0]])"

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    blind = new_kernel()
    blind.run(SET_UP)
    assert "now on the CPU" in blind.run(f"%job pull {shown.job_id}").stderr
    assert blind.value(WEIGHTS) == "('cpu', [[2.0, -3.0]])"
    assert blind.value("torch.cuda.is_available(), torch.allclose(net(X), y, atol=1e-3)") == (
        "(False, True)"
    )


def test_a_gpu_is_given_to_one_job_at_a_time_and_measured(client, write, gate):
    busy = "import torch, time\nx = torch.ones(8192, 8192, device='cuda')\nend = time.time() + 8\n"
    write({"busy.py": f"{busy}while time.time() < end: (x @ x).sum().item()\n{gate.py}"})
    count = cli_json("instances")["backends"][0]["nodes"][0]["total"]["gpus"]
    holder = cli("run", "--detach", "--gpus", count, "--", "python", "busy.py").stdout.strip()
    waiter = detach("echo $CUDA_VISIBLE_DEVICES", "--gpus", 1)
    until(lambda: client.get(waiter).reason is Reason.RESOURCES)
    blind = "import torch; print(torch.cuda.is_available())"
    assert cli("run", "--gpus", 0, "--", "python", "-c", blind).stdout == "False\n"
    gate.open()
    job = client.wait(holder)
    print(job.gpu_model, job.usage)
    assert job.gpu_model.startswith(("NVIDIA", "Tesla"))
    assert job.usage.gpu_percent > 20 / count
    assert job.usage.peak_gpu_memory > 256 << 20
    client.wait(waiter)
    assert log_of(client, waiter).startswith("GPU-")


def test_torch_gets_the_gpu_that_the_job_was_given(client):
    code = "import torch; print(torch.cuda.get_device_properties(0).uuid)"
    seen = cli("run", "--quiet", "--gpus", 1, "--", "python", "-c", code).stdout.strip()
    asked = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
    given = subprocess.check_output([*asked, f"--id={client.jobs()[0].gpu_ids[0]}"], text=True)
    assert given.strip() == f"GPU-{seen}"


@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    ("package", "code"),
    [
        ("torch", "import torch; print(torch.ones(2).cuda().sum().device.type == 'cuda')"),
        ("jax", "import jax; print(jax.numpy.ones(2).sum().device.platform == 'gpu')"),
        ("tensorflow", "import tensorflow as tf; print('GPU' in (tf.ones(2) + 1).device)"),
    ],
)
def test_the_build_that_is_chosen_computes_on_the_gpu(package, code):
    """It downloads several gigabytes for each."""
    options = ("--python", PYTHON, "--pip", package, "--gpus", 1)
    assert cli("run", "--quiet", *options, "--", "python", "-c", code).stdout == "True\n"


def test_a_build_without_cuda_fails_before_the_code_runs():
    options = ("--python", PYTHON, "--pip", "tensorflow-cpu", "--gpus", 1)
    done = cli("run", *options, "--", "python", "-c", "import tensorflow; print('ran')", code=1)
    assert (done.stdout, "a build without CUDA" in done.stderr) == ("", True)
