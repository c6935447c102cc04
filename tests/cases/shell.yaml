# What the notebook has set up in IPython itself, and cells that lean on the shell or the system.
# The right result of each case is whatever it gives when run locally.
- name: every expression is shown, and precision holds
  cells:
    - |
      from IPython.core.interactiveshell import InteractiveShell
      InteractiveShell.ast_node_interactivity = "all"
      %precision 2
    - remote: |
        1 / 3
        print("between")
        2 / 3
- name: figure format goes and returns
  cells:
    - |
      import matplotlib.pyplot as plt
      %config InlineBackend.figure_formats = ["svg"]
    - remote: plt.plot([1]);
    - remote: "%config InlineBackend.figure_formats = ['jpeg']"
    - plt.plot([1]);
- name: magics defined and loaded in the notebook
  files:
    shout.py: |
      def load_ipython_extension(shell):
          shell.register_magic_function(lambda line: line.upper(), "line", "shout")
  cells:
    - |
      %load_ext shout
      %alias greet echo hello
      from IPython.core.magic import register_line_magic
      FACTOR = 2
      @register_line_magic
      def twice(line): return line * FACTOR
    - remote: |
        a = %shout hi
        b = %twice ab
        a, b
    - remote: "%greet you"
- name: magic and extension made in the job
  cells:
    - remote: |
        %load_ext autoreload
        from IPython.core.magic import register_line_magic
        @register_line_magic
        def thrice(line): return line * 3
    - "%autoreload 2"
    - "%thrice a"
- name: formatter registered in the notebook
  cells:
    - |
      class Money: pass
      get_ipython().display_formatter.formatters["text/html"].for_type(Money, lambda m: "<b>$</b>");
    - remote: Money()
- name: script magics and run
  files:
    prepare.py: "import util\nprepared = util.N + 1"
    util.py: "N = 41"
    list.txt: "a\nb\n"
  cells:
    - remote: "%run prepare.py"
    - prepared
    - remote: |
        %%bash
        wc -l < list.txt > count.txt
    - remote: |
        %%writefile made.py
        X = 3
    - import made; made.X, open("count.txt").read()
- name: change of folder and of the environment by magic
  files:
    sub/here.txt: "found"
  cells:
    - remote: |
        %cd -q sub
        %env MODE=fast
    - import os; open("here.txt").read(), os.environ["MODE"]
- name: misused magic
  cells:
    - remote: "%no_such_magic"
- name: file left open by the cell is flushed
  cells:
    - remote: |
        log = open("log.txt", "w")
        print("line", file=log, flush=True)
    - open("log.txt").read()
- name: database file is updated
  cells:
    - |
      import sqlite3
      with sqlite3.connect("runs.db") as db: db.execute("create table t (n)")
      db.close(); del db
    - remote: |
        with sqlite3.connect("runs.db") as db: db.execute("insert into t values (1)")
        db.close()
    - sqlite3.connect("runs.db").execute("select * from t").fetchall()
- name: pandas first imported in the job shows wide frames as a notebook does
  cells:
    - remote: |
        import pandas as pd
        pd.DataFrame([range(1000, 1019)])
- name: joblib workers
  cells:
    - |
      from joblib import Parallel, delayed
      K = 3
      def times(x): return K * x
    - remote: Parallel(n_jobs=2)(delayed(times)(i) for i in range(4))
- name: output of threads and of a long value
  cells:
    - remote: |
        from concurrent.futures import ThreadPoolExecutor
        pool = ThreadPoolExecutor(1)
        pool.submit(display, "from a thread").result()
        "x" * 3_000_000
- name: printed paths are the notebook's
  cells:
    - import os
    - remote: |
        !pwd
        os.path.abspath("made.txt")
- name: a library listens for messages from the browser
  cells:
  - remote: |
      manager = get_ipython().kernel.comm_manager
      manager.register_target("plots", print)
      print("plots" in manager.targets)
      del manager
