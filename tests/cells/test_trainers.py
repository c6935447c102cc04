"""Trainers that the notebook makes and a job runs. These need the `training` dependency group."""

import pytest

pytestmark = pytest.mark.on_demand

HUGGING_FACE = """
import torch
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments
torch.manual_seed(0)
rows = [{"input_ids": torch.tensor([1 + i % 2] * 4), "labels": i % 2} for i in range(32)]
config = BertConfig(vocab_size=4, hidden_size=8, num_hidden_layers=1, num_attention_heads=1,
                    intermediate_size=8)
def compute_metrics(p):
    return {"accuracy": float((p.predictions.argmax(-1) == p.label_ids).mean())}
model = BertForSequenceClassification(config)
args = TrainingArguments("out", learning_rate=0.03, num_train_epochs=5, eval_strategy="epoch",
                         report_to="tensorboard")
trainer = Trainer(model, args, train_dataset=rows, eval_dataset=rows,
                  compute_metrics=compute_metrics)
before = trainer.evaluate()
"""
LIGHTNING = """
import lightning as L, torch
from torch.utils.data import DataLoader, TensorDataset
L.seed_everything(0)
class Line(L.LightningModule):
    def __init__(self, lr=0.1):
        super().__init__()
        self.save_hyperparameters()
        self.layer = torch.nn.Linear(1, 1)
    def training_step(self, batch, _):
        return (self.layer(batch[0]) - batch[1]).square().mean()
    def validation_step(self, batch, index):
        self.log("loss", self.training_step(batch, index))
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=self.hparams.lr)
X = torch.randn(64, 1)
loader = DataLoader(TensorDataset(X, 3 * X), batch_size=8, shuffle=True)
model = Line()
trainer = L.Trainer(max_epochs=5)
"""


def test_a_hugging_face_trainer_trains_in_a_job_as_it_does_here(kernel):
    pytest.importorskip("accelerate")
    kernel.run(HUGGING_FACE + "trainer.train()\nexpected = trainer.evaluate()['eval_loss']")
    kernel.run(HUGGING_FACE)
    shown = kernel.run("%%remote_job\ntrainer.train()")
    assert "cannot" not in shown.stderr
    assert kernel.value("trainer.state.global_step") == "20"
    kernel.run("here = trainer.evaluate()")
    assert kernel.value("here['eval_loss'] == expected, here['eval_accuracy']") == "(True, 1.0)"
    kernel.run("%%remote_job\nthere = trainer.predict(rows).metrics")
    assert kernel.value("there['test_loss'] == expected") == "True"
    assert kernel.value("trainer.predict(rows).metrics['test_loss'] == expected") == "True"


def test_a_hugging_face_trainer_that_a_job_made_works_here(kernel):
    pytest.importorskip("accelerate")
    kernel.run(f"%%remote_job\n{HUGGING_FACE}trainer.train()")
    assert kernel.value("trainer.evaluate()['eval_accuracy']") == "1.0"


def test_a_lightning_trainer_fits_in_a_job(kernel):
    pytest.importorskip("lightning")
    kernel.run(LIGHTNING)
    kernel.run("%%remote_job\ntrainer.fit(model, loader, loader)")
    assert kernel.value("trainer.global_step, round(model.layer.weight.item(), 1)") == "(40, 3.0)"
    kernel.run("here = trainer.validate(model, loader)[0]['loss']")
    kernel.run("%%remote_job\nthere = trainer.validate(model, loader)[0]['loss']")
    assert kernel.value("here < 0.01, there < 0.01") == "(True, True)"


def test_a_hugging_face_trainer_takes_the_device_of_the_job(kernel):
    """With no GPU here, accelerate is told that the job's best device is another CPU."""
    pytest.importorskip("accelerate")
    kernel.run(HUGGING_FACE)
    shown = kernel.run(
        "%%remote_job --env ACCELERATE_TORCH_DEVICE=cpu:1\n"
        "trainer.train(); print(args.device, trainer.accelerator.device)"
    )
    assert shown.stdout.endswith("cpu:1 cpu:1\n")
    assert kernel.value("str(args.device), trainer.evaluate()['eval_accuracy']") == "('cpu', 1.0)"


def test_a_hugging_face_trainer_joins_the_ranks_of_a_job(kernel):
    pytest.importorskip("accelerate")
    kernel.run(HUGGING_FACE.replace('"out",', '"out", use_cpu=True, bf16=True,'))
    kernel.run(
        "%%remote_job --launcher torchrun --processes-per-worker 2\n"
        "trainer.train(); ranks = args.world_size"
    )
    assert kernel.value("ranks, trainer.state.global_step, args.world_size") == "(2, 10, 1)"
    assert kernel.value("trainer.evaluate()['eval_loss'] < before['eval_loss']") == "True"


def test_a_lightning_trainer_made_for_the_cpu_is_not_sent_to_a_gpu(kernel, configure):
    pytest.importorskip("lightning")
    configure("backends: {local: {cpus: 8, gpu-ids: [0, 1]}}")
    kernel.run(LIGHTNING)
    shown = kernel.fail("%%remote_job --gpus 1\ntrainer.fit(model, loader)")
    assert "`trainer = L.Trainer(max_epochs=5)`" in shown.error["evalue"]
    assert "Nothing was submitted" in shown.error["evalue"]
    kernel.run("trainer = L.Trainer(accelerator='cpu')")
    kernel.run("%%remote_job --gpus 1 --dry-run\ntrainer.fit(model, loader)")


def test_a_pipeline_takes_the_device_of_the_job(kernel, write):
    """With no GPU here, the job is told that its best device is another CPU."""
    pytest.importorskip("accelerate")
    write({"vocabulary/vocab.txt": "[PAD]\n[UNK]\n[CLS]\n[SEP]\n"})
    kernel.run(HUGGING_FACE)
    kernel.run(
        "from transformers import BertTokenizer, pipeline\n"
        "from jupyterlab_jobs.state.hardware import expressions\n"
        "tokenizer = BertTokenizer.from_pretrained('vocabulary')\n"
        "free = pipeline('text-classification', model=model, tokenizer=tokenizer)\n"
        "told = pipeline('text-classification', model=model, tokenizer=tokenizer, device='cpu')\n"
        "from jupyterlab_jobs import Adapter, register_adapter\n"
        "def pretend(_): expressions.best_device = lambda: 'cpu:1'\n"
        "import os\n"
        "register_adapter(Adapter('gpu', get=lambda: {'pid': os.getpid()}, set=pretend))"
    )
    shown = kernel.run("%%remote_job --no-return\nprint(free.device, told.device, len(free('a')))")
    assert shown.stdout == "cpu:1 cpu 1\n"
