"""Evaluates `--sweep NAME=EXPR`, and chooses the combinations that are run."""

from __future__ import annotations

import keyword
import math
import random
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from jupyterlab_jobs.model.envvars import describes_machine
from jupyterlab_jobs.model.errors import InputError
from jupyterlab_jobs.model.sweep import MAX_TRIALS, Sweep
from jupyterlab_jobs.options.definitions import Options

_MAX_VALUES = 1_000_000
_LONGEST_LABEL = 60


@dataclass(frozen=True)
class SweepGrid:
    """A sweep, with the Python values that its spec holds only as text."""

    values: dict[str, list[Any]]  # only those that some trial has
    sweep: Sweep


def read_grid(options: Options, namespace: dict[str, Any] | None) -> SweepGrid:
    """Evaluate the axes in a notebook's `namespace`, or for a command, with built-ins only."""
    axes: dict[str, Sequence[Any]] = {}
    for given in options.sweep:
        name, _, expression = (part.strip() for part in given.partition("="))
        _check_name(name, expression, is_variable=namespace is None)
        if name in axes:
            raise InputError(f"--sweep names {name} twice. Give all its values in one.")
        axes[name] = _values(name, expression, {} if namespace is None else namespace)
    points = _points(list(map(len, axes.values())), options)
    used = [sorted(set(places)) for places in zip(*points, strict=True)]
    values = {name: [axes[name][at] for at in ats] for name, ats in zip(axes, used, strict=True)}
    renumbered = [{at: place for place, at in enumerate(ats)} for ats in used]
    as_text = _as_argument if namespace is None else _label
    sweep = Sweep(
        {name: list(map(as_text, each)) for name, each in values.items()},
        [list(map(dict.__getitem__, renumbered, point)) for point in points],
        options.sweep,
        options.samples,
        options.max_parallel,
        options.into,
    )
    return SweepGrid(values, sweep)


def _check_name(name: str, expression: str, *, is_variable: bool) -> None:
    if not (name.isidentifier() and expression) or keyword.iskeyword(name):
        example = f'--sweep "{name if name.isidentifier() else "lr"}=[0.1, 0.01]"'
        raise InputError(f"--sweep takes a variable's name and its values, as in {example}.")
    if is_variable and describes_machine(name):
        raise InputError(f"--sweep would set the environment variable {name}. Use another name.")


def _values(name: str, expression: str, namespace: dict[str, Any]) -> Sequence[Any]:
    try:
        found = eval(expression, namespace)
        if isinstance(found, range):
            len(found)
        elif isinstance(found, Iterable) and not isinstance(found, str | bytes):
            found = list(islice(found, _MAX_VALUES + 1))
    except Exception as error:
        quoting = " Text needs quotes of its own." if isinstance(error, NameError) else ""
        raise InputError(
            f"--sweep {name}: {expression} gives {type(error).__name__}: {error}.{quoting} Put "
            "the whole in quotes, as in --sweep \"opt=['adam', 'sgd']\"."
        ) from None
    if not isinstance(found, list | range):
        raise InputError(
            f"--sweep {name}: {expression} is one value. Write a list: [{expression}]."
        )
    if not found:
        raise InputError(f"--sweep {name}: {expression} has no values, so nothing would run.")
    if isinstance(found, list) and len(found) > _MAX_VALUES:
        raise InputError(f"--sweep {name}: {expression} has more than {_MAX_VALUES:,} values.")
    return found


def _points(sizes: list[int], options: Options) -> list[list[int]]:
    """Return each trial's index along each axis, with the last axis changing fastest."""
    total = math.prod(sizes)
    if (count := min(total, options.samples or total)) > MAX_TRIALS:
        remedy = "Lower --samples." if options.samples else "--samples N runs a random part of it."
        raise InputError(
            f"The grid has {total:,} combinations, and a sweep at most {MAX_TRIALS:,}. {remedy}"
        )
    # Seeded by the options, so that a cell that is run again finds its running sweep.
    draw, chosen = random.Random(ascii(options.sweep)), set(range(count) if count == total else ())
    while len(chosen) < count:
        chosen.add(draw.randrange(total))
    strides = [math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))]
    return [
        [number // stride % size for stride, size in zip(strides, sizes, strict=True)]
        for number in sorted(chosen)
    ]


def _as_argument(value: Any) -> str:
    if "\0" in (text := value if isinstance(value, str) else repr(value)):
        raise InputError("A swept value holds a NUL character, which no program can be given.")
    return text


def _label(value: Any) -> str:
    if (numpy := sys.modules.get("numpy")) and isinstance(value, numpy.generic):
        value = value.item()
    name = getattr(value, "__name__", None) if callable(value) else None
    text = name if isinstance(name, str) else value if isinstance(value, str) else repr(value)
    if " at 0x" in text:  # An address differs in each kernel.
        text = type(value).__name__
    text = " ".join(text.split())
    return text if len(text) <= _LONGEST_LABEL else f"{text[: _LONGEST_LABEL - 1]}…"
