"""Objects of libraries whose own pickling fails, or changes them."""

from importlib.util import find_spec

import pytest

pytestmark = pytest.mark.on_demand


def needs(module):
    return pytest.mark.skipif(not find_spec(module), reason=f"pip install {module}")


@needs("statsmodels")
def test_a_model_fitted_from_a_formula_predicts_on_the_other_side(notebook):
    notebook.run(
        "import pandas as pd, statsmodels.formula.api as smf\n"
        "def square(x): return x * x\n"
        "data, new = pd.DataFrame({'x': [1, 2, 3], 'y': [3, 9, 19]}), pd.DataFrame({'x': [10]})\n"
        "here = smf.ols('y ~ center(square(x))', data).fit()"
    )
    job = notebook.remote(
        "there = smf.ols('y ~ square(x)', data).fit()\nround(here.predict(new)[0])"
    )
    assert job.value == notebook.run("round(there.predict(new)[0])") == "201"


@needs("param")
def test_a_watcher_of_another_object_keeps_its_owner(notebook):
    notebook.run(
        "import param\n"
        "class Tank(param.Parameterized):\n"
        "    level = param.Integer(0)\n"
        "class Gauge(param.Parameterized):\n"
        "    tank, seen = param.Parameter(), param.List()\n"
        "    @param.depends('tank.level', watch=True)\n"
        "    def note(self): self.seen.append(self.tank.level)\n"
        "tank = Tank(); gauge = Gauge(tank=tank)"
    )
    notebook.remote("tank.level = 1; spare = Tank()")
    assert notebook.run("tank.level = 2\ngauge.seen") == "[1, 2]"
    assert notebook.run("len({tank.name, spare.name, Tank().name})") == "3"


@needs("jax")
def test_jax_keeps_its_options_and_its_precision(notebook):
    notebook.run(
        "import jax, jax.numpy as jnp\n"
        "jax.config.update('jax_num_cpu_devices', 3)\n"
        "narrow = jnp.ones(1)"
    )
    job = notebook.remote(
        "jax.config.update('jax_enable_x64', True)\n"
        "wide = jnp.array(1.0) / 3\n"
        "len(jax.devices('cpu')), narrow.dtype.name"
    )
    assert job.value == "(3, 'float32')"
    thirds = "float(wide), float(jnp.array(1.0) / 3)"
    assert notebook.run(thirds) == notebook.remote(thirds).value == repr((1 / 3, 1 / 3))
