"""Random graphs, aliases and changes give the same in a job as in the notebook."""

import os

import pytest
from state.random_graphs import CLASSES

GRAPHS = 40
SET_UP = """
from random_graphs import describe, stir
graphs = [stir(f"{seed} {n}", [[], {}], CLASSES, 150) for n in range(count)]
first, second, home = ([graph[i::3] for graph in graphs] for i in range(3))
"""
CELL = (
    "new = [stir(f'{step} {n}', [*a, *b], CLASSES) for n, (a, b) in enumerate(zip(first, second))]"
)
EVERYTHING = "[describe([*graph, *made]) for graph, made in zip(graphs, new)], CALLS"


@pytest.mark.parametrize("seed", range(int(os.environ.get("STATE_TEST_SEEDS", "2"))))
def test_jobs_agree_with_local_execution(notebook, seed):
    notebook.run(f"seed, count = {seed}, {GRAPHS}")
    outcomes = []
    for run in (notebook.run, notebook.remote, lambda cell: notebook.pull(notebook.detach(cell))):
        notebook.run(CLASSES + SET_UP)
        for step in range(2):
            notebook.run(f"step = {seed}, {step}")
            run(CELL)
        outcomes.append(notebook.run(EVERYTHING).split("), ('"))
    assert outcomes[1] == outcomes[0]
    assert outcomes[2] == outcomes[0]
