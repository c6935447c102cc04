"""Adapters for the global random generators.

One that the system seeded and nothing used is not sent. The job's own is as good, jobs submitted
together then differ, and a restarted kernel still recognises its job.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

from jupyterlab_jobs.state.adapters import Adapter
from jupyterlab_jobs.state.process import random_streams

_WORDS = 624
_MASK = 0xFFFFFFFF
_TOP_BIT = 0x80000000
_FEW_DRAWS = 64

_BY_SYSTEM = "seeded by the system"
_MIN_SYSTEM_SEED = 1 << 48  # A torch seed this large is taken to be the system's.

_seeded_by_system: set[tuple[int, ...]] = set()
_ignores_system_seeds = False


def ignore_system_seeds() -> None:
    """Take a generator's state only if the user seeded it.

    For ranks and trials, which should draw alike only after a seed, as the runs of a script do.
    """
    global _ignores_system_seeds  # noqa: PLW0603
    _ignores_system_seeds = True


def note_initial_random_state(twister: tuple[int, ...]) -> None:
    """Record the state of `random` from before the notebook called anything.

    It counts as untouched even after a few draws, since IPython draws for its banner.
    """
    if twister[_WORDS] <= _FEW_DRAWS and _has_long_key(_untwisted(twister)):
        _seeded_by_system.add(twister[:_WORDS])


def _get_python() -> dict[str, Any]:
    state = random_streams.unmarked_state("random")
    twister = state[1]
    is_fresh = twister[_WORDS] == _WORDS and twister[0] == _TOP_BIT and _has_long_key(twister)
    return {} if is_fresh or twister[:_WORDS] in _seeded_by_system else {"state": state}


def _untwisted(twister: Sequence[int]) -> list[int]:
    """The Mersenne Twister's words as they were before the present batch was generated."""
    words = list(twister[:_WORDS])

    def joined(at: int) -> int:  # the top bit of word `at`, and the rest of the next
        mixed = words[at] ^ words[(at + 397) % _WORDS]
        return ((mixed ^ 0x9908B0DF) << 1 | 1 if mixed & _TOP_BIT else mixed << 1) & _MASK

    for at in range(_WORDS - 1, 0, -1):
        words[at] = joined(at) & _TOP_BIT | joined(at - 1) & ~_TOP_BIT
    return words


def _has_long_key(twister: Sequence[int]) -> bool:
    """Whether the system seeded it: undoing the seeding shows that a user's short key repeats."""

    def scrambled(word: int, factor: int) -> int:
        return (word ^ word >> 30) * factor & _MASK

    blank = [19650218]
    for i in range(1, 200):
        blank.append(scrambled(blank[-1], 1812433253) + i & _MASK)
    mixed = {
        i: (twister[i] + i & _MASK) ^ scrambled(twister[i - 1], 1566083941) for i in range(3, 200)
    }
    key = [mixed[i] - (blank[i] ^ scrambled(mixed[i - 1], 1664525)) & _MASK for i in range(4, 200)]
    return len(set(key)) > len(key) - 4


def _set_python(settings: dict[str, Any]) -> None:
    sys.modules["random"].setstate(settings["state"])
    random_streams.switch_stream("random")


def _get_numpy() -> dict[str, Any]:
    random = sys.modules["numpy.random"]
    bits = random.mtrand._rand._bit_generator
    state = random_streams.unmarked_state("numpy.random")
    if isinstance(bits, random.MT19937) and bits._seed_seq is not None:  # seed() drops it.
        fresh, now = random.MT19937(bits._seed_seq).state["state"], state["state"]
        if fresh["pos"] == now["pos"] and (fresh["key"] == now["key"]).all():
            return {}
        return {"state": {**state, _BY_SYSTEM: True}}
    return {"state": state}


def _set_numpy(settings: dict[str, Any]) -> None:
    if _ignores_system_seeds and _BY_SYSTEM in settings["state"]:
        return
    random, state = sys.modules["numpy.random"], settings["state"]
    if state["bit_generator"] != random.get_state(legacy=False)["bit_generator"]:
        random.set_bit_generator(getattr(random, state["bit_generator"])())
    random.set_state(state)
    random_streams.switch_stream("numpy.random")


def _get_torch() -> dict[str, Any]:
    torch = sys.modules["torch"]
    state, seed = random_streams.unmarked_state("torch"), torch.initial_seed()
    tracker = getattr(torch.cuda, "_lazy_seed_tracker", None)
    is_seeded = seed < _MIN_SYSTEM_SEED or getattr(tracker, "manual_seed_all_cb", None)
    if not is_seeded and torch.equal(state, torch.Generator().manual_seed(seed).get_state()):
        return {}
    settings = {"seed": seed, "state": state}
    if torch.cuda.is_initialized():
        settings["cuda"] = torch.cuda.get_rng_state_all()
    return settings


def _set_torch(settings: dict[str, Any]) -> None:
    if _ignores_system_seeds and settings.get("seed", 0) >= _MIN_SYSTEM_SEED:
        return
    torch = sys.modules["torch"]
    if "seed" in settings:  # For the GPUs, which the other side may not have had.
        torch.cuda.manual_seed_all(settings["seed"])
    if "state" in settings:
        torch.set_rng_state(settings["state"])
    if "cuda" in settings:
        torch.cuda.set_rng_state_all(settings["cuda"][: torch.cuda.device_count()])
    random_streams.switch_stream("torch")


ADAPTERS = [
    Adapter("random", module="random", get=_get_python, set=_set_python),
    Adapter("numpy.random", module="numpy.random", get=_get_numpy, set=_set_numpy),
    Adapter("torch.random", module="torch", get=_get_torch, set=_set_torch),
]
