"""Whether a value that no code is seen to read must stay here."""

from __future__ import annotations

import gc
import sys
import threading
import types
from collections import deque
from collections.abc import Mapping
from itertools import islice
from typing import Any, NamedTuple, NoReturn

from jupyterlab_jobs.secrets.patterns import looks_secret
from jupyterlab_jobs.state.introspection import attributes_of
from jupyterlab_jobs.state.kinds.context import CannotTravelError

_MAX_PARTS = 2_000
_MAX_ITEMS = 200
_MAX_TEXT_LENGTH = 10_000


def holds_secret(name: str, value: Any) -> bool:
    """Looks at its nearest parts, each under the name of its key or attribute."""
    pending, seen = deque([(name, value)]), set[int]()
    while pending and len(seen) < _MAX_PARTS:
        name, part = pending.popleft()
        cls = type(part)
        if issubclass(cls, str | bytes):
            text = part[:_MAX_TEXT_LENGTH]
            if looks_secret(name, text.decode(errors="replace") if cls is bytes else str(text)):
                return True
        elif id(part) not in seen and not issubclass(cls, types.ModuleType):
            seen.add(id(part))
            if cls in (list, tuple, set, frozenset):
                pending += ((name, item) for item in islice(part, _MAX_ITEMS))
            elif not issubclass(cls, type) or part.__module__ == "__main__":
                entries = dict.items(part) if issubclass(cls, dict) else attributes_of(part).items()
                pending += (
                    (key if type(key) is str else "", item)
                    for key, item in islice(entries, _MAX_ITEMS)
                )
    return False


_OPERATORS = "add sub mul matmul truediv floordiv mod divmod pow lshift rshift and or xor"
_OTHER_METHODS = """
    repr str format bytes fspath bool int float complex index round abs neg pos invert
    eq ne lt le gt ge hash len iter next reversed contains getitem setitem delitem
    call enter exit await aiter aenter aexit setattr delattr dir
"""
_cell_ended = threading.Event()


class VariableNotSent(BaseException):
    """Not an `Exception`, so that no `except` clause that means a missing name hides it."""


class UnsentValue(NamedTuple):
    """What a job is told of a value that stayed behind."""

    module: str
    class_name: str
    why: str = ""

    @classmethod
    def of(cls, value: Any, why: str = "") -> UnsentValue:
        return cls(str(type(value).__module__), type(value).__name__, why)


class Placeholder:
    __slots__ = ("_name", "_unsent")

    def __init__(self, name: str, unsent: UnsentValue) -> None:
        object.__setattr__(self, "_name", name)
        object.__setattr__(self, "_unsent", unsent)

    def __getattribute__(self, attribute: str) -> Any:
        if attribute == "__reduce_ex__":
            return _refuse_to_travel
        if attribute != "__class__":
            _raise_not_sent(self)
        # So that a search with isinstance() passes over it, or else goes on to use it.
        module, name, _ = object.__getattribute__(self, "_unsent")
        cls = getattr(sys.modules.get(module), "__dict__", {}).get(name)
        return cls if issubclass(type(cls), type) else Placeholder


def _raise_not_sent(placeholder: Placeholder, *_: object, **__: object) -> NoReturn:
    name, unsent = (object.__getattribute__(placeholder, slot) for slot in Placeholder.__slots__)
    if _cell_ended.is_set():  # The results are being pickled, and this one must fail alone.
        _refuse_to_travel(0)
    raise VariableNotSent(
        unsent.why
        or f"{name} is in the notebook, but was not sent, since the cell does not seem to read it. "
        f"Add --send {name}."
    )


def _refuse_to_travel(_protocol: int) -> NoReturn:
    raise CannotTravelError("is a variable that was not sent to the job", "Name it with --send.")


for _method in [*f"{_OPERATORS} {_OTHER_METHODS}".split(), *(f"r{o}" for o in _OPERATORS.split())]:
    setattr(Placeholder, f"__{_method}__", _raise_not_sent)


def make_placeholders(names: Mapping[str, UnsentValue | None]) -> dict[str, Placeholder | None]:
    """Call it before variables are loaded, since it hides all that exists from the collector."""
    made = {name: Placeholder(name, unsent) if unsent else None for name, unsent in names.items()}
    gc.freeze()  # or a search of gc.get_objects() for tensors would run into them
    return made


def bind_placeholders(namespace: dict[str, Any], made: Mapping[str, Placeholder | None]) -> None:
    """All names take the notebook's order, which a loop over `globals()` then sees."""
    for name, placeholder in made.items():
        if name in namespace:
            namespace[name] = namespace.pop(name)
        elif placeholder is not None:
            namespace[name] = placeholder


def remove_placeholders(namespace: dict[str, Any]) -> None:
    """One that the cell gave another name stays, and is reported as a result that cannot return."""
    _cell_ended.set()
    for name, value in list(namespace.items()):
        if type(value) is Placeholder and object.__getattribute__(value, "_name") == name:
            del namespace[name]
