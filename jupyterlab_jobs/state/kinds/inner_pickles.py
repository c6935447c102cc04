"""A library's hooks that save some attributes as a pickle of their own, as skorch does."""

from __future__ import annotations

import contextlib
import pickle
import sys
import types
from collections.abc import Iterator
from typing import Any


def pickles_in(state: Any, attributes: dict[str, Any]) -> list[bytes]:
    """Those that the hooks have added."""
    added = (v for n, v in state.items() if n not in attributes) if type(state) is dict else ()
    return [
        value
        for value in added
        if type(value) is bytes and value.startswith(pickle.PROTO) and value.endswith(pickle.STOP)
    ]


def definitions_named(pickles: list[bytes], namespace: dict[str, Any]) -> dict[str, Any]:
    """The notebook's classes and functions that loading them will look up."""
    import pickletools

    words: set[str] = set()
    with contextlib.suppress(ValueError):  # It only looked like a pickle.
        for _, argument, _ in (step for each in pickles for step in pickletools.genops(each)):
            words.update(argument.replace(".", " ").split() if type(argument) is str else ())
    return {
        name: value
        for name in sorted(words & namespace.keys() if "__main__" in words else ())
        if issubclass(type(value := namespace[name]), type | types.FunctionType)
        and value.__module__ == "__main__"
    }


@contextlib.contextmanager
def findable(definitions: dict[str, Any]) -> Iterator[None]:
    """While variables are loaded, their names may be unbound or have their earlier values."""
    namespace = vars(sys.modules["__main__"])
    before = {name: namespace[name] for name in definitions.keys() & namespace.keys()}
    namespace.update(definitions)
    try:
        yield
    finally:
        for name in definitions.keys() - before.keys():
            del namespace[name]
        namespace.update(before)
