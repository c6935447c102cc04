"""A job with GPUs gets the right cards, and fails at once if its framework cannot use them."""

import os
import shutil
import subprocess

import pytest
from gpus import A100, V100, make_torch, uuid, write_driver
from software import Venv, make_wheel, run

from jupyterlab_jobs.backends.local.machine import Machine, MachineSettings, installed_gpus
from jupyterlab_jobs.environments.gpu.check import ProbeResult, explain
from jupyterlab_jobs.environments.gpu.devices import GpuModel, visible_gpus, visible_uuids
from jupyterlab_jobs.environments.gpu.frameworks import find_frameworks, frameworks_of
from jupyterlab_jobs.environments.installed import InstalledPackages
from jupyterlab_jobs.model.job import Reason
from jupyterlab_jobs.model.software import Software

# It numbers the cards the other way round, as CUDA does when the second is the faster.
LIBCUDA = """
#include <stdlib.h>
#include <string.h>
int cuInit(int flags) { return 0; }
int cuDeviceGet(int *device, int number) {
    *device = 1 - atoi(getenv("CUDA_VISIBLE_DEVICES"));
    return number > 0;
}
int cuDeviceGetUuid(char *uuid, int device) { memset(uuid, 0, 16); uuid[3] = device; return 0; }
"""


@pytest.fixture
def driver(tmp_path, monkeypatch):
    write_driver(tmp_path / "driver", V100, A100)
    monkeypatch.setenv("PATH", f"{tmp_path}/driver:{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    installed_gpus.cache_clear()
    yield tmp_path / "driver"
    installed_gpus.cache_clear()


@pytest.mark.own_service
def test_a_job_and_each_of_its_workers_get_their_gpus_by_uuid(driver, configure):
    configure(f"backends: {{local: {{cpus: 2, gpu-ids: ['1', '{uuid(0)[:12]}']}}}}")
    show = ("sh", "-c", "echo $CUDA_VISIBLE_DEVICES")
    assert run("--gpus", 1, *show).stdout == f"{uuid(1)}\n"
    output = run("--gpus", 1, "--workers", 2, "--launcher", "plain", *show).stdout
    assert sorted(output.splitlines()) == [f"[rank 0] {uuid(1)}", f"[rank 1] {uuid(0)}"]


def test_gpu_numbers_follow_cuda_and_not_nvidia_smi(driver, need):
    need("gcc", "gcc")
    command = ["gcc", "-shared", "-fPIC", "-xc", "-", "-o", driver / "libcuda.so.1"]
    subprocess.run(command, input=LIBCUDA, text=True, check=True)
    env = {**os.environ, "LD_LIBRARY_PATH": str(driver), "CUDA_VISIBLE_DEVICES": "0"}
    machine = Machine(MachineSettings(name="local", type="local"))
    assert machine.usable_gpus(env) == ["1"]
    assert visible_gpus(env) == [GpuModel(A100[0], 80, 550)]
    assert machine.usable_gpus(env | {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}) == ["0"]
    assert visible_uuids(env | {"CUDA_VISIBLE_DEVICES": "MIG-1"}) == ["MIG-1"]
    assert not visible_gpus(env | {"CUDA_VISIBLE_DEVICES": "-1"})


@pytest.mark.skipif(bool(shutil.which("nvidia-smi")), reason="torch may find a real GPU")
@pytest.mark.own_service
def test_a_cell_with_the_cpu_build_of_torch_fails_before_it_runs(driver, configure, kernel, client):
    configure("")
    shown = kernel.fail("%%remote_job --gpus 1\nimport torch\nprint('ran')")
    assert "ran" not in shown.stdout
    assert "cannot use the job's GPU, Tesla V100" in shown.traceback
    assert client.jobs()[0].reason is Reason.SETUP_FAILED


@pytest.mark.own_service
def test_only_a_job_that_depends_on_the_framework_is_failed(driver, configure, tmp_path, write):
    configure("backends: {local: {cpus: 2}}")
    wheels = tmp_path / "wheels"
    make_torch(wheels, "cpu")
    make_wheel(wheels, "fit", needs=["torch"])
    make_wheel(wheels, "cupy")
    venv = Venv(tmp_path / "venv", wheels)
    venv.install("fit", "cupy")
    env = {**os.environ, "PATH": f"{venv.folder}/bin:{os.environ['PATH']}"}

    def job(modules, *options, code=0):
        script = f"import {modules}; print('ran')"
        done = run("--gpus", 1, *options, "python", "-c", script, code=code, env=env)
        assert ("ran" in done.stdout) == (not code)
        return done.stderr

    assert "it is a build without CUDA. Use torch 2.13.0+cu126" in job("fit", code=1)
    assert "without CUDA" in job("torch", "--workers", 2, "--launcher", "plain", code=1)
    assert "another of its libraries uses the GPU" in job("torch, cupy")
    assert not job("json")
    assert not job("torch", "--env", "JUPYTERLAB_JOBS_GPU_CHECK=0")
    write({"go.sh": "true . other/bin/activate\npython -c 'import torch'"})
    assert "may choose other software" in run("--gpus", 1, "sh", "go.sh", env=env).stderr


@pytest.mark.parametrize(
    ("imports", "strings", "env", "frameworks"),
    [
        ("numpy", "", {}, ""),
        ("torch.nn jax", "", {}, "jax torch"),
        ("transformers", "", {}, "torch"),
        ("keras", "", {}, "tensorflow"),
        ("keras", "", {"KERAS_BACKEND": "jax"}, "jax"),
        ("keras", "KERAS_BACKEND torch", {}, "torch"),
        ("torch xgboost", "cuda", {}, "other torch"),
        ("torch xgboost", "cuda cpu", {}, "torch"),
        ("torch xgboost", "", {}, "torch"),
        ("flax", "", {}, ""),  # the user's own module
    ],
)
def test_the_frameworks_that_a_job_uses(imports, strings, env, frameworks):
    software = Software(imports=imports.split())
    found = find_frameworks(software, InstalledPackages([]), strings.split(), own=["flax"])
    assert frameworks_of(Software(frameworks=found), env) == set(frameworks.split())


@pytest.mark.parametrize(
    ("result", "card", "words"),
    [
        (ProbeResult("torch", "2.13.0", "13.0"), GpuModel("T4", 75, 470), "--pip 'torch==2.7.*'"),
        (
            ProbeResult("torch", "2.13.0", "13.0"),
            GpuModel(is_amd=True),
            "NVIDIA's GPUs. Use torch 2.13.0+rocm",
        ),
        (
            ProbeResult("torch", "2.13.0", "12.6", error="out of memory"),
            GpuModel(),
            "Free the card",
        ),
        (
            ProbeResult("torch", "2.13.0", "12.6", error="Found no driver"),
            None,
            "Check `nvidia-smi`",
        ),
        (
            ProbeResult("jax", "0.10.2", has_gpu_build=False),
            GpuModel(),
            "--pip 'jax[cuda12]==0.10.2'",
        ),
        (ProbeResult("jax", "0.10.2", "13"), GpuModel("V100", 70, 580), "no kernels for the card"),
        (
            ProbeResult("tensorflow", "2.22.1", stderr="Cannot dlopen"),
            GpuModel(),
            "libraries are missing",
        ),
    ],
)
def test_a_failure_names_its_cause_and_remedy(result, card, words):
    assert words in explain(result, card, {}, "x86_64")
