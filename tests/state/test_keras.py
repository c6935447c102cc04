"""Needs tensorflow-cpu. Run with: pytest -m on_demand tests/state/test_keras.py"""

import pytest

pytestmark = pytest.mark.on_demand

MODEL = """
import keras, numpy as np, tensorflow as tf
keras.utils.set_random_seed(0)
class Net(keras.Model):
    def __init__(self, width):
        super().__init__()
        self.hidden, self.out = keras.layers.Dense(width, activation="relu"), keras.layers.Dense(1)
    def call(self, x): return self.out(self.hidden(x))
model, optimizer = Net(8), keras.optimizers.Adam(0.05)
x = np.linspace(-1, 1, 32, dtype="float32").reshape(-1, 1); y = 2 * x + 1
batches = tf.data.Dataset.from_tensor_slices((x, y)).batch(8)
@tf.function
def step(inputs, targets):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean((model(inputs) - targets) ** 2)
    gradients = tape.gradient(loss, model.trainable_variables)
    optimizer.apply_gradients(zip(gradients, model.trainable_variables))
    return loss
"""
TRAIN = "for epoch in range(20): loss = step(x, y)"
PREDICT = "model.predict(x, verbose=0).round(3).tolist(), int(optimizer.iterations), float(loss)"


def test_subclassed_model_trained_in_a_job_predicts_in_the_notebook(notebook):
    outcomes = []
    for run in (notebook.run, notebook.remote):
        notebook.run(MODEL)
        run(TRAIN)
        first = notebook.run(PREDICT)
        notebook.run("layer = model.out; loss = step(x, y)")
        run(TRAIN)
        outcomes.append((first, notebook.run(PREDICT), notebook.run("layer is model.out")))
    assert outcomes[1] == outcomes[0]


def test_fit_in_a_job(notebook):
    notebook.run(
        MODEL + "model = keras.Sequential([keras.layers.Dense(1)]); model.compile('sgd', 'mse')"
    )
    job = notebook.remote(
        "history = model.fit(x, y, epochs=3, verbose=0); model.evaluate(x, y, verbose=0)"
    )
    assert notebook.run("model.evaluate(x, y, verbose=0)") == job.value
    assert notebook.run("len(history.history['loss']), history.model is model") == "(3, True)"


def test_pipeline_is_named_with_a_remedy(notebook):
    notebook.run(MODEL)
    ((problem, _),) = notebook.send("list(batches)").problems
    assert "it is a tf.data pipeline. Build it in the cell" in problem
