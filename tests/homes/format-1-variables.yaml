# The cells of the jobs in format-1-variables/. In a kernel of its own, each `set_up` ran, and then
# `cell` as a job of that name, followed by `print(check)`.
# Run locally, `check` then gave `expected`.

files:
  helpers.py: |
    N, TABLE = 1, {}
    def lookup(key, table=TABLE): return table[key]
  mapped.txt: abcdefgh

jobs:
  python:
    set_up: |
      import collections, csv, dataclasses, decimal, enum, functools, gc, itertools, json, logging
      import random, re, types, typing, weakref
      import helpers
      from jupyterlab_jobs import Adapter, register_adapter
      T = typing.TypeVar("T", bound=int)
      class Colour(enum.Enum):
          RED = 1
      class Part:
          def __init__(self, n): self.n = n
          @property
          def double(self): return 2 * self.n
      class Slotted:
          __slots__ = ("n",)
      class Hooked:
          def __getstate__(self): return {"saved": self.n}
          def __setstate__(self, state): self.n = state["saved"]
      class Stack(list): pass
      class Dotted(dict):
          def __init__(self): self.__dict__ = self
      class Failure(Exception):
          def __init__(self, code): super().__init__("failed"); self.code = code
      def closure(value): return lambda: value
      @functools.lru_cache(maxsize=7)
      def cached(x): return x + 1
      members = closure(gc.get_referents(Part.__dict__)[0])
      part, shared, slotted, hooked = Part(1), Part(2), Slotted(), Hooked()
      slotted.n = hooked.n = 1
      attributes, stack, dotted, failure = vars(shared), Stack([1]), Dotted(), Failure(1)
      stack.label = "s"
      queue, counter, table = collections.deque([1], 5), itertools.count(3), {"a": 1}
      keys, raw = table.keys(), bytearray(b"abc")
      view, match = memoryview(raw), re.search("b+", "abbc")
      alive, dead = weakref.ref(part), weakref.ref(Part(0))
      weak = weakref.WeakValueDictionary({"part": part})
      sentinel, kind, gone = dataclasses.MISSING, types.FunctionType, 1
      rows = [{"n": n} for n in range(300)]
      with open("mapped.txt") as closed: pass
      handler = logging.StreamHandler(); handler.setLevel(11)
      logging.getLogger("study").addHandler(handler)
      register_adapter(Adapter(
          "csv", module="csv", get=lambda: {"limit": csv.field_size_limit()},
          set=lambda changed: csv.field_size_limit(changed["limit"])))
      csv.field_size_limit(10); random.seed(1); decimal.getcontext().prec = 5; json.marker = 5
      helpers.N = 2; helpers.TABLE["sent"] = 1
    cell: |
      part.n += 10; shared.n += 10; slotted.n += 10; hooked.n += 10; failure.code += 10
      stack.append(2); dotted.x = 1; queue.append(2); next(counter); table["b"] = 2; raw[0] = 65
      for row in rows: row["n"] += 1
      weak["shared"] = shared; Part.added = 1; del gone
      made, triple = [Part(5), part], closure(3)
      drawn, third, marker = random.random(), decimal.Decimal(1) / 3, json.marker
      limit = csv.field_size_limit(20); helpers.N += 1; helpers.TABLE["returned"] = 2
    check: |
      (T.__bound__.__name__, Colour(1).name, part.double, Part.added, members()["added"], cached(1),
       cached.cache_parameters()["maxsize"], attributes is vars(shared), attributes, slotted.n,
       hooked.n, stack, stack.label, dotted, vars(dotted) is dotted, failure.args, failure.code,
       queue, counter, list(keys), view.tobytes(), match.span(), alive() is part, dead(),
       sorted(weak), sentinel is dataclasses.MISSING, kind is types.FunctionType, "gone" in dir(),
       sum(row["n"] for row in rows), closed.closed, closed.name, handler.level,
       type(made[0]) is Part, made[1] is part, triple(), round(drawn, 6), str(third), marker, limit,
       csv.field_size_limit(), helpers.N, helpers.lookup("sent"), helpers.lookup("returned"))
    expected: >-
      ('int', 'RED', 22, 1, 1, 2, 7, True, {'n': 12}, 11, 11, [1, 2], 's', {'x': 1}, True,
      ('failed',), 11, deque([1, 2], maxlen=5), count(4), ['a', 'b'], b'Abc', (1, 3), True, None,
      ['part', 'shared'], True, True, False, 45150, True, 'mapped.txt', 11, True, True, 3, 0.134364,
      '0.33333', 5, 10, 20, 3, 1, 2)

  arrays:
    set_up: |
      import numpy as np, pandas as pd
      class Model:
          def __init__(self): self.weights, self.log = np.zeros(3), []
      model = Model()
      optimizer = [model.weights]
      grid = np.arange(6).reshape(2, 3)
      column, sparse, empty = grid[:, 1], np.arange(40)[::10], np.empty((0, 2))
      things = np.array([None, [1], "a"], object); tail = things[1:]
      mapped = np.memmap("mapped.txt", "u1", "r"); mapped.filename = "mapped.txt"
      frame = pd.DataFrame({
          "n": [1, 2], "lists": [[1], [2]], "when": pd.to_datetime(["2020-01-01", "2020-01-02"]),
          "kind": [Model, Model]})
      frame.attrs["made_by"] = Model
    cell: |
      model.weights[:] = 7; model.log.append(1)
      grid[0, 1] = 9; sparse += 1; things[1].append(2); things[2] = "b"
      frame.loc[0, "n"] = 5; row = grid[1]
    check: |
      (model.weights.tolist(), model.log, column.tolist(), np.shares_memory(row, grid),
       sparse.tolist(), empty.shape, tail.tolist(), type(mapped).__name__, mapped.tobytes(),
       frame.n.tolist(), frame.lists.tolist(), frame.when.dt.day.tolist(),
       frame.attrs["made_by"] is frame.kind[0] is type(model))
    expected: >-
      ([7.0, 7.0, 7.0], [1], [9, 4], True, [1, 11, 21, 31], (0, 2), [[1, 2], 'b'], 'memmap',
      b'abcdefgh', [5, 2], [[1], [2]], [1, 2], True)

  tensors:
    set_up: |
      import torch
      net = torch.nn.Linear(1, 1, bias=False); torch.nn.init.ones_(net.weight)
      sgd = torch.optim.SGD(net.parameters(), lr=0.5)
      script = torch.jit.script(torch.nn.Flatten(0))
      torch.distributed.init_process_group(
          "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
      wrapped = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 2))
      compiled = torch.compile(lambda x: x + 1, backend="eager")
    cell: |
      loss = net(torch.ones(1)).sum(); loss.backward(); sgd.step()
    check: |
      (net.weight.item(), sgd.param_groups[0]["params"][0] is net.weight, repr(loss),
       script(torch.ones(1, 2)).tolist(), wrapped.module.out_features,
       compiled._torchdynamo_orig_callable(1))
    expected: >-
      (0.5, True, 'tensor(1., grad_fn=<SumBackward0>)', [1.0, 1.0], 2, 2)

  public:
    set_up: |
      import jupyterlab_jobs as jj
      from jupyterlab_jobs import client_lib
      from jupyterlab_jobs.model import errors
      names = {name: getattr(jj, name) for name in jj.__all__ if name != "__version__"}
      lib_names = {name: getattr(client_lib, name) for name in client_lib.__all__}
      raised = [jj.InputError("no"), errors.StateError("not")]
      work = [jj.JobFile("job.yaml"), jj.Notebook("a.ipynb", {"n": 1})]
      training = client_lib.Job(
          "train.py", "none", "small", type=client_lib.Job.Type.pytorch,
          priority_class=client_lib.PriorityClass.low)
      sweep = jj.Trials("abc", [jj.Trial(0, {"x": 1}, "completed", {"loss": 0.5}, "j", _value=[2])])
    cell: |
      best = sweep.best("loss")
    check: |
      ([name for name, value in names.items() if value is not getattr(jj, name)],
       [name for name, value in lib_names.items() if value is not getattr(client_lib, name)],
       raised, work, training.script, training.type is client_lib.Job.Type.pytorch,
       training.priority_class is client_lib.PriorityClass.low, sweep.job, best is sweep[0],
       best.params, best.value)
    expected: >-
      ([], [], [InputError('no'), StateError('not')], [JobFile(path='job.yaml'),
      Notebook(path='a.ipynb', parameters={'n': 1})], 'train.py', True, True, 'abc', True, {'x': 1},
      2)

  handles:
    set_up: |
      import jupyterlab_jobs
      client = jupyterlab_jobs.Client()
      ended = client.submit("exit 3", name="ended")
      while not ended.ended: pass
      nightly = client.schedule("true", "0 3 * * *", name="nightly"); nightly.pause()
    cell: |
      handles = [client, ended, nightly]
    check: |
      ([type(each).__name__ for each in handles], ended.name, ended.status, ended.exit_code,
       len(nightly.id))
    expected: >-
      (['Client', 'Job', 'Schedule'], 'ended', 'failed', 3, 10)

  records:
    set_up: |
      import jupyterlab_jobs
      from jupyterlab_jobs import client_lib
      client = jupyterlab_jobs.Client()
      retried = client.submit("exit 3", retries=1, instance=["small", "large"]).wait(check=False)
      # Only DataSphere keeps a job's other instances in its record, so one is put there by hand.
      retried._last.fallbacks.append(jupyterlab_jobs.model.job.Instance.of(retried._last))
      group = client.submit("true", workers=2, launcher="plain").wait()
      sweep = client.submit("true {x}", sweep={"x": [1]}).wait()
      (trial,), table = sweep.trials, client_lib.get_instance_types()
    cell: |
      handles = [retried, group, sweep, trial, table]
    check: |
      ([each.status for each in handles[:4]], retried.attempt, retried.instance, trial.parameters,
       table.columns[:2], table.rows[-1][1])
    expected: >-
      (['failed', 'completed', 'completed', 'completed'], 2, 'small', {'x': '1'},
      ['region', 'instance_type'], 'large')

# The same, but it needs tensorflow-cpu.
keras:
  set_up: |
    import keras, numpy as np, tensorflow as tf
    layer = keras.layers.Dense(1, kernel_initializer="ones"); layer.build((1, 1))
    holder = tf.Module()
    holder.steps, holder.table = [tf.Variable(1.0)], {"a": 1}
    @tf.function
    def double(x): return 2 * x
  cell: |
    layer.kernel.assign([[3.0]]); holder.steps[0].assign_add(1.0)
    holder.steps.append(tf.Variable(5.0)); holder.table["b"] = 2
  check: |
    (layer(np.ones((1, 1))).numpy().tolist(), layer.weights[0] is layer.kernel,
     [float(double(each)) for each in holder.steps], sorted(holder.table.items()))
  expected: >-
    ([[3.0]], True, [4.0, 10.0], [('a', 1), ('b', 2)])
