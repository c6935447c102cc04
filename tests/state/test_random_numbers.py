"""Jobs that start from one state of a generator."""

import ast

SEED = """
import numpy as np, random, torch
random.seed(0); np.random.seed(0); torch.manual_seed(0)
rng, own = np.random.default_rng(0), torch.Generator().manual_seed(0)
"""
DRAW = """[random.random(), float(np.random.rand()), torch.rand(1).item(), float(rng.random()),
    torch.rand(1, generator=own).item(), sum(random.random() for _ in range(700)),
    torch.rand(700).sum().item()]"""


def test_detached_jobs_draw_apart_and_reproducibly(notebook):
    notebook.preload("torch")

    def draw(sent):
        return ast.literal_eval(notebook.work(sent).value)

    def detach(count):
        return [notebook.send(DRAW, own_random_stream=True) for _ in range(count)]

    notebook.run(SEED)
    local = ast.literal_eval(notebook.run(DRAW))
    notebook.run(SEED)
    jobs = detach(3)
    assert len({sent.fingerprint for sent in jobs}) == 1
    drawn = list(map(draw, jobs))
    assert drawn[0] == local
    assert {len(set(numbers)) for numbers in zip(*drawn, strict=True)} == {3}
    assert ast.literal_eval(notebook.run(DRAW)) == local

    notebook.run(SEED)
    detach(1)
    notebook.run(SEED)
    notebook.preload()  # The job now imports the libraries after it has received their settings.
    assert draw(detach(2)[1]) == drawn[1]


def test_a_cell_that_is_detached_again_draws_other_numbers(kernel):
    kernel.run("import random; random.seed(0); expected = random.Random(0).random()")
    for name in "ab":
        kernel.run(f"%%remote_job --detach --name {name}\n{name} = random.random()")
    kernel.run("%%remote_job\nc = random.random()")
    kernel.run("%job attach a\n%job attach b")
    assert kernel.value("a == c == expected != b") == "True"
