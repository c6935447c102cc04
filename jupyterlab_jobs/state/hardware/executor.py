"""Carries out a hardware plan on this machine."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from jupyterlab_jobs.model.errors import StateError
from jupyterlab_jobs.state.codec.digests import Digester
from jupyterlab_jobs.state.hardware import move
from jupyterlab_jobs.state.hardware.expressions import device_named, evaluate, repr_of
from jupyterlab_jobs.state.hardware.move import TensorMover
from jupyterlab_jobs.state.hardware.plan import (
    NOTEBOOK,
    DevicePlacement,
    HardwareChoice,
    HardwarePlan,
)
from jupyterlab_jobs.state.imports import import_quietly
from jupyterlab_jobs.state.introspection import (
    ABSENT,
    DEFINITIONS,
    SCALARS,
    attributes_of,
    is_subclass,
)
from jupyterlab_jobs.state.session import PythonSession

_DATASETS = ("torch.utils.data:Dataset", "torch.utils.data:DataLoader")


class PlanExecutor:
    """Makes a plan's choices and moves. A job undoes them before it collects its result."""

    def __init__(self, session: PythonSession) -> None:
        self._session = session
        self._digester = Digester(session, {})
        self._mover = TensorMover()
        self._undo_steps: list[Callable[[], object]] = []

    def execute(self, plan: HardwarePlan, objects: list[Any], *, is_result: bool = False) -> None:
        """Carry out a plan. `objects` are all that was loaded: a result's may be on any device.

        Raises StateError for what was set up for other hardware and cannot be adapted.
        """
        for module, name in plan.caches:
            with contextlib.suppress(AttributeError, KeyError):
                self._undo_steps.append(clear := self._globals(module)[name].cache_clear)
                clear()
        for _ in plan.choices:  # Repeat, since a choice may read a later one if cells ran again.
            if not sum(map(self._choose, plan.choices)):
                break
        if violated := [
            str(assumption)
            for assumption in plan.assumptions
            if repr_of(assumption.expression, self._globals(assumption.module)) != assumption.answer
        ]:
            raise StateError("\n".join(violated))
        for placement in plan.placements:
            device = evaluate(placement.expression, self._globals(placement.scope))
            if device_named(device) and (is_result or device_named(device) != placement.device):
                self._place(placement, str(device))
        kinds = set(map(type, objects)) if "torch" in sys.modules else set()

        def instances(kind: str) -> list[Any]:
            classes = {cls for cls in kinds if is_subclass(cls, kind)}
            return [obj for obj in objects if type(obj) in classes] if classes else []

        move.set_up_again(instances(move.ARGUMENTS), instances(move.TRAINER), self._mover)
        for optimizer in instances("torch.optim:Optimizer"):
            self._mover.move_optimizer(optimizer)

    def undo(self) -> None:
        self._mover.move_back()
        while self._undo_steps:
            self._undo_steps.pop()()

    def _globals(self, module: str) -> Any:
        if module == NOTEBOOK:
            return self._session.namespace
        import_quietly(module)
        return attributes_of(sys.modules.get(module))

    def _choose(self, choice: HardwareChoice) -> bool:
        """Set a target to its expression's value here. True if that changed it."""
        scope = self._globals(choice.module)
        old, new = evaluate(choice.target, scope), evaluate(choice.expression, scope)
        if new is ABSENT and device_named(old):
            raise StateError(
                f"{choice.target} is chosen by `{choice.expression}`, which fails in the job. "
                "Set it in the job's cell."
            )
        if new is ABSENT or self._digester.are_equal(old, new):
            return False
        read = partial(evaluate, choice.target, scope)
        self._replace(read, partial(_assign, choice.target, scope), new)
        return True

    def _replace(self, read: Callable[[], Any], write: Callable[[Any], object], new: Any) -> None:
        """Write a value, to be undone unless the cell assigns or changes it."""
        old, digest = read(), self._digester.digest(new)
        write(new)
        self._undo_steps.append(
            lambda: read() is new and self._digester.digest(new) == digest and write(old)
        )

    def _place(self, placement: DevicePlacement, device: str) -> None:
        """Move a variable's tensors, and update the device names that it holds."""
        scope = self._globals(placement.module)
        pending: list[tuple[Any, Any, bool]] = [(scope, placement.name, placement.moves_tensors)]
        seen, tensors = set[int](), []
        while pending:
            holder, key, moves = pending.pop()
            value = holder.get(key) if isinstance(holder, dict) else holder[key]
            cls = type(value)
            if device_named(value):
                is_meant = holder is scope or cls is not str or "dev" in str(key).lower()
                if is_meant and type(holder) is not tuple:
                    self._rename(holder, key, device)
            elif is_subclass(cls, "torch:Tensor"):
                tensors += [value] if moves else []
            elif id(value) not in seen and not issubclass(cls, DEFINITIONS):
                seen.add(id(value))
                if is_subclass(cls, "torch.nn:Module"):
                    moves = True
                elif is_subclass(cls, "torch.optim:Optimizer"):
                    continue
                elif is_subclass(cls, *_DATASETS):
                    moves = placement.moves_datasets
                pending += ((part, at, moves) for part, at in _entries(value))
        if tensors:
            self._mover.move(tensors, device)

    def _rename(self, holder: Any, key: Any, device: str) -> None:
        if device_named(holder[key]) != device_named(device):
            read = partial(evaluate, "holder[key]", {"holder": holder, "key": key})
            self._replace(read, partial(holder.__setitem__, key), type(holder[key])(device))


def _entries(value: Any) -> Iterable[tuple[Any, Any]]:
    """The containers and keys of those parts that may be, or hold, a tensor or a device."""
    for holder in (value, attributes_of(value)):
        if isinstance(holder, dict):
            pairs: Iterable[tuple[Any, Any]] = dict.items(holder)
        else:
            pairs = enumerate(holder) if type(holder) in (list, tuple) else ()
        for key, part in pairs:
            if type(part) not in SCALARS or (type(key) is str and type(part) is str):
                yield holder, key


def _assign(target: str, scope: dict[str, Any], value: Any) -> None:
    """Assign to a target that is given as source text. ABSENT deletes it."""
    if target.isidentifier() and value is ABSENT:
        del scope[target]
    elif target.isidentifier():
        scope[target] = value
    else:
        owner, _, name = target.rpartition(".")
        try:
            exec(f"del {target}" if value is ABSENT else f"{target} = _new", scope, {"_new": value})
        except AttributeError:  # A frozen dataclass.
            object.__setattr__(evaluate(owner, scope), name, value)
