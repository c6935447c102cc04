"""Each case must print, show and raise the same with its marked cells run as jobs as without."""

import pytest
from compare_cells import read_cases, verdicts
from support import ROOT

CASES = {
    f"{path.stem}: {case.name}": case
    for path in sorted((ROOT / "tests" / "cases").glob("*.yaml"))
    for case in read_cases(path, every=1)
}


SLOW = {"state: TorchScript and numba": pytest.mark.on_demand}


@pytest.mark.parametrize("name", [pytest.param(name, marks=SLOW.get(name, ())) for name in CASES])
def test_a_remote_cell_agrees_with_a_local_one(name, client, monkeypatch):
    monkeypatch.delenv("PYTEST_CURRENT_TEST")
    assert verdicts(CASES[name], "%%remote_job --quiet", "jupyterlab_jobs") == [None]
    assert len(client.jobs()) == len(CASES[name].remote)
