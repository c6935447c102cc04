"""Functions under `functools.cache` or `lru_cache`, with their cached results.

A result that is computed again may differ, or repeat a side effect. Python has no public way into
such a cache: it is read through the garbage collector, and filled by calling the function while its
code is replaced by code that returns the stored results.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import types
from collections import deque
from collections.abc import Iterator
from itertools import filterfalse, repeat, starmap
from typing import Any

from jupyterlab_jobs.state.introspection import is_importable, is_installed, lookup
from jupyterlab_jobs.state.kinds.context import (
    READER,
    LoadContext,
    ReduceContext,
    Reduced,
    with_state,
)

CACHED_FUNCTION = type(functools.cache(int))
_Entry = tuple[tuple[Any, ...], dict[str, Any], Any]
"""The arguments of a call, its keywords and its result."""


def reduce_cached_function(cached: Any, context: ReduceContext) -> Reduced:
    if is_importable(cached):
        made: tuple[Any, Reduced] = lookup, (cached.__module__, cached.__qualname__)
        context.note_module(cached.__module__)
        attributes = {}
    else:
        made = _make_cached_function, (cached.__wrapped__, cached.cache_parameters())
        attributes = {name: v for name, v in vars(cached).items() if name != "cache_parameters"}
    # A library's function is trusted to give the same results again.
    is_users = type(cached.__wrapped__) is types.FunctionType and not is_installed(cached)
    # Each side computes for itself a result that cannot be pickled, such as a connection.
    entries = list(filter(context.can_travel, _entries(cached))) if is_users else []
    state = (READER, attributes, entries, cached.cache_info()[:2] if is_users else None)
    return with_state(*made, state, _fill)


def _entries(cached: Any) -> list[_Entry]:
    """The entries of a cache, from the least recently used to the most."""
    held = gc.get_referents(cached)
    cache = [each for each in held if type(each) is dict and each is not vars(cached)][-1]
    options = cached.cache_parameters()
    pairs: Any = cache.items()
    if cache and options["maxsize"] is not None:  # The results are in a linked list.
        link = type(next(iter(cache.values())))
        listed = [each for each in held if each is not link and each is not CACHED_FUNCTION]
        pairs = zip(listed[: 2 * len(cache) : 2], listed[1 : 2 * len(cache) : 2], strict=True)
    return [(*_arguments_of(key, typed=options["typed"]), result) for key, result in pairs]


@functools.cache
def _keyword_mark() -> object:
    """The sentinel that separates arguments from keywords in a cache key."""
    return next(each for each in gc.get_referents(functools.cache(int)) if type(each) is object)


def _arguments_of(key: Any, *, typed: bool) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments and keywords of the call that has this cache key."""
    if type(key) is not tuple:
        return (key,), {}
    mark = _keyword_mark()
    at = next((position for position, part in enumerate(key) if part is mark), None)
    if at is None:
        return key[: len(key) // 2] if typed else key, {}
    end = at + 1 + 2 * (len(key) - 1 - 2 * at) // 3 if typed else len(key)
    return key[:at], dict(zip(key[at + 1 : end : 2], key[at + 2 : end : 2], strict=True))


def _fill(cached: Any, state: tuple[LoadContext, dict[str, Any], list[_Entry], Any]) -> None:
    """Fill the cache, and make further calls until its counts of hits and misses match."""
    reader, attributes, entries, counts = state
    vars(cached).update(attributes)
    if counts is None:
        return
    if any(counts):  # Unless it was cleared, this side keeps those that could not travel.
        entries = [*filterfalse(reader.can_travel, _entries(cached)), *entries]
    cached.cache_clear()
    if not any(counts):
        return
    hits, misses = counts
    pending: deque[Any] = deque(maxlen=1)
    with _returning_from(cached.__wrapped__, pending):
        for arguments, keywords, result in entries:
            pending.append(result)
            cached(*arguments, **keywords)
        pending.clear()
        for _ in range(misses - len(entries)):
            with contextlib.suppress(IndexError):
                cached(object())
        if entries and cached.cache_info().currsize:
            arguments, keywords, _ = entries[-1]
            deque(starmap(functools.partial(cached, **keywords), repeat(arguments, hits)), 0)


def _pop_result(*_: Any, **__: Any) -> Any:
    """The template for `_returning_from`, which replaces the string by a deque."""
    return "results".pop()  # type: ignore[attr-defined]


@contextlib.contextmanager
def _returning_from(function: types.FunctionType, results: deque[Any]) -> Iterator[None]:
    """Make `function` return the next of `results`, and not run its own code."""
    code, template = function.__code__, _pop_result.__code__
    constants = tuple(results if each == "results" else each for each in template.co_consts)
    function.__code__ = template.replace(co_consts=constants, co_freevars=code.co_freevars)
    try:
        yield
    finally:
        function.__code__ = code


def _make_cached_function(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)
