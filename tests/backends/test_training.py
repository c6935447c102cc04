"""Training is killed midway, restarted from its checkpoint, and its result is used here.

These need the `training` dependency group, and the first downloads a model.
"""

import json
from pathlib import Path

import pytest
from support import ROOT, until, until_logged

pytestmark = [pytest.mark.on_demand, pytest.mark.timeout(1200)]

# The first attempt waits to be killed. It leaves a mark, which the restart is given.
PAUSE = """
def pause():
    if not os.path.exists("was-paused"):
        open("was-paused", "w").close()
        print("paused", flush=True)
        while True: time.sleep(0.05)
"""
HUGGING_FACE_PAUSE = """
import transformers
class Pause(transformers.TrainerCallback):
    def on_epoch_begin(self, args, state, control, **_):
        print("from step", state.global_step)
    def on_step_end(self, args, state, control, **_):
        if state.global_step == 65: pause()
trainer.add_callback(Pause())
"""
LIGHTNING = """
import glob, lightning as L, torch
from torch.utils.data import DataLoader, TensorDataset
class Line(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)
    def on_train_epoch_start(self):
        print("epoch", self.current_epoch)
        if self.current_epoch == 3: pause()
    def training_step(self, batch, _):
        return (self.layer(batch[0]) - batch[1]).square().mean()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)
X = torch.randn(64, 1)
loader, model = DataLoader(TensorDataset(X, 3 * X), batch_size=8), Line()
"""
LIGHTNING_FIT = """%%remote_job --detach
last = max(glob.glob("lightning_logs/*/checkpoints/*"), default=None)
L.Trainer(max_epochs=6, enable_progress_bar=False).fit(model, loader, ckpt_path=last)
"""
LIGHTGBM = """
import lightgbm as lgb, numpy as np
X = np.random.default_rng(0).normal(size=(500, 3)); y = 3 * X[:, 0]
dtrain = lgb.Dataset(X, y, free_raw_data=False)
def save(env):
    print("round", env.iteration)
    env.model.save_model("model.txt")
    if env.iteration == 19: pause()
"""
LIGHTGBM_TRAIN = """%%remote_job --detach
last = lgb.Booster(model_file="model.txt") if os.path.exists("model.txt") else None
done = last.current_iteration() if last else 0
booster = lgb.train({"verbose": -1}, dtrain, 60 - done, init_model=last, callbacks=[save])
"""


@pytest.fixture
def notebook(site, kernel):
    kernel.run(f"import os, time{PAUSE}")
    return kernel


def killed_and_restarted(kernel, client, cell):
    """What the restart printed."""
    first = kernel.run(cell).job_id
    until(
        lambda: "paused" in until_logged(client, first, "") or client.get(first).status.ended, 900
    )
    kernel.run(f"%job kill {first}")
    assert client.get(first).reason.value == "killed", until_logged(client, first, "")
    second = kernel.run(f"%job restart {first}").job_id
    client.wait(second)
    shown = kernel.run(f"%job attach {second}")
    assert "Traceback" not in shown.stderr
    return shown.stdout


@pytest.mark.on("local", "slurm")
def test_the_hugging_face_example(notebook, client):
    pytest.importorskip("accelerate")
    cells = json.loads((ROOT / "examples/fine-tuning/classifier.ipynb").read_text())["cells"]
    *before, training, predicting = (
        "".join(c["source"]) for c in cells if c["cell_type"] == "code"
    )
    for source in (*before, HUGGING_FACE_PAUSE):
        notebook.run(source)
    printed = killed_and_restarted(notebook, client, training.replace("\n", " --detach\n", 1))
    assert [line for line in printed.splitlines() if "step" in line] == [
        "from step 60",
        "from step 90",
    ]
    assert notebook.value("trainer.state.global_step") == "120"
    notebook.run(predicting)
    assert notebook.value("[each['label'] for each in _]") == "['positive', 'negative']"
    saved = sorted(path.name for path in Path("reviews-model").iterdir())
    assert saved == ["checkpoint-120", "checkpoint-90"]
    cell = "%%remote_job\ntrainer.evaluate()['eval_accuracy']"
    assert notebook.value(cell) == "1.0"
    assert (
        ".safetensors"
        not in notebook.run(cell.replace("\n", " --dry-run\n")).stdout.partition("Left out")[0]
    )


@pytest.mark.on("local", "slurm")
def test_lightning(notebook, client):
    pytest.importorskip("lightning")
    notebook.run(LIGHTNING)
    printed = killed_and_restarted(notebook, client, LIGHTNING_FIT)
    assert [line for line in printed.splitlines() if line.startswith("epoch")] == [
        f"epoch {number}" for number in (3, 4, 5)
    ]
    assert notebook.value("round(model.layer.weight.item(), 1)") == "3.0"
    # A later fit has a folder of its own. Under Slurm, Lightning numbers it by the job's id.
    notebook.run("%%remote_job\nL.Trainer(max_epochs=1).fit(model, loader)")
    assert len(list(Path("lightning_logs").glob("version_*/checkpoints/*"))) == 3


@pytest.mark.on("local", "slurm")
def test_lightgbm(notebook, client):
    notebook.run(LIGHTGBM)
    printed = killed_and_restarted(notebook, client, LIGHTGBM_TRAIN)
    assert printed.splitlines() == [f"round {number}" for number in range(20, 60)]
    checks = "booster.current_iteration(), bool(abs(booster.predict(X) - y).mean() < 0.2)"
    assert notebook.value(checks) == "(60, True)"


@pytest.mark.on("local", "host")
def test_objects_that_point_at_files_find_them(site, kernel):
    pytest.importorskip("datasets")
    kernel.run("""import os
os.environ["HF_HOME"] = os.path.abspath("../../hf")
import datasets, optuna, polars as pl
study = optuna.create_study(study_name="s", storage="sqlite:///o.db")
study.optimize(lambda trial: trial.suggest_float("x", 0, 1), 20)
pl.DataFrame({"n": [1, 2, 3]}).write_csv("rows.csv")
lazy = pl.scan_csv("rows.csv")
rows = datasets.Dataset.from_csv("rows.csv")""")
    assert kernel.run("%%remote_job\nprint(study.study_name)").stdout == "s\n"
    kernel.run("%%remote_job\nstudy.optimize(lambda trial: trial.suggest_float('x', 0, 1), 5)")
    assert (
        kernel.value("len(optuna.load_study(study_name='s', storage='sqlite:///o.db').trials)")
        == "25"
    )
    assert kernel.value("%%remote_job\nlazy.collect()['n'].sum(), sum(rows['n'])") == "(6, 6)"
    kernel.run("%%remote_job\ndoubled = rows.map(lambda row: {'n': 2 * row['n']})")
    assert kernel.value("list(doubled['n'])") == "[2, 4, 6]"
