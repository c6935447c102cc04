"""Which build of torch, JAX or TensorFlow a job gets."""

import os

import pytest
from gpus import A100, B200, H100, V100, fake_torch_index, make_torch, write_driver
from software import PYTHON, Venv, last_log, make_wheel, run

from jupyterlab_jobs.blobs import BlobStore
from jupyterlab_jobs.environments.context import CommandResult
from jupyterlab_jobs.environments.gpu.builds import builds_for
from jupyterlab_jobs.environments.gpu.devices import GpuModel
from jupyterlab_jobs.environments.gpu.targets import Target
from jupyterlab_jobs.environments.install.build_selector import BuildSelector
from jupyterlab_jobs.environments.install.installer import Installer
from jupyterlab_jobs.model.errors import JobsError
from jupyterlab_jobs.model.software import Package, PackageIndex, Role, SiteSoftware, Software

LIST = "import importlib.metadata as m; print(*sorted(f'{d.name}={d.version}' for d in m.distributions()))"  # noqa: E501
ALL = ("torch", "jax", "tensorflow")


def label(build):
    line = build.lines["torch"]
    return "PyPI" if "!=" in line else line.partition("+")[2]


@pytest.mark.parametrize(
    ("version", "gpu", "labels"),
    [
        ("2.13.0+cpu", GpuModel("V100", 70, 535), "cu126"),
        ("2.13.0", GpuModel("V100", 70, 580), "cu126"),
        ("2.13.0+cu130", GpuModel("P100", 60, 580), "cu126"),
        ("2.13.0", GpuModel("A100", 80, 550), "cu126 cu129"),
        ("2.13.0+cpu", GpuModel("H100", 90, 580), "PyPI cu130 cu126 cu132 cu129"),
        ("2.13.0+cu126", GpuModel("H100", 90, 580), "cu126 cu130 cu132 cu129 PyPI"),
        ("2.13.0+cu126", GpuModel("B200", 100, 580), "PyPI cu130 cu132 cu129"),
        ("2.11.0", GpuModel("RTX 5090", 120, 570), "cu128"),
        ("2.10.0", GpuModel("V100", 70, 535), "PyPI cu128 cu126"),
        ("2.11.0", GpuModel("V100", 70, 535), "cu126"),
        ("2.8.0", GpuModel("P100", 60, 535), "cu126"),
        ("2.7.1", GpuModel("T4", None, 470), "cu118"),
        ("2.5.1+rocm6.2", GpuModel("A100", 80, 535), "PyPI cu124 cu121 cu118"),
        ("2.6.0", GpuModel("B200", 100, 580), ""),
        ("2.13.0", GpuModel("T4", 75, 470), ""),
        ("2.15.0", GpuModel("V100", 70, 580), ""),
        ("2.19.1", GpuModel("H100", 90, 590), "PyPI cu132 cu130"),
        ("2.13.0+cu126", GpuModel(is_amd=True), "rocm7.2"),
        ("2.13.0", GpuModel(), "cu126"),
        ("2.13.0", GpuModel(capability=100), "PyPI cu130 cu132 cu129"),
        ("2.13.0+cu126", None, "cpu PyPI"),
        ("2.16.0.dev20261201+cu132", GpuModel("H100", 90, 580), ""),
    ],
)
def test_the_builds_of_torch_that_suit_a_gpu(version, gpu, labels):
    builds = builds_for({"torch": version}, gpu, used=ALL, may_use_torch_index=False)
    assert [label(build) for build in builds if build.suits] == labels.split()
    assert not any(build.torch_index for build in builds)


def test_older_pypi_wheels_of_torch_for_arm_do_not_suit_a_gpu():
    builds = builds_for({"torch": "2.9.0"}, GpuModel("GH200", 90, 570), used=ALL, machine="aarch64")
    assert {label(build) for build in builds if build.suits} == {"cu128", "cu126"}


JAX, TENSORFLOW = {"jaxlib": "0.10.2"}, {"tensorflow": "2.22.1"}
JAX_12, AND_CUDA = "jax-cuda12-plugin[with-cuda]==0.10.2", "tensorflow[and-cuda]==2.22.1"


@pytest.mark.parametrize(
    ("versions", "gpu", "lines"),
    [
        (JAX, GpuModel("V100", 70, 580), [JAX_12]),
        (JAX, GpuModel(is_amd=True), ["jax-rocm7-plugin==0.10.2.*"]),
        (JAX, GpuModel("T4", 75, 470), None),
        (JAX | TENSORFLOW, None, None),
        ({"tensorflow-cpu": "2.22.1"}, GpuModel("A100", 80, 535), [AND_CUDA]),
        ({"tensorflow-macos": "2.15.0"}, None, ["tensorflow==2.15.0"]),
        (
            JAX | {"torch": "2.13.0+cu130", "torchaudio": "2.11.0"},
            GpuModel("H100", 90, 580),
            [
                "torch==2.13.0+cu130",
                "torchaudio==2.11.0+cu130",
                "jax-cuda13-plugin[with-cuda]==0.10.2",
            ],
        ),
        (
            JAX | TENSORFLOW | {"torch": "2.13.0"},
            GpuModel("H100", 90, 580),
            ["torch==2.13.0+cu126", JAX_12, AND_CUDA],
        ),
    ],
)
def test_jax_and_tensorflow_get_libraries_of_the_same_cuda_as_torch(versions, gpu, lines):
    builds = builds_for(versions, gpu, used=ALL)
    assert (list(builds[0].lines.values()) if builds else None) == lines


def test_a_framework_that_only_may_be_loaded_gets_no_gpu_libraries():
    assert not builds_for(JAX | TENSORFLOW, GpuModel("H100", 90, 580), used=["torch"])


class FakeUv:
    """Stands in for uv, which would have to reach PyTorch's index."""

    def __init__(self, torch_index_error=""):
        self.asked, self._torch_index_error = [], torch_index_error

    def run(self, command, env, logged=False):
        options = dict(word.partition("=")[::2] for word in command)
        if backend := options.get("--torch-backend"):
            self.asked.append(backend)
            return CommandResult(bool(self._torch_index_error), "", self._torch_index_error)
        with open(f"{options['--directory']}/requirements.txt") as lines:  # noqa: PTH123
            return CommandResult("!=" not in lines.read(), "", "")

    def log(self, message):
        pass


def choose(tmp_path, uv, target, site=None, index=None, **variables):
    installer = Installer(BlobStore(tmp_path / "blobs"), site or SiteSoftware(), uv, {}, variables)
    software = Software(
        packages=[Package("torch", "2.13.0", Role.USED)], index=index or PackageIndex()
    )
    return BuildSelector(installer.with_index(software.index), software, PYTHON, target).choose(
        lambda _: False
    )


def test_the_torch_index_is_used_unless_another_is_named(tmp_path):
    v100 = Target(GpuModel("V100", 70, 535))
    for target, wanted in ((v100, "cu126"), (Target(), "cpu")):
        build = choose(tmp_path, FakeUv(), target)
        assert (label(build), build.torch_index) == (wanted, wanted)
    private = PackageIndex(extra_urls=["http://127.0.0.1/private"])
    assert choose(tmp_path, FakeUv(), v100, index=private).torch_index == "cu126"

    uv, mirror = FakeUv(), "http://127.0.0.1/simple"
    assert label(choose(tmp_path, uv, v100, SiteSoftware(index_url=mirror))) == "PyPI"
    assert label(choose(tmp_path, uv, v100, UV_DEFAULT_INDEX=mirror)) == "PyPI"
    assert not choose(tmp_path, uv, v100, UV_TORCH_BACKEND="cu118").lines
    assert not choose(
        tmp_path, uv, v100, index=PackageIndex(extra_urls=[f"{mirror}/whl/cu118"])
    ).lines
    assert not uv.asked


def test_an_index_that_is_out_of_reach_is_asked_once(tmp_path):
    uv, a100 = FakeUv("error: Failed to fetch"), GpuModel("A100", 80, 550)
    assert label(choose(tmp_path, uv, Target(a100))) == "PyPI"
    assert uv.asked == ["cu126"]
    with pytest.raises(JobsError, match="Submit it again: the login node now knows the card"):
        choose(tmp_path, uv, Target(a100, is_unexpected=True))


@pytest.fixture
def wheels(tmp_path, home, monkeypatch):
    folder = tmp_path / "wheels"
    folder.mkdir()
    monkeypatch.setenv("UV_OFFLINE", "1")
    monkeypatch.setenv("UV_FIND_LINKS", folder.as_uri())
    monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path / "uv"))
    return folder


@pytest.fixture
def venv(tmp_path, wheels, configure, monkeypatch):
    venv = Venv(tmp_path / "venv", wheels)
    configure("")
    write_driver(tmp_path / "driver", V100)
    monkeypatch.setenv("PATH", f"{venv.folder}/bin:{tmp_path}/driver:{os.environ['PATH']}")
    return venv


def installed(modules, *options, python=("--python", PYTHON)):
    return run(*python, *options, "python", "-c", f"import {modules}; {LIST}").stdout.split()


@pytest.mark.own_service
def test_torch_is_installed_for_the_gpu_and_cached_by_its_build(venv, wheels, client, tmp_path):
    make_torch(wheels, "")
    venv.install("torchvision")
    make_torch(wheels, "cpu", "cu126")
    old = ["nvidia-cudnn-cu12=1.0", "torch=2.13.0+cu126", "torchvision=0.28.0+cu126"]
    assert installed("torchvision", "--gpus", 1) == old
    assert "For Tesla V100-SXM2-32GB (compute capability 7.0, driver 535)" in last_log(client)
    assert installed("torchvision", "--gpus", 0) == ["torch=2.13.0+cpu", "torchvision=0.28.0+cpu"]

    write_driver(tmp_path / "driver", H100)
    assert installed("torchvision") == old  # It sees the GPU without asking for it.
    assert "Building" not in last_log(client)
    write_driver(tmp_path / "driver", B200)
    new = ["nvidia-cudnn-cu13=1.0", "torch=2.13.0", "torchvision=0.28.0"]
    assert installed("torchvision", "--gpus", 1) == new
    assert "torch=2.13.0+cpu" in installed("torch", "--pip", "torch==2.13.0+cpu")


@pytest.mark.on_demand
@pytest.mark.own_service
def test_a_build_that_pypi_lacks_comes_from_the_torch_index(
    venv, wheels, tmp_path, monkeypatch, need
):
    need("openssl", "openssl")
    make_torch(wheels, "")
    venv.install("torchvision")
    make_torch(served := tmp_path / "served", "cu126")
    for wheel in served.glob("*.whl"):
        name = wheel.name.partition("-")[0].replace("_", "-")
        project = served / ("whl/cu126" if "torch" in name else "simple") / name
        project.mkdir(parents=True)
        wheel.rename(project / wheel.name)
    monkeypatch.delenv("UV_OFFLINE")
    with fake_torch_index(served) as variables:
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setenv("UV_HTTP_RETRIES", "0")
        found = installed("torchvision", "--gpus", 1)
    assert found == ["nvidia-cudnn-cu12=1.0", "torch=2.13.0+cu126", "torchvision=0.28.0+cu126"]


@pytest.mark.own_service
def test_a_torch_that_pip_brings_suits_the_gpu_too(venv, wheels):
    make_torch(wheels, "", "cpu", "cu126", "cu130")
    make_wheel(wheels, "trainer", needs=["torch"])
    for python in (("--python", PYTHON), ()):
        assert "torch=2.13.0+cu126" in installed("sys", "--pip", "trainer", python=python)
    venv.install("torch==2.13.0+cpu")
    assert "torch=2.13.0+cpu" in installed("sys", "--pip", "trainer", python=())


@pytest.mark.own_service
def test_a_site_with_no_build_for_the_gpu_says_which_to_get(venv, wheels, tmp_path):
    make_torch(wheels, "")
    venv.install("torch")
    for gpu, cause in (
        (A100, "the driver is too old for CUDA 13.0"),
        ((V100[0], "580.65.06", "7.0"), "has no kernels for the card"),
    ):
        write_driver(tmp_path / "driver", gpu)
        code = "import torch; print('ran')"
        done = run("--python", PYTHON, "--gpus", 1, "python", "-c", code, code=1)
        assert not done.stdout
        assert cause in done.stderr
        assert "Use torch 2.13.0+cu126" in done.stderr


@pytest.mark.own_service
def test_jax_and_tensorflow_get_their_gpu_libraries_only_with_a_gpu(venv, wheels):
    for name in ("nvidia-cublas-cu12", "nvidia-cublas", "jaxlib", "tensorflow-cpu"):
        make_wheel(wheels, name, files={"tensorflow.py": ""} if "flow" in name else None)
    make_wheel(wheels, "tensorflow", needs=["nvidia-cublas-cu12; extra == 'and-cuda'"])
    for major, library in ((12, "nvidia-cublas-cu12"), (13, "nvidia-cublas")):
        make_wheel(wheels, f"jax-cuda{major}-plugin", needs=[f"{library}; extra == 'with-cuda'"])
    make_wheel(
        wheels,
        "jax",
        needs=[
            "jaxlib",
            "jax-cuda13-plugin[with-cuda]; extra == 'cuda13'",
            "torch; extra == 'data'",
        ],
    )
    make_torch(wheels, "")  # JAX may load it, and its CUDA 13 would displace the others' 12.
    venv.install("jax[cuda13]", "tensorflow-cpu", "torch")
    assert installed("jax, tensorflow", "--gpus", 1) == [
        f"{name}=1.0"
        for name in ("jax-cuda12-plugin", "jax", "jaxlib", "nvidia-cublas-cu12", "tensorflow")
    ]
    make_torch(wheels, "cpu")
    assert installed("jax", "--gpus", 0) == ["jax=1.0", "jaxlib=1.0", "torch=2.13.0+cpu"]


@pytest.mark.own_service
def test_an_optional_requirement_keeps_the_extras_that_are_installed(venv, wheels):
    needs = ["plugin[fast]; extra == 'a'", "plugin[huge]; extra == 'b'"]
    make_wheel(wheels, "app", needs=needs)
    make_wheel(wheels, "plugin", needs=["speed; extra == 'fast'", "bulk; extra == 'huge'"])
    for name in ("speed", "bulk"):
        make_wheel(wheels, name)
    venv.install("app[a]")
    assert installed("app") == ["app=1.0", "plugin=1.0", "speed=1.0"]
