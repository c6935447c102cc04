# What cells do to libraries reaches jobs, and what jobs do to them reaches the notebook.
- name: registrations with pandas, tqdm and matplotlib
  cells:
  - |
    import matplotlib as mpl, pandas as pd
    from tqdm import tqdm
    tqdm.pandas(disable=True)
    @pd.api.extensions.register_series_accessor("twice")
    class Twice:
        def __init__(self, s): self.s = s
        def total(self): return int(2 * self.s.sum())
    def add_colormap(name, *, colors=("r", "b")):
        print("adding", name)
        open("log.txt", "a").write(name)
        cmap = mpl.colors.ListedColormap(list(colors), name=name)
        if name not in mpl.colormaps:
            mpl.colormaps.register(cmap)
    for name, colors in {"duo": "rb", "trio": "rgb"}.items():
        add_colormap(name, colors=colors)
    s = pd.Series([1, 2])
  - remote: |
      print(s.progress_apply(lambda v: v + 1).tolist(), s.twice.total())
      print(mpl.colormaps["duo"].N, mpl.colormaps["trio"].N)
      add_colormap("solo", colors="k")
  - mpl.colormaps["solo"].N, open("log.txt").read()
- name: registrations and patches in the standard library and YAML
  files:
    setup_csv.py: |
      import csv
      csv.register_dialect("pipes", delimiter="|")
      def widen(limit=77): csv.field_size_limit(limit)
    shapes.py: |
      import functools
      @functools.singledispatch
      def describe(x): return "thing"
  cells:
  - |
    import codecs, copyreg, csv, fractions, functools, mimetypes, numbers, pickle, statistics, string
    import setup_csv, shapes, yaml
    setup_csv.widen()
    tag = "!double"
    yaml.add_constructor(tag, lambda loader, node: 2 * int(node.value), Loader=yaml.SafeLoader)
    tag = "!other"
    class Point: pass
    class Pet(yaml.YAMLObject):
        yaml_tag, yaml_loader = "!Pet", yaml.SafeLoader
    copyreg.pickle(Point, lambda p: (str, ("a point",)))
    numbers.Number.register(Point)
    @shapes.describe.register
    def _(x: int): return "int"
    @shapes.describe.register(str)
    def _(x): return "text"
    codecs.register_error("stars", lambda error: ("*", error.end))
    mimetypes.add_type("text/x-mine", ".mine")
    for name in ["mean"]:
        setattr(statistics, name, lambda values: "patched")
    def add_to(cls):
        def add(function): setattr(cls, function.__name__, function)
        return add
    @add_to(fractions.Fraction)
    def half(self): return self / 2
    median = statistics.median
    @functools.wraps(median)
    def louder(values): return 10 * median(values)
    statistics.median = louder
    import builtins, math, warnings
    floor = math.floor
    math.floor = lambda x: floor(x) + 100
    builtins.answer, warnings.warn = 42, lambda *a, **k: print("quiet")
    if tag == "never":
        csv.register_dialect("never")
  - |
    raise ValueError
    csv.register_dialect("unreached")
  - remote: |
      print(sorted(csv.list_dialects()), csv.field_size_limit(), yaml.safe_load("!double 4"))
      print(pickle.loads(pickle.dumps(Point())), isinstance(Point(), numbers.Number))
      print([shapes.describe(x) for x in (1, "a", 1.0)], "é".encode("ascii", "stars"))
      print(mimetypes.guess_type("a.mine")[0], statistics.mean([1]), statistics.median([1]))
      print(fractions.Fraction(1).half(), yaml.safe_load("!Pet {legs: 4}").legs)
      print(answer, warnings.warn("x"), math.floor(1.5))
      csv.field_size_limit(5)
      setattr(string, "digits", "01")
  - print(csv.field_size_limit(), string.digits); csv.field_size_limit(6)
  - remote: print(csv.field_size_limit(5), string.digits)
  - remote: print(csv.field_size_limit())
- name: threads of torch, and a seed that is not set again
  cells:
  - |
    import torch
    def prepare(threads):
        torch.manual_seed(0)
        torch.set_num_threads(threads)
    prepare(3); first = torch.rand(1)
  - remote: print(torch.get_num_threads(), torch.rand(1))
- name: files that a job makes are as private as the notebook's
  cells:
  - import os; before = os.umask(0o077)
  - remote: open("private", "w").close()
  - oct(os.stat("private").st_mode)
- name: a pickle names a class that the cell does not
  cells:
  - |
    import joblib, pickle
    SCALE = 3
    class Model:
        def predict(self, x): return SCALE * x
    joblib.dump(Model(), "model.pkl"); saved = pickle.dumps([Model()])
  - remote: first = joblib.load("model.pkl"); print(first.predict(2))
  - remote: print(pickle.loads(saved)[0].predict(3))
  - isinstance(first, Model)
