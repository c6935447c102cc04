# Training with libraries whose objects live in C or in a database.
# The right result of each case is whatever it gives when run locally.
- name: LightGBM
  cells:
    - |
      import lightgbm as lgb, numpy as np, pandas as pd
      rng = np.random.default_rng(0); X = pd.DataFrame(rng.normal(size=(300, 3)), columns=list("abc"))
      X["kind"] = pd.Categorical(rng.choice(["x", "y", "z"], 300)); y = X.a * 2 + (X.kind == "x")
      params = {"verbose": -1, "num_threads": 1}
      def seen(model): return model.predict(X[:3]).round(8).tolist()
      dtrain = lgb.Dataset(X, y, weight=rng.uniform(1, 2, 300), init_score=np.ones(300)); dvalid = dtrain.create_valid(X[:50], y[:50])
      built = lgb.Dataset(X, y, params={**params, "max_bin": 15}, free_raw_data=False).construct(); estimator = lgb.LGBMRegressor(n_estimators=5, **params)
    - remote: |
        history = {}
        bst = lgb.train(params, dtrain, 10, valid_sets=[dvalid], callbacks=[lgb.record_evaluation(history), lgb.early_stopping(3, verbose=False)])
        other = lgb.train(params, built, 3); made = lgb.Dataset(X, y, params=params).construct(); estimator.fit(X, y);
    - |
      again = lgb.train(params, dtrain, 5, valid_sets=[dvalid])
      seen(bst), seen(other), seen(again), seen(estimator), seen(lgb.train(params, made, 2)), history, again.best_score, dtrain.num_data()
    - remote: |
        print(seen(bst), seen(lgb.train(params, dtrain, 5, valid_sets=[dvalid])), lgb.cv(params, dtrain, 3, nfold=2, stratified=False))
        more = lgb.train(params, built, 2, init_model=other); dtrain.set_label(-y); estimator.fit(X, -y);
    - seen(more), seen(lgb.train(params, dtrain, 2)), seen(lgb.train(params, built, 2, init_model=more)), seen(estimator)
- name: XGBoost
  cells:
    - |
      import numpy as np, pandas as pd, xgboost as xgb
      rng = np.random.default_rng(0); X = pd.DataFrame(rng.normal(size=(300, 3)), columns=list("abc"))
      X["kind"] = pd.Categorical(rng.choice(["x", "y", "z"], 300)); y = X.a * 2 + (X.kind == "x"); X.loc[0, "b"] = np.nan
      dtrain = xgb.DMatrix(X, y, weight=rng.uniform(1, 2, 300), enable_categorical=True); params = {"nthread": 1}
      estimator = xgb.XGBRegressor(n_estimators=5, n_jobs=1, enable_categorical=True)
      other = X.assign(kind=X.kind.cat.reorder_categories(["z", "x", "y"]))
    - remote: |
        history = {}; bst = xgb.train(params, dtrain, 5, evals=[(dtrain, "train")], evals_result=history, verbose_eval=False)
        made = xgb.DMatrix(X[:9], enable_categorical=True); estimator.fit(X, y); print(xgb.cv(params, dtrain, 2, nfold=2))
    - bst.predict(made), bst.inplace_predict(other[:9]), estimator.predict(X[:3]), history, xgb.train(params, dtrain, 2).predict(made)
    - remote: bst.update(dtrain, 5); dtrain.set_label(-y); estimator.fit(X, -y);
    - bst.predict(made), bst.num_boosted_rounds(), dtrain.get_label()[:3], dtrain.feature_names, estimator.predict(X[:3])
- name: Optuna
  cells:
    - |
      import optuna
      optuna.logging.set_verbosity(optuna.logging.ERROR)
      def objective(trial): return (trial.suggest_float("x", -3, 3) - 1) ** 2
      studies = [optuna.create_study(storage=url, sampler=optuna.samplers.TPESampler(seed=0, n_startup_trials=3)) for url in (None, "sqlite:///o.db")]
      def run(n):
          for study in studies: study.optimize(objective, n)
          return [(len(study.trials), study.best_params) for study in studies]
      run(2)
    - remote: run(4)
    - run(2)
    - remote: run(1)
    - run(0)
- name: paths in Arrow and polars
  files:
    img/a.txt: x
  cells:
    - |
      import os, pandas as pd, polars as pl, pyarrow as pa
      here = pl.DataFrame({"n": [1]})
    - remote: |
        path = os.path.abspath("img/a.txt")
        table = pa.table({"p": [path], "nested": [[path]], "kind": pa.array([path]).dictionary_encode()})
        column, frame, series = pd.Series([path], dtype="string[pyarrow]"), pl.DataFrame({"p": [path], "n": [1]}), pl.Series("p", [path])
        here.insert_column(1, series);
    - |
      found = [table["p"][0].as_py(), table["nested"][0].as_py()[0], table["kind"][0].as_py(), column[0], frame["p"][0], series[0], here["p"][0]]
      [each == os.path.abspath("img/a.txt") for each in found], column.dtype, frame.columns
    - remote: "[open(each).read() for each in (table['p'][0].as_py(), column[0], frame['p'][0])]"
