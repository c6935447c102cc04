"""Fails a job with GPUs, before its code runs, if its framework cannot use them."""

from __future__ import annotations

import json
import platform
import re
import signal
import textwrap
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from jupyterlab_jobs.environments.context import CommandResult, SetupContext
from jupyterlab_jobs.environments.gpu.builds import cuda_runs, newest_torch, torch_labels
from jupyterlab_jobs.environments.gpu.devices import GpuModel, visible_gpus, visible_ids
from jupyterlab_jobs.environments.gpu.frameworks import FRAMEWORKS, OTHER, frameworks_of
from jupyterlab_jobs.model.errors import JobsError
from jupyterlab_jobs.model.software import Software

SWITCH = "JUPYTERLAB_JOBS_GPU_CHECK"
_LOGGED_LINES = 30
_OLD_DRIVER = re.compile(r"driver.{0,40}(too old|insufficient)|INSUFFICIENT_DRIVER", re.IGNORECASE)
_NO_KERNELS = re.compile(r"no kernel image|NO_BINARY_FOR_GPU|invalid device function|ARCH_MISMATCH")
_BUSY = re.compile(r"out.of.memory|busy or unavailable|ALLOC_FAILED", re.IGNORECASE)
_NO_LIBRARIES = re.compile(r"Cannot dlopen|Unable to load cu|lib(cu(?!da\.so)|nccl|nv)\w*\.so")


@dataclass(frozen=True)
class ProbeResult:
    """What `gpu_probe` found of one framework."""

    name: str
    version: str = ""
    cuda: str | None = None  # the version that it is built for
    has_gpu_build: bool = True
    error: str | None = None
    is_judged: bool = True
    said: str = ""  # on stderr


def check_gpus(
    software: Software,
    env: Mapping[str, str],
    run: Callable[[list[str]], CommandResult],
    errands: SetupContext,
) -> None:
    """`run` starts the job's Python with some arguments, as the job will start it."""
    used = frameworks_of(software, env)
    if env.get(SWITCH) == "0":
        return
    trials = [_try(name, run) for name in FRAMEWORKS if name in used]
    for trial in trials:
        if trial.error and not trial.is_judged:
            errands.say(f"{trial.name}'s use of the GPU could not be checked: {trial.error}")
    judged = [trial for trial in trials if trial.is_judged]
    if not (failed := [trial for trial in judged if trial.error]):
        return
    for line in (line for trial in failed for line in trial.said.splitlines()[-_LOGGED_LINES:]):
        errands.say(f"  {line}")
    card = next(iter(visible_gpus(env)), None)
    message = " ".join(explain(trial, card, env, platform.machine()) for trial in failed)
    if len(failed) < len(judged) or OTHER in used:
        errands.warn(f"{message} The job goes on, since another of its libraries uses the GPU.")
    elif software.sets_itself_up and not software.runs_notebook:
        errands.warn(f"{message} The job goes on, since its script may choose other software.")
    else:
        raise JobsError(f"{message} To run the job all the same, add --env {SWITCH}=0.")


def explain(trial: ProbeResult, card: GpuModel | None, env: Mapping[str, str], machine: str) -> str:
    """Why a framework cannot use the card, and what to do about it."""
    text = f"{trial.error} {trial.said}"
    major = int(found[0]) if (found := re.match(r"1[123]\b", trial.cuda or "")) else None
    remedy = _better_build(trial, card or GpuModel(), machine)
    detail = textwrap.shorten(trial.error or "", 400).rstrip(".")
    if "CUDA_VISIBLE_DEVICES" in env and not visible_ids(env):
        cause = "CUDA_VISIBLE_DEVICES hides every GPU"
        remedy = "Leave that variable to the backend."
    elif trial.name == "jax" and env.get("JAX_PLATFORMS", env.get("JAX_PLATFORM_NAME")) == "cpu":
        cause = "a variable keeps it to the CPU"
        remedy = "Unset JAX_PLATFORMS or JAX_PLATFORM_NAME."
    elif not trial.has_gpu_build:
        cause = f"it is a build without {'ROCm' if card and card.is_amd else 'CUDA'}"
    elif card and card.is_amd and trial.cuda:
        cause = "it is built for NVIDIA's GPUs"
    elif _OLD_DRIVER.search(text) or (
        card and major and not cuda_runs(major, GpuModel(driver=card.driver))
    ):
        cause = f"the driver is too old for CUDA {trial.cuda}, for which it is built"
        remedy += " Or have the driver updated."
    elif _NO_KERNELS.search(text) or (card and major and not cuda_runs(major, card)):
        cause = "this build has no kernels for the card"
    elif _BUSY.search(text):
        cause, remedy = detail, "Free the card: `nvidia-smi` there shows what holds it."
    elif not card:
        cause = f"no driver shows a GPU there ({detail})"
        remedy = "Check `nvidia-smi` on that node, or ask for no GPUs."
    elif _NO_LIBRARIES.search(text):
        cause = f"CUDA's libraries are missing ({detail})"
    else:
        cause = detail
        remedy = "`jupyter jobs logs --verbose` has what it printed. Check the driver on that node."
    what = f"{trial.name} {trial.version}".strip()
    return f"{what} cannot use the job's GPU{f', {card}' if card else ''}: {cause}. {remedy}"


def _better_build(trial: ProbeResult, card: GpuModel, machine: str) -> str:
    version = trial.version.partition("+")[0]
    if trial.name == "torch":
        if labels := torch_labels(version, card, machine):
            is_known = card.capability or card.is_amd
            label = labels[0] if is_known else min(labels)
            return (
                f"Use torch {version}+{label}: install it, put it in the backend's `wheels`, or "
                f"add --pip torch=={version}+{label} --env UV_TORCH_BACKEND={label}."
            )
        newest = newest_torch(card, machine)
        return (
            f"The last release with a build for this card and driver is {newest}: add "
            f"--pip 'torch=={newest}.*', or install it."
            if newest
            else "No release since 2.0 has a build for it. Choose another GPU."
        )
    if card.is_amd:
        return f"Use AMD's build of {trial.name}, with --image or --python."
    if not cuda_runs(12, card):
        return (
            f"Recent releases of {trial.name} need driver 525. Choose another GPU, or an --image."
        )
    extra = "cuda12" if trial.name == "jax" else "and-cuda"
    return f"Install it with CUDA's libraries, or add --pip '{trial.name}[{extra}]=={version}'."


def _try(name: str, run: Callable[[list[str]], CommandResult]) -> ProbeResult:
    done = run(["-c", Path(__file__).with_name("probe.py").read_text(), name])
    if done.code in (126, 127):  # There is no such Python, as the job will find for itself.
        return ProbeResult(name, error=done.complaint, is_judged=False)
    try:
        return ProbeResult(name, said=done.stderr, **json.loads(done.stdout.splitlines()[-1]))
    except (ValueError, IndexError, TypeError):
        is_late = done.code in (-signal.SIGALRM, 128 + signal.SIGALRM)
        error = "a small operation did not end" if is_late else f"it crashed: {done.complaint}"
        return ProbeResult(name, error=error, said=done.stderr)
