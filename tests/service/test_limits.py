"""Size limits and parsers: input that is too large or malformed is refused with a message."""

import time
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jupyterlab_jobs import Client, InputError
from jupyterlab_jobs.capture.analysis.source import shell_words
from jupyterlab_jobs.capture.inputs import files
from jupyterlab_jobs.capture.inputs.requirements import read_requirements
from jupyterlab_jobs.capture.jobfile.template import render_script
from jupyterlab_jobs.config.yaml_file import read_yaml
from jupyterlab_jobs.magics.grammar import split_words
from jupyterlab_jobs.model.spec import Submission, Template
from jupyterlab_jobs.model.text.times import cron_times, parse_moment, zone_named
from jupyterlab_jobs.model.text.units import parse_duration, parse_price, parse_size
from jupyterlab_jobs.options.value_types import StallRule
from jupyterlab_jobs.runner.output import log
from jupyterlab_jobs.runner.output.masking import Masker
from jupyterlab_jobs.service.output.reader import Cursor
from jupyterlab_jobs.storage.layout import JobFolder
from jupyterlab_jobs.storage.records import from_json

seeded = settings(derandomize=True, max_examples=150, deadline=None, database=None)
PIECES = [
    *"0159 .:+-*/,=$#\\'\"{}()`\n\0é²",
    "9" * 400,
    "GB",
    "h",
    "m",
    "${A}",
    "-r ",
    "2027-01-31",
    "kill",
]
texts = st.lists(st.sampled_from(PIECES), max_size=9).map("".join)
ZONE = zone_named("Europe/Prague")
PARSERS = {
    "size": parse_size,
    "duration": parse_duration,
    "price": parse_price,
    "stall": StallRule().parse,
    "cursor": Cursor.parse,
    "magic line": split_words,
    "shell words": shell_words,
    "moment": lambda text: parse_moment(text, ZONE, time.time()),
    "cron": lambda text: next(cron_times(f"{text} * * * *", ZONE, 0), None),
    "cmd": lambda text: render_script(Template(text, {"A": "a b"})),
    "requirement": lambda text: list(read_requirements([text], Path("/nonexistent"))),
}


def reads_or_refuses(parse, given):
    try:
        parse(given)
    except InputError as error:
        return bool(str(error))
    return True


@pytest.mark.parametrize("name", PARSERS)
@seeded
@given(texts)
def test_a_parser_reads_or_refuses_any_text(name, text):
    assert reads_or_refuses(PARSERS[name], text)


KEYS = st.sampled_from(
    ["team", "sweep", "values", "points", "workers", "timeout", "stall", "start_at", "x"]
)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | texts,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=6,
)


@seeded
@given(st.dictionaries(KEYS, values, max_size=2))
def test_a_request_is_read_or_refused(more):
    spec = {"name": "", "folder": "/", "command": ["true"], **more}
    assert reads_or_refuses(
        lambda it: from_json(Submission, it, strict=True), {"id": "a", "spec": spec}
    )


def test_a_huge_request_and_too_many_files_are_refused(home, write, monkeypatch):
    write({f"data/{number}": "" for number in range(4)})
    monkeypatch.setattr(files, "INPUT_FILES", 3)
    client = Client()
    with pytest.raises(InputError, match="at most 16 MiB"):
        client.submit(["true"], desc="x" * (17 << 20))
    with pytest.raises(InputError, match="at most 3 files"):
        client.submit(["true"], input="data")
    assert client.list() == []


def test_a_log_beyond_its_limit_keeps_its_head_and_its_tail(tmp_path, monkeypatch):
    monkeypatch.setattr(log, "LOG_BYTES", 100)
    monkeypatch.setattr(log, "LOG_TAIL_BYTES", 20)
    job_log = log.JobLog(folder := JobFolder(tmp_path), Masker([]), None)
    for number in range(1000):
        job_log.program_output("stdout", b"%09d\n" % number)
    job_log.end_program_output()
    lines = folder.output.read_text().splitlines()
    assert lines[:10] + lines[-2:] == [f"{number:09}" for number in (*range(10), 998, 999)]
    assert "has reached its limit of 100 B" in lines[10]
    assert lines[11:-2] == ["[9.6 KiB of output is left out here.]"]


MULTIPLIED = "a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        pytest.param("a: " + "x" * (1 << 20), "over 1 MiB", id="large"),
        pytest.param("[" * 40 + "]" * 40, "nests over", id="deep"),
        pytest.param("- " * 1500 + "x", "nests over", id="beyond the stack"),
        pytest.param("a: &a {<<: *a}", "nests over", id="circular"),
        pytest.param(MULTIPLIED, "aliases written out", id="multiplied"),
    ],
)
def test_runaway_yaml_is_refused_by_its_cause(tmp_path, text, cause):
    (path := tmp_path / "job.yaml").write_text(text)
    with pytest.raises(InputError, match=cause):
        read_yaml(path)
