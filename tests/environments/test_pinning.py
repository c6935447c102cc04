"""Which packages a job is found to need, from what is really installed."""

import json
import os
import shutil
from dataclasses import replace

import pytest
from software import PYTHON, Venv, make_wheel

from jupyterlab_jobs.blobs import BlobStore
from jupyterlab_jobs.capture.preview import format_preview
from jupyterlab_jobs.capture.work.command import CommandWork
from jupyterlab_jobs.environments.choice import needs_building, needs_uv
from jupyterlab_jobs.environments.install.uv_binary import uv_blob
from jupyterlab_jobs.environments.installed import missing_package_hints
from jupyterlab_jobs.environments.pinning import pin_for_remote
from jupyterlab_jobs.model.errors import InputError, JobsError
from jupyterlab_jobs.model.job import ResolvedPlacement, Resources
from jupyterlab_jobs.model.software import Role, SiteSoftware
from jupyterlab_jobs.options.definitions import Options


@pytest.fixture(scope="module")
def venv(tmp_path_factory):
    root = tmp_path_factory.mktemp("pinning")
    wheels = root / "wheels"
    frames = [
        "base[fast]",
        "sheets; extra == 'excel'",
        "absent; extra == 'excel'",
        "checker; extra == 'test'",
        "checker; extra == 'all'",
        "windows-only; sys_platform == 'win32'",
    ]
    make_wheel(wheels, "Data-Frames", needs=frames, files={"frames/__init__.py": ""})
    make_wheel(wheels, "base", "2.0", needs=["speed; extra == 'fast'"])
    make_wheel(wheels, "cloud-a", files={"cloud/a/__init__.py": ""})
    make_wheel(wheels, "cloud-b", files={"cloud/b/__init__.py": ""})
    make_wheel(wheels, "tool", scripts={"train-it": "tool:main"})
    make_wheel(wheels, "framework", "2.0+cu118", needs=["nvidia-blas", "base"])
    for name in ("sheets", "checker", "windows-only", "speed", "nvidia-blas", "condaed"):
        make_wheel(wheels, name)
    venv = Venv(root / "venv", wheels)
    venv.install(*{wheel.name.partition("-")[0] for wheel in wheels.iterdir()})
    info = venv.site / "condaed-1.0.dist-info"
    (info / "INSTALLER").write_text("conda\n")
    (info / "direct_url.json").write_text(json.dumps({"url": "file:///build/x", "dir_info": {}}))
    (venv.site / "loose.py").touch()
    return venv


@pytest.fixture
def store(tmp_path):
    return BlobStore(tmp_path / "home" / "blobs")


@pytest.fixture
def capture(venv, folder, store, monkeypatch):
    monkeypatch.setenv("PATH", f"{venv.folder}/bin:{os.environ['PATH']}")

    def draft(*command, is_remote=True, **options):
        placement = ResolvedPlacement("far", None, Resources(), is_remote=is_remote)
        return CommandWork(Options(**options), list(command)).capture(placement, store)

    return draft


def roles(spec):
    return {package.name: package.role for package in spec.software.packages}


def test_a_script_needs_what_it_imports_and_what_that_needs_or_may_load(capture, write):
    write({"train.py": "import json, helper", "helper.py": "def load():\n    import frames.io"})
    draft = capture("python", "train.py")
    assert roles(draft.spec) == {
        "data-frames": Role.USED,
        "sheets": Role.OPTIONAL,
        "base": Role.INDIRECT,
        "speed": Role.INDIRECT,
    }
    assert draft.spec.software.python_version == PYTHON
    assert "data-frames may load it, optional" in format_preview(draft)


@pytest.mark.parametrize(
    ("command", "names"),
    [
        (["python", "-c", "import cloud.b"], {"cloud-b"}),
        (["python", "-m", "sheets"], {"sheets"}),
        (
            ["sh", "-c", "cd . && python -u -m sheets; python -c 'import speed'"],
            {"sheets", "speed"},
        ),
        (["train-it", "--fast"], {"tool"}),
        (["sh", "go.sh"], {"tool", "speed"}),
        (["python", "-c", "import framework"], {"framework", "base"}),
    ],
)
def test_what_a_command_uses_is_found_in_metadata(capture, write, command, names):
    write({"go.sh": "train-it\npython - <<END\nimport speed\nEND\n"})
    assert set(roles(capture(*command).spec)) == names


def test_the_users_module_hides_a_package_of_its_name(capture, write):
    write({"sheets.py": ""})
    assert not roles(capture("python", "-c", "import sheets").spec)


def test_a_command_without_python_needs_no_environment(capture):
    spec = capture("echo", "frames").spec
    assert not needs_uv(spec, SiteSoftware())
    assert not needs_building(spec, SiteSoftware(python="/opt/python"))
    assert needs_building(spec, SiteSoftware(image="ubuntu"))


def test_conda_packages_are_marked_and_loose_modules_named(capture):
    draft = capture("python", "-c", "import condaed, loose")
    [package] = draft.spec.software.packages
    assert (package.is_from_conda, package.wheel, package.url) == (True, None, None)
    assert "loose is installed here by no package" in draft.notices[0]


def test_a_local_job_is_pinned_only_when_it_moves(capture, store):
    command = ("python", "-c", "import frames")
    spec = capture(*command, is_remote=False).spec
    assert not spec.software.packages
    moved = pin_for_remote(spec, store)
    assert moved.software == capture(*command).spec.software
    assert pin_for_remote(moved, store) is moved
    gone = replace(spec, software=replace(spec.software, interpreter="/gone/python"))
    with pytest.raises(InputError, match="/gone/python"):
        pin_for_remote(gone, store)


def test_requirements_files_are_read_at_submission(capture, write):
    write({"a.txt": "# all\nbase >= 2  # why\n-r more/b.txt\n", "more/b.txt": "speed\n-r ../a.txt"})
    assert capture("true", pip=["-r a.txt", "tool"]).spec.software.pip == [
        "base>=2",
        "speed",
        "tool",
    ]


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"pip": ["a b"]}, "no requirement"),
        ({"pip": ["a\n--index-url x"]}, "no requirement"),
        ({"pip": ["--index-url=x"]}, "options of pip do not apply"),
        ({"pip": ["./project"]}, "Give a wheel"),
        ({"pip": ["absent.whl"]}, "no such file"),
        ({"pip": ["absent.txt"]}, "cannot be read"),
        ({"python": "3.12", "conda_env": "ml"}, "Give one"),
        ({"image": "ubuntu", "conda_env": "ml"}, "Give one"),
        ({"image": "ubuntu", "python": "3.12"}, "brings its own Python"),
        ({"image": "--privileged"}, "takes a name"),
        ({"python": "venv/bin/python"}, "give the path on far"),
    ],
)
def test_bad_options_are_refused(capture, options, complaint):
    with pytest.raises(InputError, match=complaint) as refusal:
        capture("true", **options)
    assert "hunter2" not in str(refusal.value)


def test_a_missing_module_that_is_installed_here_gets_a_hint(capture):
    spec = capture("python", "-V").spec
    [hint] = missing_package_hints(spec, "ModuleNotFoundError: No module named 'yaml'")
    assert "Add --pip pyyaml==" in hint
    assert not missing_package_hints(spec, "No module named 'nowhere'")


def test_uv_for_another_platform_comes_from_its_wheel(store, tmp_path, monkeypatch):
    from importlib.metadata import version

    monkeypatch.setenv("UV_OFFLINE", "1")
    monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path / "cache"))
    with pytest.raises(JobsError, match="could not be fetched"):
        uv_blob(store, "linux-riscv64")
    release = version("uv")
    files = {f"uv-{release}.data/scripts/uv": "another machine's"}
    pure = make_wheel(tmp_path / "wheels", "uv", release, files=files)
    pure.rename(str(pure).replace("any", "manylinux_2_17_aarch64"))
    monkeypatch.setenv("UV_FIND_LINKS", str(pure.parent))
    ref = uv_blob(store, "linux-aarch64")
    assert store.read(ref) == b"another machine's"
    shutil.rmtree(pure.parent)
    assert uv_blob(store, "linux-aarch64") == ref
