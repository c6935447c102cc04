# Objects that plain pickle refuses, or changes on the way.
# The right result of each case is whatever it gives when run locally.
- name: subclasses of built-in types
  cells:
    - |
      import array, collections as c, datetime, decimal, fractions, functools, io, pathlib, random, types, uuid
      calls = []
      class Row(tuple):
          def __new__(cls, *items): calls.append("Row"); return super().__new__(cls, items)
      class Percent(float):
          def __new__(cls, v): return super().__new__(cls, v / 100)
      class Tag(str):
          def __new__(cls, name, kind): self = super().__new__(cls, f"<{name}>"); self.kind = kind; return self
      class Next(int):
          def __new__(cls, v): return super().__new__(cls, v + 1)
      class Letters(frozenset):
          def __new__(cls, word): return super().__new__(cls, word.upper())
      class Pair(c.namedtuple("Pair", "a b")):
          def __new__(cls, a): return super().__new__(cls, a, a * 2)
      class Vocab(c.Counter):
          def __init__(self, *a, floor=1): super().__init__(*a); self.floor = floor
      class Index(c.defaultdict):
          def __init__(self): super().__init__(list)
      class Window(c.deque):
          __slots__ = ("total",)
          def __init__(self, n): super().__init__(maxlen=n); self.total = 0
          def append(self, x): self.total += x; super().append(x)
      class Doubling(c.OrderedDict):
          def __setitem__(self, k, v): super().__setitem__(k, 2 * v)
      class Floats(array.array):
          def __new__(cls): return super().__new__(cls, "d")
      class Options(types.SimpleNamespace):
          def __init__(self, lr): super().__init__(lr=lr)
      class Year(datetime.date):
          def __new__(cls, year): self = super().__new__(cls, year, 1, 1); self.note = "new"; return self
      class Cents(decimal.Decimal):
          def __new__(cls, n): return super().__new__(cls, decimal.Decimal(n) / 100)
      class Half(fractions.Fraction):
          def __new__(cls, n): return super().__new__(cls, n, 2)
      class Dice(random.Random):
          def __init__(self, sides): super().__init__(0); self.sides = sides
      class Add(functools.partial):
          def __new__(cls, n): return super().__new__(cls, sum, start=n)
      class Run(type(pathlib.Path())): pass
      class Failure(Exception): __slots__ = ("step",)
      def make():
          made = [Row(1, 2), Percent(50), Tag("b", "bold"), Next(1), Letters("a"), Pair(2), Vocab("aab", floor=2), Index(), Window(2),
                  Doubling(a=1), Floats(), Options(1), Year(2020), Cents(5), Half(3), Dice(6), Add(1), Run("a/b"), Failure("x"), c.Counter("z")]
          made[7]["a"].append(1); made[8].append(3); made[10].append(1); made[17].tag = 1; made[18].step = 2; made[19].tag = 3
          return made
      def show(made):
          return [(repr(x), dict(getattr(x, "__dict__", {}))) for x in made], made[8].total, made[15].getstate()[1][-1], made[16]([1]), made[18].step
      old = make(); held = tuple(old)
    - remote: |
        print(show(old)); new = make()
        old[1].unit = "%"; old[2].kind = "italic"; old[6].update("c"); old[7]["b"].append(2); old[7].default_factory = set; old[8].append(4)
        old[9]["b"] = 2; old[10].append(2); old[11].lr = 2; old[12].note = "old"; old[15].random(); old[15].sides = 8; old[17].tag = 2; old[18].step = 3
    - show(held), show(new), calls
- name: wrappers, singletons and frozen slots
  cells:
    - |
      import dataclasses
      class Wrapper:
          def __init__(self, inner): self.inner = inner
          def __getattr__(self, name): return getattr(self.inner, name)
      class Proxy:
          __slots__ = ("_target",)
          def __init__(self, target): object.__setattr__(self, "_target", target)
          def __getattribute__(self, name): return getattr(object.__getattribute__(self, "_target"), name)
          def __setattr__(self, name, value): setattr(object.__getattribute__(self, "_target"), name, value)
      class Dotted(dict):
          __getattr__, __setattr__ = dict.__getitem__, dict.__setitem__
      class Saved(Wrapper):
          def __getstate__(self): return vars(self)
      @dataclasses.dataclass(frozen=True)
      class Box:
          __slots__ = ("w", "h")
          w: int
          h: int
      class Config:
          _one = None
          def __new__(cls):
              if cls._one is None: cls._one = super().__new__(cls); cls._one.lr = 0.1
              return cls._one
      class Interned:
          known = {}
          def __new__(cls, name): return cls.known.setdefault(name, super().__new__(cls))
      class Shared:
          state = {}
          def __init__(self): self.__dict__ = self.state
      class Mask:
          def __init__(self, face): self.face = face
          __class__, __dict__ = property(lambda self: type(self.face)), property(lambda self: vars(self.face))
      class Node:
          def __init__(self, key): self.key, self.peers = key, set()
          def __hash__(self): return hash(self.key)
      node, peer, mask = Node(1), Node("b"), Mask(Wrapper([])); node.peers.add(peer); peer.peers.add(node)
      w, s, d, b, cfg, word, one = Wrapper([3, 1]), Saved([2]), Dotted(a=1), Box(1, 2), Config(), Interned("a"), Shared()
      p = Proxy(Wrapper([5])); cfg.lr = 0.5
    - remote: |
        w.sort(); s.append(1); d.b = d.a; p.append(6); p.n = 1; c = Box(b.h, b.w); Shared().x = 1; q = Proxy(w)
        print(w.inner, cfg.lr, cfg is Config(), word is Interned("a"), one.x); Config().lr = 0.7; other = Interned("b")
        print(isinstance(mask, Wrapper), vars(mask), node in peer.peers); mask.n = 1; third = Node(3); third.peers |= {third, node}
    - w.inner, s.inner, d, p.inner, p.n, c, cfg.lr, Config() is cfg, other is Interned("b"), one.x, q.inner is w.inner, mask.n, vars(mask), node in third.peers
- name: what hooks copy or leave out
  cells:
    - |
      import threading, types
      class Store:
          def __init__(self): self.items, self.cache, self.hits, self.lock = [1], {"a": 1}, 3, threading.Lock()
          def __getstate__(self): return {"items": list(self.items)}
          def __setstate__(self, state): self.items, self.cache, self.hits, self.lock = list(state["items"]), {}, 0, threading.Lock()
      class Brief:
          def __getstate__(self): return {"kept": self.kept}
      class Lazy:
          lock, ready = None, False
          def use(self):
              if not self.ready: self.lock, self.ready = threading.Lock(), True
              with self.lock: return "used"
          def __getstate__(self): return {"lock": None, "ready": False}
      class Places:
          def __init__(self, items): self.items = items; self.at = {id(x): i for i, x in enumerate(items)}
          def __reduce__(self): return Places, (self.items,)
      store, brief, lazy, places, plain, space = Store(), Brief(), Lazy(), Places([[], []]), type("Plain", (), {})(), types.SimpleNamespace()
      brief.kept, brief.dropped, places.extra = 1, 2, "x"; items, cache = store.items, store.cache; lazy.use()
      options = types.SimpleNamespace(); as_dict = vars(options)
    - remote: |
        print(store.cache, store.hits, store.items is items, vars(brief), lazy.use(), places.at[id(places.items[1])], places.extra)
        store.items.append(2); store.cache["b"] = 2; store.hits += 1; brief.dropped = 3
        views = [vars(plain), vars(brief), vars(space)]; plain.a = space.a = 1; as_dict["a"] = 1; options.b = options.a
    - |
      for view in views: view["z"] = 0
      items, cache, store.items is items, store.hits, vars(brief), vars(plain), space, lazy.use(), as_dict
- name: caches of functions
  cells:
    - |
      import functools, threading
      calls = []
      @functools.cache
      def split(name): calls.append(name); return [len(calls)]
      def counted():
          n = 0
          @functools.lru_cache(3, typed=True)
          def recent(a, b=0, *, c=0):
              nonlocal n; n += 1; return n
          return recent
      recent = counted()
      class Model:
          @functools.lru_cache
          def fit(self, k): calls.append(k); return k
      @functools.cache
      def lock(): return threading.Lock()
      first, model, mine = split("train"), Model(), lock(); model.fit(k=1)
      [recent(1), recent(1.0), recent(1, 2, c=3), recent((1, 2)), recent(1.0)]
    - remote: |
        print(split("train") is first, model.fit(k=1), recent.cache_info(), recent(1, 2, c=3), recent(5), lock().locked())
        later = split("test")
    - split("test") is later, calls, recent(1.0), recent((1, 2)), recent.cache_info(), split.cache_info(), lock() is mine
    - remote: split.cache_clear()
    - split("train")
- name: generic pydantic model
  cells:
    - |
      from typing import Generic, Optional, TypeVar
      from pydantic import BaseModel
      T = TypeVar("T")
      class Page(BaseModel, Generic[T]):
          items: list[T]
      class Post(BaseModel):
          replies: Optional["Page[Post]"] = None
      p, unsent, post = Page[int](items=["1"]), Page[str](items=["a"]), Post(replies={"items": [{}]})
    - remote: |
        q, r, s = Page[int](items=["2"]), Page[float](items=["2"]), Page[str](items=["a"])
        print(type(p) is type(q), p, r, post, Post(replies={"items": [{}]}) == post)
    - type(q) is type(p), type(r) is Page[float], q == Page[int](items=[2]), s == unsent, Page[float](items=["3"])
- name: parametrized torch models, and a ufunc after torch
  cells:
    - |
      import torch
      from torch.nn.utils import parametrizations as p, parametrize
      from scipy.special import expit
      torch.manual_seed(0)
      net = torch.nn.Sequential(p.spectral_norm(torch.nn.Linear(2, 2)), p.weight_norm(torch.nn.Linear(2, 2)), torch.nn.Linear(2, 2))
      opt, x, last = torch.optim.SGD(net.parameters(), lr=0.1), torch.ones(3, 2), net[2]
    - remote: |
        net(x).sum().backward(); opt.step(); p.orthogonal(net[2])
        made = torch.nn.Sequential(p.spectral_norm(torch.nn.Linear(2, 1)))
        print(expit(0.0))
    - |
      net(x).sum().backward(); opt.step()
      net.state_dict(), made(x), last.weight, last is net[2]
    - remote: parametrize.remove_parametrizations(net[1], "weight");
    - net, net(x)
- name: pint registry and quantities
  cells:
    - |
      import pint
      u = pint.UnitRegistry(); u.define("stride = 0.8 meter"); d = 3 * u.meter
    - remote: twice = d * 2; d.ito("stride")
    - str(twice + d), d
    - remote: print(d + 1 * u.km); u.define("lap = 400 meter"); unit = u.lap
    - (2 * unit).to(u.stride)
- name: SQLAlchemy models
  cells:
    - |
      import sqlalchemy as sa
      from sqlalchemy.orm import DeclarativeBase, Mapped, Session, declarative_base, mapped_column, relationship
      WIDTH, MARK = 20, "!"
      class Base(DeclarativeBase): pass
      links = sa.Table("links", Base.metadata, sa.Column("trial", sa.ForeignKey("trial.id")), sa.Column("tag", sa.ForeignKey("tag.id")))
      class Trial(Base):
          __tablename__ = "trial"
          id: Mapped[int] = mapped_column(primary_key=True)
          tags: Mapped[list["Tag"]] = relationship(secondary=links, backref="trials")
          def shout(self): return f"{self.id}{MARK}"
      class Tag(Base):
          __tablename__ = "tag"
          id: Mapped[int] = mapped_column(primary_key=True)
          name: Mapped[str] = mapped_column(sa.String(WIDTH), default="none")
      Old = declarative_base()
      class Note(Old):
          __tablename__ = "note"
          id = sa.Column(sa.Integer, primary_key=True)
      def stored(*rows):
          engine = sa.create_engine("sqlite://"); Base.metadata.create_all(engine); Old.metadata.create_all(engine)
          with Session(engine, expire_on_commit=False) as session:
              session.add_all(rows); session.commit()
              return sorted(sa.inspect(engine).get_table_names()), session.scalars(sa.select(Trial)).all()
      pending = Trial(id=4, tags=[Tag()]); Trial.runs = 1
    - remote: |
        class Score(Base):
            __tablename__ = "score"
            id: Mapped[int] = mapped_column(primary_key=True)
        tables, trials = stored(pending, Note(), Score()); Trial.runs += 1
        tables, trials[0].shout(), trials[0].tags[0].name
    - trials[0] is pending, pending.tags[0].name, Trial.runs, stored(Score(), Trial(id=1))[0]
    - remote: stored(Score(id=2))
- name: paths in arrays of strings
  files:
    img/a.txt: x
    img/b.txt: y
  cells:
    - |
      import glob, os, numpy as np, pandas as pd
      def found(): return sorted(map(os.path.abspath, glob.glob("img/*.txt")))
      def read(paths): return [open(path).read() for path in paths]
      here = np.array(found()); head, kept = here[:1], (here,)
    - remote: |
        here[:] = here[::-1].copy(); print(read(here), read(head))
        paths, raw, one, frame = np.array(found()), np.array(found(), "S"), np.array(found())[0], pd.DataFrame({"p": found()})
        records = np.array([(p, 1) for p in found()], [("p", "U300"), ("n", "i4")]); kinds = frame.p.astype("category")
    - |
      print(read(kept[0]), read(head), paths.dtype == here.dtype, records["n"])
      [list(map(os.fsdecode, each)) == found() for each in (paths, raw, [one, paths[1]], frame.p, records["p"], kinds)]
- name: frames and arrays that share memory
  cells:
    - |
      import numpy as np, pandas as pd
      df, other, lazy = (pd.DataFrame({"a": [1.0, 2.0], "b": [3.0, 4.0]}) for _ in range(3))
      holder, untouched, sibling, of_lazy = {"values": df.values}, other.a.values, lazy[:], lazy.values
      grid = np.arange(4.0).reshape(2, 2); around = pd.DataFrame(grid, copy=False)
      days = pd.Series(pd.date_range("2020", periods=2)); stamps = days.values
      plain = pd.DataFrame({"n": [1, 2]})
    - remote: |
        df.iloc[0, 0] = 9.0; other["a"] = other.a * 2; lazy.iloc[0, 0] = 7.0; grid[0, 0] = -1; days[0] = days[1]
        taken = plain.values
        print(around)
    - |
      df.iloc[1, 1] = 8.0; grid[1, 1] = -2; plain.iloc[0, 0] = 5
      holder, untouched, other, lazy, sibling, of_lazy, around, stamps, taken
    - remote: df.iloc[0, 1] = 0.0; df["c"] = 1; print(holder)
    - df.iloc[1, 0] = 6.0; holder, df
- name: resized array
  cells:
    - import numpy as np; a, b = np.arange(3), np.arange(2); holder = dict(a=a)
    - remote: a.resize(5, refcheck=False); a[4] = b[1]
    - b.resize(3); holder, holder["a"] is a, b
- name: own module with a cache, a subclass and hooks
  files:
    lib.py: |
      import functools, threading
      calls = []
      @functools.cache
      def split(name): calls.append(name); return len(calls)
      class Meters(float):
          def __new__(cls, v): return super().__new__(cls, v / 10)
      class Store:
          def __init__(self): self.items, self.n, self.lock = [1], 2, threading.Lock()
          def __getstate__(self): return {}
  cells:
    - import lib; m, store = lib.Meters(5), lib.Store(); m.unit = 1; items = store.items; lib.split("a")
    - remote: print(m, m.unit, store.items, store.n, lib.split("a"), lib.split("b")); m.unit = 2; store.items.append(2); store.n = 3
    - m.unit, items, store.n, lib.split("b"), lib.calls, store.lock.locked()
