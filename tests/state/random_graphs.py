"""Seeded object graphs, seeded changes to them, and a description that shows every alias."""

import collections
import random

import numpy as np

CLASSES = """
class Plain: pass
class Slotted: __slots__ = ("a", "b", "c")
class Stateful:
    def __getstate__(self): return {"saved": dict(vars(self))}
    def __setstate__(self, state): vars(self).clear(); vars(self).update(state["saved"])
class Stack(list): pass
CLASSES = [Plain, Slotted, Stateful, Stack]
"""
SEQUENCES = (list, collections.deque)


def children(obj):
    if isinstance(obj, dict):
        return list(obj.items())
    if isinstance(obj, (*SEQUENCES, tuple)):
        return list(enumerate(obj))
    if isinstance(obj, (int, str, set, bytearray, np.ndarray)):
        return []
    return [(name, getattr(obj, name)) for name in "abc" if hasattr(obj, name)]


def reachable(roots):
    found, seen = list(roots), set(map(id, roots))
    for obj in found:
        for _, child in children(obj):
            if not isinstance(child, (int, str)) and id(child) not in seen:
                seen.add(id(child))
                found.append(child)
    return found


def make(rng, pool, classes):
    arrays = [obj for obj in pool if isinstance(obj, np.ndarray) and len(obj) > 1]
    makers = [
        *(list, dict, set, bytearray, collections.OrderedDict, collections.deque, *classes),
        lambda: (rng.choice(pool), rng.randrange(9)),
        lambda: [{"a": i} for i in range(300)] if rng.random() < 0.15 else [],
        lambda: np.arange(rng.randrange(2, 30)),
        lambda: rng.choice(arrays)[rng.randrange(2) :: rng.choice([1, 2, 9, -1])] if arrays else [],
    ]
    return rng.choice(makers)()


def change(rng, obj, value):
    key, removes = rng.choice("abc"), rng.random() < 0.25
    if isinstance(obj, np.ndarray):
        obj[rng.randrange(len(obj))] += rng.randrange(100)
    elif isinstance(obj, (set, bytearray)):
        (obj.add if isinstance(obj, set) else obj.append)(rng.randrange(100))
    elif isinstance(obj, SEQUENCES):
        obj.pop() if removes and obj else obj.insert(rng.randrange(len(obj) + 1), value)
    elif isinstance(obj, dict):
        obj.pop(key, None) if removes else obj.update({key: value})
    elif not isinstance(obj, tuple):
        delattr(obj, key) if removes and hasattr(obj, key) else setattr(obj, key, value)


def stir(seed, roots, classes, steps=60):
    """Change what `roots` reach, and return some of the objects, old and new."""
    rng, pool = random.Random(seed), reachable(roots)
    pool = rng.sample(pool, min(len(pool), 40))
    for _ in range(steps):
        if rng.random() < 0.3:
            pool.append(make(rng, pool, classes))
        change(rng, rng.choice(pool), rng.choice([*pool, rng.randrange(9), "text"]))
    return rng.sample(pool, min(len(pool), 6))


def describe(roots):
    objects = reachable(roots)
    numbers = {id(obj): number for number, obj in enumerate(objects)}
    arrays = [obj for obj in objects if isinstance(obj, np.ndarray)]

    def content(obj):
        if isinstance(obj, np.ndarray):
            return obj.tolist(), [np.shares_memory(obj, other) for other in arrays]
        if isinstance(obj, (set, bytearray)):
            return sorted(obj)
        return [
            (key, numbers.get(id(child), repr(child) if isinstance(child, (int, str)) else None))
            for key, child in children(obj)
        ]

    return [(type(obj).__name__, content(obj)) for obj in objects]
