"""Each case must print, show and raise the same with its marked cells run as jobs as without."""

import re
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


# From light to heavy: the service's fork server starts anew when a notebook has fewer of them.
LIBRARIES = ("numpy", "pandas", "sklearn", "torch")


def heaviest_library(case):
    """Of those that the notebook imports before its first job. Its kernels have it from birth."""
    set_up = "\n".join(case.cells[: min(case.remote, default=0)])
    imports = " ".join(re.findall(r"^(?:import|from) .*", set_up, re.MULTILINE))
    return tuple(name for name in LIBRARIES if re.search(rf"\b{name}\b", imports))[-1:]


def parameters():
    for imported in ((), *zip(LIBRARIES)):
        group = pytest.mark.xdist_group("-".join(("cases", *imported)))
        for name, case in CASES.items():
            if heaviest_library(case) == imported:
                marks = [group, *filter(None, [MARKS.get(name)])]
                yield pytest.param(case, imported, id=name, marks=marks)


@pytest.mark.parametrize(("case", "imported"), list(parameters()))
def test_a_remote_cell_agrees_with_a_local_one(case, imported, client):
    @contextmanager
    def kernel_in(folder):
        with closing(Kernel(folder, imported=imported, load_extension=False)) as kernel:
            yield kernel.client

    assert verdicts(case, "%%remote_job --quiet", "jupyterlab_jobs", kernel_in) == [None]
    assert len(client.jobs()) == len(case.remote)
