"""Each case must print, show and raise the same with its marked cells run as jobs as without."""

from contextlib import closing, contextmanager
from importlib.metadata import version

import pytest
from compare_cells import read_cases, verdicts
from support import ROOT, Kernel

CASES = {
    f"{path.stem}: {case.name}": case
    for path in sorted((ROOT / "tests" / "cases").glob("*.yaml"))
    for case in read_cases(path, every=1)
}


MARKS = {
    "in_place: frame changed in place while a column is held": pytest.mark.xfail(
        int(version("pandas").split(".")[0]) < 3,
        reason="Before pandas 3, a column shares its frame's very index.",
        strict=True,
    ),
    "state: TorchScript and numba": pytest.mark.on_demand,
    "in_place: torch scheduler": pytest.mark.on_demand,
    "objects: pint registry and quantities": pytest.mark.on_demand,
    "native_objects: XGBoost": pytest.mark.on_demand,
    "native_objects: Optuna": pytest.mark.on_demand,
    "native_objects: paths in Arrow and polars": pytest.mark.on_demand,
}


@pytest.mark.parametrize("name", [pytest.param(n, marks=MARKS.get(n, ())) for n in CASES])
def test_a_remote_cell_agrees_with_a_local_one(name, client):
    case = CASES[name]

    @contextmanager
    def kernel_in(folder):
        with closing(Kernel(folder, load_extension=False)) as kernel:
            yield kernel.client

    assert verdicts(case, "%%remote_job --quiet", "jupyterlab_jobs", kernel_in) == [None]
    assert len(client.jobs()) == len(case.remote)
