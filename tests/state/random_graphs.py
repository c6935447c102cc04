"""Seeded object graphs, seeded changes to them, and a description that shows every alias."""

import collections
import contextlib
import random
import types

import numpy as np

# CALLS shows whether a transfer ran any code that a local run does not.
CLASSES = """
import collections, dataclasses, functools, types, weakref
CALLS = collections.Counter()
class Plain: pass
class Other: pass
class Slotted: __slots__ = ("a", "b", "c")
class Mixed(Slotted): __slots__ = ("__dict__",)
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Frozen:
    __slots__ = ("a", "b", "c")
class Stateful:
    def __getstate__(self): return {"saved": dict(vars(self))}
    def __setstate__(self, state): vars(self).clear(); vars(self).update(state["saved"])
class Forgetful:
    def __getstate__(self): return {k: v for k, v in vars(self).items() if k != "b"}
class Copying(list):
    def __getstate__(self):
        return {k: v[:] if type(v) is list else v for k, v in vars(self).items()}
class Reducing:
    def __reduce__(self): return Reducing, ()
class Stack(list):
    def append(self, item): CALLS["append"] += 1; super().append(item)
class Row(tuple):
    def __new__(cls, *items): CALLS["Row"] += 1; return super().__new__(cls, items)
class Pair(collections.namedtuple("Pair", "x y")):
    def __new__(cls, x): return super().__new__(cls, x, 0)
class Percent(float):
    def __new__(cls, v=50): return super().__new__(cls, v / 100)
class Tag(str):
    def __new__(cls, name="b"): return super().__new__(cls, f"<{name}>")
class Next(int):
    def __new__(cls, v=1): return super().__new__(cls, v + 1)
class Letters(frozenset):
    def __new__(cls, n=2): return super().__new__(cls, range(n))
class Bag(set): __slots__ = ("a", "b", "c")
class Buffer(bytearray): pass
class Vocab(collections.Counter):
    def __init__(self): CALLS["Vocab"] += 1
class Index(collections.defaultdict):
    def __init__(self): CALLS["Index"] += 1; super().__init__(list)
class Window(collections.deque):
    def __init__(self): super().__init__(maxlen=500)
class Logged(collections.OrderedDict):
    def __setitem__(self, key, value): CALLS["item"] += 1; super().__setitem__(key, value)
class Dotted(dict):
    def __init__(self): self.__dict__ = self
class Wrapper:
    def __init__(self): self.inner = []
    def __getattr__(self, name): return getattr(self.inner, name)
    def __setattr__(self, name, value): CALLS["setattr"] += 1; super().__setattr__(name, value)
class Single:
    one = None
    def __new__(cls):
        if cls.one is None: cls.one = super().__new__(cls)
        return cls.one
class Boxed:
    def __set_name__(self, owner, name): self.name = name
    def __get__(self, obj, owner): return self if obj is None else vars(obj)[self.name][0]
    def __set__(self, obj, value): CALLS["set"] += 1; vars(obj)[self.name] = [value]
    def __delete__(self, obj): vars(obj).pop(self.name, None)
class Described:
    a = Boxed()
    b = property(lambda s: s._b, lambda s, v: vars(s).update(_b=v), lambda s: delattr(s, "_b"))
    @functools.cached_property
    def c(self): CALLS["cached"] += 1; return []
    def method(self): pass
class Failure(Exception):
    def __init__(self): super().__init__("failed")
CLASSES = [
    Plain, Other, Slotted, Mixed, Frozen, Stateful, Forgetful, Copying, Reducing, Stack, Percent,
    Tag, Next, Letters, Bag, Buffer, Vocab, Index, Window, Logged, Dotted, Wrapper, Single,
    Described, Failure, types.SimpleNamespace, Row, Pair,
]
"""
SEQUENCES = (list, collections.deque)
VALUES = (int, str, type(None))


def attributes(obj):
    return vars(obj) if type(obj).__dictoffset__ else {}


def children(obj):
    if isinstance(obj, types.MethodType):
        return [("self", obj.__self__)]
    found = [(f".{name}", value) for name, value in attributes(obj).items()]
    if hasattr(type(obj), "__slots__"):
        found += [(name, getattr(obj, name)) for name in "abc" if hasattr(obj, name)]
    if isinstance(obj, dict):
        return found + list(obj.items())
    return found + list(enumerate(obj if isinstance(obj, (*SEQUENCES, tuple)) else ()))


def reachable(roots):
    found, seen = list(roots), set(map(id, roots))
    for obj in found:
        for _, child in children(obj):
            if type(child) not in VALUES and id(child) not in seen:
                seen.add(id(child))
                found.append(child)
    return found


def make(rng, pool, classes):
    def any_of(*names):
        return rng.choice([obj for obj in pool if type(obj).__name__ in names] or [None])

    arrays = [obj for obj in pool if isinstance(obj, np.ndarray) and len(obj) > 1]
    *simple, row, pair = classes
    with_attributes = ("Plain", "Mixed", "Forgetful", "Vocab", "Wrapper", "Described", "Tag")
    makers = [
        *(list, list, dict, set, bytearray, collections.OrderedDict, collections.deque, *simple),
        lambda: (rng.choice(pool), rng.randrange(9)),
        lambda: row(rng.choice(pool), 1),
        lambda: pair(rng.choice(pool)),
        lambda: [{"a": i} for i in range(300)] if rng.random() < 0.15 else [],
        lambda: np.arange(rng.randrange(2, 30)),
        lambda: rng.choice(arrays)[rng.randrange(2) :: rng.choice([1, 2, 9, -1])] if arrays else [],
        lambda: attributes(any_of(*with_attributes)),
        lambda: getattr(any_of("Described"), "c", []),
        lambda: [getattr(any_of("Described"), "method", 0)],
    ]
    made = rng.choice(makers)()
    return [] if type(made) in VALUES else made


def change(rng, obj, value, classes):
    key, removes = rng.choice("abc"), rng.random() < 0.25
    has_room = type(obj).__dictoffset__ or hasattr(type(obj), "a")
    is_container = isinstance(obj, (dict, set, bytearray, *SEQUENCES))
    if type(obj) in classes[:2] and rng.random() < 0.2:
        obj.__class__ = rng.choice(classes[:2])
    elif has_room and not isinstance(obj, types.MethodType) and rng.random() > is_container / 2:
        write, delete = setattr, delattr
        if type(obj).__name__ == "Frozen":
            write, delete = object.__setattr__, object.__delattr__
        with contextlib.suppress(AttributeError):
            delete(obj, key) if removes else write(obj, key, value)
    elif isinstance(obj, np.ndarray):
        obj[rng.randrange(len(obj))] += rng.randrange(100)
    elif isinstance(obj, (set, bytearray)):
        (obj.add if isinstance(obj, set) else obj.append)(rng.randrange(100))
    elif isinstance(obj, SEQUENCES):
        obj.pop() if removes and obj else obj.insert(rng.randrange(len(obj) + 1), value)
    elif isinstance(obj, dict):
        obj.pop(key, None) if removes else obj.__setitem__(key, value)


def stir(seed, roots, classes, steps=60):
    """Change what `roots` reach, and return some of the objects, old and new."""
    rng, pool = random.Random(seed), reachable(roots)
    pool = rng.sample(pool, min(len(pool), 40))
    for _ in range(steps):
        if rng.random() < 0.3:
            pool.append(make(rng, pool, classes))
        value = rng.choice([*pool, rng.randrange(9), "text"])
        if not isinstance(value, types.MethodType):  # A method has no identity worth keeping.
            change(rng, rng.choice(pool), value, classes)
    pool = [obj for obj in pool if not isinstance(obj, types.MethodType)]
    return rng.sample(pool, min(len(pool), 6))


def describe(roots):
    objects = reachable(roots)
    numbers = {id(obj): number for number, obj in enumerate(objects)}
    arrays = [obj for obj in objects if isinstance(obj, np.ndarray)]

    def value(obj):
        if isinstance(obj, np.ndarray):
            return obj.tolist(), [np.shares_memory(obj, other) for other in arrays]
        if isinstance(obj, (set, frozenset, bytearray)):
            return sorted(obj)
        if isinstance(obj, (str, int, float, Exception)):
            return repr(obj)
        return [getattr(obj, name, None) for name in ("maxlen", "default_factory")]

    def links(obj):
        return [
            (key, repr(child) if type(child) in VALUES else numbers[id(child)])
            for key, child in children(obj)
        ]

    return [
        (type(obj).__name__, value(obj), links(obj), numbers.get(id(attributes(obj))))
        for obj in objects
    ]
