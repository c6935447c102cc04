"""A parameter has the type of its default, or the user is told why it cannot."""

import json
from pathlib import Path

import pytest
from nbformat import v4
from support import cli

from jupyterlab_jobs.capture.analysis.notebook import read_notebook
from jupyterlab_jobs.capture.analysis.parameter_types import codes_in_kernel
from jupyterlab_jobs.capture.analysis.parameters import UntypedText, inject
from jupyterlab_jobs.model.errors import InputError

IMPORTS = """
import datetime as dt, enum, os, typing, numpy as np, pandas as pd
from decimal import Decimal
from pathlib import Path
Mode = enum.Enum("Mode", {"FAST": "quick", "SLOW": 2})
"""


def write_notebook(defaults, *later):
    cells = [v4.new_code_cell(defaults, metadata={"tags": ["parameters"]})]
    cells += map(v4.new_code_cell, later)
    Path("nb.ipynb").write_text(v4.writes(v4.new_notebook(cells=cells)))
    return Path("nb.ipynb")


def typed(default, given):
    """Set `x` as the submitter and then the job's kernel would, and return its namespace."""
    found = inject(read_notebook(write_notebook(IMPORTS + default)), {"x": UntypedText(given)})
    exec(IMPORTS + default, namespace := {})
    request = {name: {**each, "code": found.codes[name]} for name, each in found.untyped.items()}
    answer = json.loads(codes_in_kernel(json.dumps(request), namespace))
    for error in answer["errors"]:
        raise InputError(error)
    assert found.notices + answer["notices"] == []
    exec(f"x = {(found.codes | answer['codes'])['x']}", namespace)
    return namespace


@pytest.mark.parametrize(
    ("default", "given", "expected"),
    [
        ("x = dt.date.today()", "2024-02-03", "dt.date(2024, 2, 3)"),
        ("x = dt.datetime.now()", "2024-02-03 14:30", "dt.datetime(2024, 2, 3, 14, 30)"),
        ("x = pd.Timestamp('2020')", "2024-02-03", "pd.Timestamp('2024-02-03')"),
        ("x = Path('a') / 'b'", "007", "Path('007')"),
        ("x = Path('a')", "None", "None"),
        ("x = Decimal(1)", "0.10", "Decimal('0.10')"),
        ("x = Mode.FAST", "SLOW", "Mode.SLOW"),
        ("x = Mode.SLOW", "quick", "Mode.FAST"),
        ("x = np.float32(1)", "0.5", "np.float32(0.5)"),
        ("x = np.zeros(3)", "[1, 2]", "np.array([1, 2])"),
        ("x = os.environ.get('NOT_SET', 'a')", "3.10", "'3.10'"),
        ("x = 10 * 1000", "1e3", "1000"),
        ("x, y = Path('a'), 1", "b", "Path('b')"),
        ("x = [Path('a')]", '["b", "c"]', "[Path('b'), Path('c')]"),
        ("x = {'a': Path('a')}", '{"a": "b", "n": 1}', "{'a': Path('b'), 'n': 1}"),
        ("x: dt.date | None = None", "2024-02-03", "dt.date(2024, 2, 3)"),
        ("x: typing.Optional[str] = None", "007", "'007'"),
        ("x = (1, 2)", "[3, 4]", "(3, 4)"),
        ("x = {1}", "[3]", "{3}"),
        ("x = {}", '{"k": null}', "{'k': None}"),
        ("x = []", "[true, false]", "[True, False]"),
        ("x = 1", "null", "None"),
    ],
)
def test_the_type_of_the_default_is_kept(folder, default, given, expected):
    namespace = typed(default, given)
    assert repr(namespace["x"]) == repr(eval(expected, namespace))


@pytest.mark.parametrize(
    ("default", "given", "said"),
    [
        ("x = dt.date.today()", "03/02/2024", "a date such as 2024-02-03, not '03/02/2024'"),
        ("x = dt.datetime.now(dt.timezone.utc)", "2024-02-03", "Add an offset"),
        ("x = Mode.FAST", "medium", "one of FAST, SLOW, not 'medium'"),
        ("x = Decimal(1)", "1,5x", "cannot be '1,5x'"),
        ("x = dt.timedelta(1)", "3", "is a timedelta, which cannot be made from '3'"),
        ("x = [1]", "[1, 2", "neither Python nor JSON"),
        ("x = not 1", "no", "True or False"),
    ],
)
def test_a_value_that_cannot_have_that_type_is_named(folder, default, given, said):
    with pytest.raises(InputError, match=said):
        typed(default, given)


def test_a_job_gets_typed_values_and_a_sweep_too(home, client):
    imports = "import datetime as dt; from pathlib import Path\n"
    write_notebook(imports + "day, out = dt.date.today(), Path('a')", "print(day.year, out / 'c')")
    cli("run", "nb.ipynb", "--param", "out=b", "--sweep", "day=['2024-02-03', 'never']")
    logs = {job.trial.number: client.last_lines(job.id, 9) for job in client.jobs() if job.trial}
    assert "2024 b/c" in logs[0]
    assert "The parameter day is a date such as" in logs[1]
    assert "b/c" not in logs[1]
