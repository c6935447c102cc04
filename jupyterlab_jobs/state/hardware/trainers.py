"""Trainers that look at the hardware once, when they are made."""

from __future__ import annotations

import os
import sys
from typing import Any

from jupyterlab_jobs.state.digests import attributes_of
from jupyterlab_jobs.state.hardware.expressions import device_named
from jupyterlab_jobs.state.hardware.moving import Mover
from jupyterlab_jobs.state.kinds.dispatch import is_subclass

TRAINER = "transformers.trainer:Trainer"
ARGUMENTS = "transformers.training_args:TrainingArguments"
_LIGHTNING = (
    *("lightning.pytorch:Trainer", "pytorch_lightning:Trainer"),
    *("lightning.fabric:Fabric", "lightning_fabric:Fabric"),
)


def fixed_device(value: Any) -> str | None:
    """The kind of device of a trainer that cannot be set up again, or of one that `value` holds."""
    if is_subclass(type(value), TRAINER) or is_subclass(type(value), "torch.nn:Module"):
        return None
    parts = value.values() if type(value) is dict and len(value) < 100 else ()
    for each in (value, *parts, *attributes_of(value).values()):
        if any(is_subclass(type(each), kind) for kind in _LIGHTNING):
            return str(each.strategy.root_device.type)
        if is_subclass(type(each), "accelerate.accelerator:Accelerator"):
            device = attributes_of(each.state).get("device")
            return device and str(device.type)
    return None


def set_up_again(all_arguments: list[Any], trainers: list[Any], mover: Mover) -> None:
    """Give Hugging Face trainers the device and the process group that they would take here."""
    stale = [arguments for arguments in all_arguments if _is_stale(arguments)]
    trainers = [each for each in trainers if any(each.args is arguments for arguments in stale)]
    for trainer in trainers:
        _unwrap(trainer)
    for arguments in stale:
        del arguments._setup_devices
        arguments.device  # noqa: B018 - looks at the hardware again
    for trainer in trainers:
        trainer.create_accelerator_and_postprocess()
        trainer._train_batch_size = trainer.args.train_batch_size
        trainer.state.is_local_process_zero = trainer.is_local_process_zero()
        trainer.state.is_world_process_zero = trainer.is_world_process_zero()
        if trainer.place_model_on_device:
            model = trainer.model
            mover.move([*model.parameters(), *model.buffers()], str(trainer.args.device))


def _is_stale(arguments: Any) -> bool:
    torch, state = sys.modules["torch"], arguments.distributed_state
    device = attributes_of(arguments).get("_setup_devices")
    if device is None or not attributes_of(state):
        return False
    if state.num_processes != int(os.environ.get("WORLD_SIZE", "1")):
        return True
    if arguments.use_cpu or state.num_processes > 1:
        return False
    best = os.environ.get("ACCELERATE_TORCH_DEVICE") or state.default_device
    has_other_count = device.type == "cuda" and arguments.n_gpu != torch.cuda.device_count()
    return device_named(device) != device_named(best) or has_other_count


def _unwrap(trainer: Any) -> None:
    """Undo what its old accelerator prepared, so that the new one prepares it."""
    model = trainer.model_wrapped = trainer.model
    if "_original_forward" in vars(model):
        del model._original_forward
        vars(model).pop("forward", None)
    vars(model).pop("_is_accelerate_prepared", None)
    while is_subclass(type(trainer.optimizer), "accelerate.optimizer:AcceleratedOptimizer"):
        trainer.optimizer = trainer.optimizer.optimizer
    trainer.callback_handler.optimizer = trainer.optimizer
