# Harder cells for variables and process state.
# The right result of each case is whatever it gives when run locally.
- name: classes of many kinds go
  cells:
    - |
      import abc, collections, dataclasses, enum, functools, typing
      T = typing.TypeVar("T", bound=int)
      UserId = typing.NewType("UserId", int)
      class Box(typing.Generic[T]):
          def __init__(self, v: T): self.v = v
          @functools.cached_property
          def twice(self): return self.v * 2
          @property
          def half(self): return self.v / 2
          @staticmethod
          def s(): return "s"
      class Shape(abc.ABC):
          @abc.abstractmethod
          def area(self): ...
      Shape.register(int)
      class Perm(enum.IntFlag):
          R = 1; W = 2
      class Planet(enum.Enum):
          EARTH = (5.9, 6.3)
          def __init__(self, mass, radius): self.mass = mass
      class Level(str, enum.Enum):
          LOW = "low"
      class Row(typing.TypedDict):
          a: int
      class Sized(typing.Protocol):
          def size(self): ...
      class Counting(type):
          made = []
          def __new__(m, name, bases, body, tag=None):
              m.made.append(name)
              return super().__new__(m, name, bases, body)
      class Made(metaclass=Counting, tag=1):
          class Inner: x = 1
      Point = collections.namedtuple("Point", "x y", defaults=[0])
      @functools.singledispatch
      def show(x): return "any"
      @show.register
      def _(x: int): return "int"
      both, names = Perm.R | Perm.W, {Level.LOW: Planet.EARTH}
    - remote: |
        print(Box[int](2).twice, Box(1).half, Box.s(), isinstance(1, Shape), both, Perm(3) is both, UserId(1))
        print(names[Level("low")].mass, list(Planet), Row(a=1), Row.__required_keys__, Sized._is_protocol)
        print(Counting.made, Made.Inner.x, Point(1), show(1), show("a"), Level.LOW.upper())
        try: Shape()
        except TypeError as error: print(error)
        made = [Box(3), Planet.EARTH, Point(1, 2), Made.Inner()]
    - made[0].twice, made[1] is Planet.EARTH, type(made[2]) is Point, type(made[3]) is Made.Inner, Counting.made
- name: classes of many kinds return
  cells:
    - remote: |
        import attrs, contextlib, dataclasses, enum, functools, typing
        class Color(enum.Enum):
            RED = enum.auto(); BLUE = enum.auto()
        @dataclasses.dataclass(order=True)
        class Item:
            n: int = 1
            kind: typing.Optional[Color] = None
            LIMIT: typing.ClassVar[int] = 3
            tags: list[str] = dataclasses.field(default_factory=list)
        @attrs.define
        class Slim:
            a: int = attrs.field(default=1, validator=attrs.validators.gt(0))
        @contextlib.contextmanager
        def tagged(): yield "tag"
        class Failure(OSError):
            def __init__(self, step): super().__init__(2, f"step {step}"); self.step = step
        try: raise Failure(3)
        except Failure as error: kept = error
        add = functools.partial(lambda a, b: a + b, 1)
        slim = Slim()
    - |
      @dataclasses.dataclass
      class More(Item):
          extra: int = 0
      with tagged() as t: print(t, More(), Color(2), Item() < Item(2), attrs.asdict(slim), add(2))
      kept, kept.errno, kept.step, dataclasses.fields(Item)[0].default_factory is dataclasses.MISSING
- name: attribute dictionaries keep their identity
  cells:
    - |
      class Plain: pass
      class Dotted(dict):
          def __init__(self): self.__dict__ = self
      p = Plain(); view = vars(p); keys = view.keys(); d = Dotted()
    - remote: |
        view["a"] = 1; d.x = 2
        p.a, list(keys), d["x"]
    - p.a, view, d, d.x
- name: objects that cannot be updated are replaced wherever they are held
  cells:
    - |
      import itertools
      class Owner: pass
      ids, it = itertools.count(), iter([1, 2]); o = Owner(); o.ids = ids; keep = {"ids": ids, "it": it}
    - remote: next(ids), list(it)
    - next(o.ids), next(keep["ids"]), next(ids), list(keep["it"])
- name: long lists with aliases into them
  cells:
    - |
      rows = [{"i": i, "s": str(i)} for i in range(2000)]
      row, head, home = rows[7], rows[:1500], rows[1999]
      pairs, same = [(i, "x") for i in range(2000)], [[0]] * 1000
    - remote: |
        row["s"] = "seven"; head[8]["i"] = -1; rows[-1]["new"] = [1]; same[0].append(1); pairs.append(3)
        picked = rows[5:1800]; rows.reverse()
        rows[-8], rows[-9], same[999]
    - home, picked[2] is row, rows[0] is home, len(pairs), same[5] is same[6]
- name: methods of the global generators
  cells:
    - |
      import random, numpy as np, scipy.stats
      from random import shuffle, randint
      from numpy.random import rand
      dist = scipy.stats.norm(1, 2)
    - remote: |
        random.seed(3); np.random.seed(3)
        randint(0, 999), rand(), dist.rvs()
    - randint(0, 999), rand(), dist.rvs()
- name: libraries first imported in the job
  cells:
    - remote: |
        import decimal, logging, sys, warnings, numpy as np, pandas as pd, xml.dom.minidom
        np.random.seed(0); np.set_printoptions(precision=1); pd.set_option("display.precision", 2)
        decimal.getcontext().prec = 3
        warnings.simplefilter("error", pd.errors.PerformanceWarning)
        handler = logging.StreamHandler(sys.stdout)
        log = logging.getLogger("mine"); log.addHandler(handler); log.setLevel("INFO")
    - |
      log.info("once"); log.removeHandler(handler); log.info("never")
      np.random.rand(2), pd.Series([1 / 3]), decimal.Decimal(1) / 3, xml.dom.minidom.Node
    - warnings.warn("slow", pd.errors.PerformanceWarning)
- name: settings reach a library that only the cell imports
  cells:
    - |
      import sklearn, warnings, numpy
      from sklearn.experimental import enable_iterative_imputer
      from sklearn.exceptions import ConvergenceWarning
      sklearn.set_config(print_changed_only=False); numpy.seterr(divide="raise")
      warnings.simplefilter("error", ConvergenceWarning)
    - remote: |
        from sklearn.impute import IterativeImputer
        from sklearn.linear_model import LogisticRegression
        from sklearn.preprocessing import Binarizer
        print(Binarizer())
        try: LogisticRegression(max_iter=1).fit([[0], [9], [3]], [0, 1, 1])
        except Warning as warning: print(type(warning))
- name: attribute set on an installed module
  cells:
    - |
      import fractions, string
      MARK = "!"
      string.digits = "01"
      fractions.Fraction.shout = lambda self: f"{self}{MARK}"
    - remote: |
        string.octdigits = "0"
        string.digits, fractions.Fraction(1, 2).shout()
    - string.octdigits
- name: own module with a registry, a sentinel and class attributes
  files:
    lib.py: |
      import threading
      print("imported")
      LOCK, UNSET, SEEN = threading.Lock(), object(), {}
      class Config:
          lr = 1
      def note(key, value=UNSET, seen=SEEN):
          seen[key] = value is UNSET
          return Config.lr
    late.py: "N = 1\nL = []"
  cells:
    - import lib; lib.Config.lr = 2; lib.note("a"); del lib
    - remote: |
        import lib, late
        late.N = 5; late.L.append(1)
        print(lib.note("b"), lib.SEEN); lib.Config.lr = 3
    - lib.note("c"), lib.SEEN, late.N, late.L
- name: names that only strings give
  files:
    peek.py: |
      import sys
      def peek(name): return sys._getframe(1).f_globals[name].v
  cells:
    - |
      from peek import peek
      class V:
          def __init__(self, v): self.v = v
      one, two, fold_0, fold_1, three = V(1), V(2), V(3), V(4), V(5)
      wanted = ["two"]
      def show(text): return eval(text)
    - remote: show("one.v")
    - remote: "[eval(name).v for name in wanted]"
    - remote: '[globals()[f"fold_{i}"].v for i in range(2)]'
    - remote: peek("three")
- name: separators are not paths
  cells:
    - |
      SEP = "/"
      def parts(text): return text.split("/")
    - remote: parts(SEP.join("ab")), len(SEP)
- name: workers under spawn and forkserver
  cells:
    - |
      import concurrent.futures as cf, multiprocessing as mp
      SCALE = 3
      class Out:
          def __init__(self, v): self.v = v
      def work(x): return Out(x * SCALE)
    - remote: |
        import sys
        def late(x): return work(x + 1)
        for method in ["spawn", "forkserver"] if "JUPYTERLAB_JOBS_ID" in __import__("os").environ else ["fork"]:
            with cf.ProcessPoolExecutor(1, mp.get_context(method)) as pool:
                out = list(pool.map(late, range(3)))
    - "[(o.v, type(o) is Out) for o in out]"
- name: arrays of many kinds
  cells:
    - |
      import numpy as np
      a = np.asfortranarray(np.arange(6).reshape(2, 3)); wide = np.zeros((300, 40)); column = wide[:, 3]
      record = np.zeros(2, [("x", "i4"), ("y", "f8")]); x = record["x"]
      days = np.array(["2020-01-01"], "M8[D]"); frozen = np.broadcast_to(np.arange(2), (3, 2))
      objects = np.array([[1], "a", None], object); tail = objects[1:]; scalar = np.array(1.5)
      matrix = np.matrix([[1, 2]]); empty = np.empty((0, 3)); owner = np.ones(3); view = owner[1:]
    - remote: |
        column += 1; x[:] = 7; days += 1; tail[0] = "b"; scalar *= 2; matrix *= 2; half = column[::2]
        print(a.flags.f_contiguous, frozen.flags.writeable, frozen, objects, empty.shape, owner.base, view.base is owner)
    - |
      half[1] = 5
      wide.sum(), record, days, objects, scalar, matrix
- name: mapped file
  cells:
    - |
      import numpy as np
      np.save("a.npy", np.arange(12).reshape(3, 4)); ro = np.load("a.npy", mmap_mode="r")[1:, ::2]
      rw = np.memmap("b.dat", "i4", "w+", shape=3)
    - remote: |
        rw[1] = 4; rw.flush()
        new = np.memmap("c.dat", "i4", "w+", shape=2); new[:] = 6
        ro
    - rw, np.fromfile("b.dat", "i4"), new
- name: frames, groups and indexes
  cells:
    - |
      import pandas as pd, numpy as np
      df = pd.DataFrame({"k": ["a", "b", "a"], "v": [1., 2, 3], "t": pd.date_range("2020", periods=3, tz="UTC")})
      groups, index, cat = df.groupby("k"), pd.MultiIndex.from_tuples([(1, 2)]), pd.Categorical(["x", "y"])
      keep = [df, index, cat]; df.attrs["unit"] = "m"
    - remote: |
        print(groups.v.sum(), df.attrs); index.names = ["p", "q"]; cat[0] = "y"
        df["w"] = df.v.rolling(2).mean(); df.set_index("t", inplace=True); by = df.groupby("k"); styled = df.T
    - keep, by.w.max(), by.obj is df
- name: tensors keep their looks and their hooks
  cells:
    - |
      import torch
      torch.manual_seed(0); torch.set_printoptions(precision=2)
      net = torch.nn.Sequential(torch.nn.LazyLinear(2), torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
      net[2].weight = net[1].weight; seen = []
      net[1].register_forward_hook(lambda m, i, o: seen.append(o.shape))
      opt = torch.optim.SGD(net.parameters(), lr=1); sparse = torch.eye(2).to_sparse(); z = torch.tensor([1j]).conj()
      grow = torch.zeros(2); keep = [grow, sparse]
    - remote: |
        loss = net(torch.ones(1, 3)).sum(); loss.backward(); sparse.mul_(2); grow.resize_(4).fill_(1)
        net[1].bias.requires_grad_(False); net.eval(); del net[2]
        half = torch.ones(2, dtype=torch.bfloat16); as_numpy = net[0].bias.detach().numpy()
        z
    - |
      opt.step()
      loss, seen, net, net.training, list(net.parameters()), keep, half, as_numpy
- name: TorchScript and numba
  cells:
    - |
      import numba, torch
      torch.manual_seed(0); STEP = 2
      @numba.njit
      def fast(x): return x + STEP
      def double(x: torch.Tensor): return x * 2
      model = torch.jit.script(torch.nn.Linear(1, 1)); opt = torch.optim.SGD(model.parameters(), lr=1)
      quick = torch.compile(double, backend="eager")
    - remote: |
        model(torch.ones(1)).sum().backward(); opt.step()
        scripted = torch.jit.script(double)
        @numba.njit
        def faster(x): return fast(x) * 2
        faster(1), quick(torch.ones(1))
    - model.weight, scripted(torch.ones(1)), faster(2)
- name: log file
  cells:
    - |
      import logging
      logging.basicConfig(filename="run.log", filemode="w", level="INFO", format="%(message)s")
      logging.info("before")
    - remote: logging.info("during")
    - |
      logging.info("after")
      open("run.log").read()
- name: leftovers of with blocks
  cells:
    - remote: |
        import re, tempfile
        with open("out.txt", "w") as f: f.write("x")
        with tempfile.TemporaryDirectory() as folder: pass
        found = re.search("(b+)", "abbc")
    - remote: f.closed, f.name, found.group(1), found.span()
- name: earlier outputs
  cells:
    - "[1]"
    - "2"
    - remote: Out[1].append(_); _1, __, len(Out)
    - Out[1]
- name: figures in another format
  cells:
    - |
      import matplotlib.pyplot as plt
      %config InlineBackend.figure_formats = ["svg"]
      plt.style.use("ggplot")
    - remote: plt.plot([1, 2]);
- name: reloaded module with an old instance
  files:
    shapes.py: |
      class Square:
          def side(self): return 1
  cells:
    - import importlib, shapes; old = shapes.Square(); importlib.reload(shapes);
    - remote: old.n = old.side(); isinstance(old, shapes.Square)
    - old.n
- name: index that setstate derives
  cells:
    - |
      class Vocabulary:
          def __init__(self): self.words, self.index = [], {}
          def add(self, word): self.index[word] = len(self.words); self.words.append(word)
          def __getstate__(self): return {"words": self.words}
          def __setstate__(self, state):
              self.words = state["words"]; self.index = {w: i for i, w in enumerate(self.words)}
      v = Vocabulary()
    - remote: v.add("a")
    - v.index
