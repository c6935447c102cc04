"""Each case must print, show and raise the same with its marked cells run as jobs as without."""

from importlib.metadata import version

import pytest
from compare_cells import read_cases, verdicts
from support import ROOT, fresh_home

from jupyterlab_jobs.service_client import ServiceClient

CASES = {
    f"{path.stem}: {case.name}": case
    for path in sorted((ROOT / "tests" / "cases").glob("*.yaml"))
    for case in read_cases(path, every=1)
}


MARKS = {
    "in_place: frame changed in place while a column is held": pytest.mark.xfail(
        int(version("pandas").split(".")[0]) < 3,
        reason="Before pandas 3, a column shares its frame's very index. See docs/guide/objects.md.",
        strict=True,
    ),
    "state: TorchScript and numba": pytest.mark.on_demand,
    "in_place: torch scheduler": pytest.mark.on_demand,
    "objects: pint registry and quantities": pytest.mark.on_demand,
    "native_objects: XGBoost": pytest.mark.on_demand,
    "native_objects: Optuna": pytest.mark.on_demand,
    "native_objects: paths in Arrow and polars": pytest.mark.on_demand,
}


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    """One service for all cases, as for all of a user's notebooks."""
    with (
        pytest.MonkeyPatch.context() as patch,
        fresh_home(tmp_path_factory.mktemp("cases"), patch) as home,
    ):
        yield ServiceClient(home)


@pytest.mark.parametrize("name", [pytest.param(n, marks=MARKS.get(n, ())) for n in CASES])
def test_a_remote_cell_agrees_with_a_local_one(name, client, monkeypatch):
    monkeypatch.delenv("PYTEST_CURRENT_TEST")
    before = len(client.jobs())
    assert verdicts(CASES[name], "%%remote_job --quiet", "jupyterlab_jobs") == [None]
    assert len(client.jobs()) - before == len(CASES[name].remote)
