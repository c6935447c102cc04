"""Moves torch tensors to another device in place, and back into the memory that they had."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import Any

from jupyterlab_jobs.state.hardware.expressions import device_named


class Mover:
    def __init__(self) -> None:
        self._storages: dict[tuple[str, int], tuple[Any, Any]] = {}
        self._tensors: dict[int, tuple[Any, Any, Any, str]] = {}
        """Each with the device that it left, its old and new storage, and where it went."""

    def move(self, tensors: Iterable[Any], device: str) -> None:
        """By whole storages, so that views stay views."""
        torch = sys.modules["torch"]
        for tensor in tensors:
            is_there = device_named(tensor.device) == device_named(device)
            if is_there or id(tensor) in self._tensors or tensor.is_meta:
                continue
            home, storages, grad = tensor.device, None, _take_grad(tensor)
            if tensor.layout is torch.strided and tensor.numel() and not tensor.is_quantized:
                old = tensor.untyped_storage()
                key = (str(home), old.data_ptr())
                if key not in self._storages:
                    new = torch.UntypedStorage(old.nbytes(), device=device).copy_(old)
                    self._storages[key] = (old, new)
                storages = self._storages[key]
                _point_at(tensor, storages[1])
            else:
                tensor.data = tensor.data.to(device)
            self._tensors[id(tensor)] = (tensor, home, storages, device)
            if grad is not None:
                self.move([grad], device)
                tensor.grad = grad

    def move_optimizer(self, optimizer: Any) -> None:
        """Its state follows its parameters, as in `load_state_dict`."""
        torch = sys.modules["torch"]
        for group in optimizer.param_groups:
            moves_step = group.get("fused") or group.get("capturable")
            for parameter in (each for each in group["params"] if id(each) in self._tensors):
                state = optimizer.state.get(parameter, {})
                parts = (part for key, part in state.items() if key != "step" or moves_step)
                self.move(filter(torch.is_tensor, parts), self._tensors[id(parameter)][3])

    def move_back(self) -> None:
        """What the cell computed goes to the old memory, and so returns as any change does."""
        grads = [(tensor, _take_grad(tensor)) for tensor, *_ in self._tensors.values()]
        for old, new in self._storages.values():
            if old.nbytes() == new.nbytes():
                old.copy_(new)
        for tensor, home, storages, _ in self._tensors.values():
            is_intact = storages and storages[0].nbytes() == storages[1].nbytes()
            if is_intact and tensor.untyped_storage().data_ptr() == storages[1].data_ptr():
                _point_at(tensor, storages[0])
            else:
                tensor.data = tensor.data.to(home)
        for tensor, grad in grads:
            if grad is not None:
                tensor.grad = grad.to(tensor.device)
        self._storages, self._tensors = {}, {}


def _take_grad(tensor: Any) -> Any:
    """A tensor and its gradient must be on one device at all times."""
    grad = tensor.grad if tensor.is_leaf else None
    if grad is not None:
        tensor.grad = None
    return grad


def _point_at(tensor: Any, storage: Any) -> None:
    empty = sys.modules["torch"].empty(0, dtype=tensor.dtype, device=storage.device)
    tensor.data = empty.set_(storage, tensor.storage_offset(), tensor.size(), tensor.stride())
