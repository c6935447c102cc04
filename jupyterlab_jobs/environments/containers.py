"""Runs commands in an image, with whichever engine the node has."""

from __future__ import annotations

import csv
import io
import os
import platform
import re
import shlex
import shutil
from collections.abc import Mapping
from pathlib import Path

from jupyterlab_jobs.environments.cache import BuildCache, contains
from jupyterlab_jobs.environments.context import SetupContext
from jupyterlab_jobs.environments.gpu.devices import has_amd_gpu
from jupyterlab_jobs.environments.variables import cache_folders
from jupyterlab_jobs.model.errors import JobsError
from jupyterlab_jobs.util.disk import atomic_write

# Of the node's variables, those that still mean something in an image.
_PASSED_IN = re.compile(
    r"(SLURM|PBS|HF|UV|AWS|NCCL)_\w+|(?i:(https?|no|all)_proxy)|\w+_NUM_THREADS|TZ|TERM"
    r"|(CUDA|ROCR|HIP)_VISIBLE_DEVICES|CUDA_DEVICE_ORDER"
)
_NVIDIAS_DEVICE = Path("/dev/nvidiactl")
_TRANSPORT = re.compile(r"\w+://|(docker|oci)-(archive|daemon):")


class Container:
    """`folder` is the job's own, and `gpus` is None where the job has all that the node has."""

    def __init__(self, program: str, name: str, folder: Path, gpus: list[str] | None) -> None:
        self.image = ""  # as the engine names it, once it is pulled
        self.no_internet = False
        self._program = program
        self._name = name
        self._folder = folder
        self._gpus = gpus
        self._shown: set[Path] = {folder}

    def pull(
        self, image: str, env: Mapping[str, str], errands: SetupContext, shelf: BuildCache
    ) -> None:
        raise NotImplementedError

    def removal(self) -> list[str]:
        """The command that ends it, if ending its processes may not be enough."""
        return []

    def _start(self, mounts: list[str], *, is_job: bool) -> list[str]:
        raise NotImplementedError

    def _variables(self, env: dict[str, str]) -> dict[str, str]:
        return env

    def show(self, *paths: str | Path | None) -> None:
        """Make these appear inside, where they are outside."""
        self._shown.update(Path(path) for path in paths if path)

    def wrap(
        self,
        command: list[str],
        inherited: Mapping[str, str],
        own: Mapping[str, str],
        first_on: Mapping[str, list[str]],
        cwd: str,
        *,
        is_job: bool,
    ) -> tuple[list[str], dict[str, str]]:
        caches = cache_folders({**inherited, **own})
        for folder in caches.values():
            Path(folder).mkdir(parents=True, exist_ok=True)
        passed = {name: value for name, value in inherited.items() if _PASSED_IN.fullmatch(name)}
        # Packages in the account's ~/.local would take the place of the image's.
        env = self._variables({**passed, **caches, "PYTHONNOUSERSITE": "1", **own})
        if odd := [name for name in env if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII)]:
            raise JobsError(f"A variable cannot be named {odd[0]!r} in an image. Rename it.")
        # Engines show their arguments to every user, and some evaluate the values they are given.
        lines = [f"export {name}={shlex.quote(value)}" for name, value in env.items()]
        lines += [
            f'export {name}={shlex.quote(os.pathsep.join(folders))}"${{{name}:+:${name}}}"'
            for name, folders in first_on.items()
        ]
        lines.append(f'cd {shlex.quote(cwd)} && exec "$@"\n')
        script = self._folder / "enter.sh"
        with atomic_write(script) as file:
            file.write(os.fsencode("\n".join(lines)))
        paths = {*self._shown, *map(Path, caches.values())}
        mounts = [_mount(p) for p in sorted(paths) if p.exists() and paths.isdisjoint(p.parents)]
        start = self._start(mounts, is_job=is_job)
        return [*start, "/bin/sh", str(script), *command], self._engine_env(inherited)

    def _engine_env(self, env: Mapping[str, str]) -> dict[str, str]:
        """One that was installed without root has its helpers beside it, and not on PATH."""
        beside = str(Path(self._program).resolve().parent)
        return {**env, "PATH": os.pathsep.join((env.get("PATH", os.defpath), beside))}

    @property
    def _has_gpus(self) -> bool:
        return _NVIDIAS_DEVICE.exists() if self._gpus is None else bool(self._gpus)


class Apptainer(Container):
    def pull(
        self, image: str, env: Mapping[str, str], errands: SetupContext, shelf: BuildCache
    ) -> None:
        if _is_file(image):
            self.image = os.path.expanduser(image)  # noqa: PTH111
            if not Path(self.image).exists():
                raise JobsError(f"The image {image} does not exist where the job runs.")
            return
        source = image if _TRANSPORT.match(image) else f"docker://{image}"

        def make(folder: Path) -> None:
            command = [self._program, "pull", str(folder / "image.sif"), source]
            _pull(command, image, self._engine_env(env), errands)

        recipe = [platform.machine(), source]
        folder = shelf.get(f"the image {image}", recipe, make, contains("image.sif"))
        self.image = str(folder / "image.sif")

    def _start(self, mounts: list[str], *, is_job: bool) -> list[str]:
        vendor = "--rocm" if has_amd_gpu() and not _NVIDIAS_DEVICE.exists() else "--nv"
        options = [vendor] if is_job and self._has_gpus else []
        options += ["--net", "--network=none"] if self.no_internet else []
        # Without FUSE it cannot mount an image, but it can unpack one.
        can_mount = os.access("/dev/fuse", os.W_OK) or Path(self.image).is_dir()
        options += ["--unsquash"] if not can_mount and self._program.endswith("apptainer") else []
        command = [self._program, "--silent", "exec", "--cleanenv", "--pwd=/"]
        return [*command, *options, *mounts, self.image]


class Podman(Container):
    def pull(
        self, image: str, env: Mapping[str, str], errands: SetupContext, shelf: BuildCache
    ) -> None:
        image = image.removeprefix("docker://")
        inspect = [self._program, "image", "inspect", "--format={{.Id}}", "--", image]
        if (found := errands.run(inspect, env)).code:
            with errands.building(f"the image {image}"):
                _pull([self._program, "pull", "--", image], image, env, errands)
            found = errands.run(inspect, env)
        self.image = found.stdout.strip() or image

    def removal(self) -> list[str]:
        return [self._program, "rm", "--force", self._name]

    def _variables(self, env: dict[str, str]) -> dict[str, str]:
        # Only the job's GPUs are there, and they are numbered from 0.
        env.pop("CUDA_VISIBLE_DEVICES", None)
        return env

    def _start(self, mounts: list[str], *, is_job: bool) -> list[str]:
        options = self._gpu_options() if is_job and self._has_gpus else []
        options += [f"--network={'none' if self.no_internet else 'host'}", *self._user_options()]
        # Data loaders need more shared memory than a container has by itself.
        options.append(f"--shm-size={os.sysconf('SC_PHYS_PAGES') * os.sysconf('SC_PAGE_SIZE')}")
        command = [self._program, "run", "--rm", "--init", f"--name={self._name}"]
        return [*command, "--log-driver=none", "--entrypoint=", *options, *mounts, self.image]

    def _gpu_options(self) -> list[str]:
        return [f"--device=nvidia.com/gpu={gpu}" for gpu in self._gpus or ["all"]]

    def _user_options(self) -> list[str]:
        # Its root is the account outside. SELinux would hide the job's folders.
        return ["--user=0:0", "--security-opt=label=disable"]


class Docker(Podman):
    _is_rootless = False

    def pull(
        self, image: str, env: Mapping[str, str], errands: SetupContext, shelf: BuildCache
    ) -> None:
        info = errands.run([self._program, "info", "--format={{.SecurityOptions}}"], env)
        if info.code:
            raise JobsError(
                f"Docker does not answer: {info.complaint} Start it, and check that the account "
                "may use it."
            )
        self._is_rootless = "rootless" in info.stdout
        super().pull(image, env, errands, shelf)

    def _variables(self, env: dict[str, str]) -> dict[str, str]:
        # The image knows nothing of the account, and libraries ask for its name and its home.
        (home := self._folder / "home").mkdir(exist_ok=True)
        return super()._variables({"HOME": str(home), "USER": f"user{os.getuid()}", **env})

    def _gpu_options(self) -> list[str]:
        return [f'--gpus="device={",".join(self._gpus)}"' if self._gpus else "--gpus=all"]

    def _user_options(self) -> list[str]:
        if self._is_rootless:
            return super()._user_options()
        return [f"--user={os.getuid()}:{os.getgid()}", "--security-opt=label=disable"]


_ENGINES = {"apptainer": Apptainer, "singularity": Apptainer, "podman": Podman, "docker": Docker}


def find_container(
    image: str, env: Mapping[str, str], job_id: str, folder: Path, gpus: list[str] | None
) -> Container:
    is_apptainers = _is_file(image) or image.startswith(("oras://", "library://"))
    names = [name for name, kind in _ENGINES.items() if kind is Apptainer or not is_apptainers]
    for name in names:
        if program := shutil.which(name, path=env.get("PATH")):
            return _ENGINES[name](program, f"jupyterlab-jobs-{job_id}", folder, gpus)
    raise JobsError(
        f"The image {image} needs one of {', '.join(names)}, and none is on PATH where the job "
        "runs. Install one, or load it in the backend's `setup`."
    )


def _is_file(image: str) -> bool:
    return image.startswith(("/", "~"))


def _pull(command: list[str], image: str, env: Mapping[str, str], errands: SetupContext) -> None:
    if (done := errands.run(command, env, logged=True)).code:
        raise JobsError(
            f"The image {image} could not be pulled: {done.complaint} Check its name, and that "
            "the account is signed in to its registry."
        )


def _mount(path: Path) -> str:
    """Every engine reads this as CSV, so a path may hold commas and colons."""
    text = io.StringIO()
    csv.writer(text).writerow(["type=bind", f"source={path}", f"destination={path}"])
    return f"--mount={text.getvalue().removesuffix(csv.excel.lineterminator)}"
