"""NFS may show zeros for bytes not yet flushed. No NFS runs here, so the tests write the zeros."""

import random

import pytest
from support import log_of, until_logged

from jupyterlab_jobs.backends.node.log import FlushedReader, append_piece, log_position
from jupyterlab_jobs.runner.output.log import JobLog
from jupyterlab_jobs.runner.output.masking import Masker
from jupyterlab_jobs.storage.layout import JobFolder


def folders(tmp_path):
    for name in ("written", "seen", "copy"):
        (tmp_path / name).mkdir()
        yield JobFolder(tmp_path / name)


def contents(folder):
    return [path.read_bytes() if path.exists() else b"" for path in (folder.events, folder.output)]


def copy_all(reader, copy, *, has_ended=False):
    while (piece := reader.read(at := log_position(copy), has_ended=has_ended)).size:
        append_piece(copy, at, piece)


@pytest.mark.parametrize("seed", range(20))
def test_only_zeros_that_the_job_printed_are_copied(tmp_path, seed):
    choose, (written, seen, copy) = random.Random(seed), folders(tmp_path)
    log, reader = JobLog(written, Masker([]), None), FlushedReader(seen)
    for _ in range(20):
        text = choose.choice([b"line\n", b"a\0b\0\0", b"\0"]) * choose.choice([1, 9, 9, 9, 60_000])
        log.program_output(choose.choice(["stdout", "stderr"]), text)
        for path, data in zip((seen.events, seen.output), contents(written), strict=True):
            start, end = sorted(max(0, len(data) - choose.randrange(120)) for _ in range(2))
            shown = data[:start] + bytes(end - start) + data[end:]
            path.write_bytes(shown[: len(data) - choose.randrange(2) * (path == seen.output)])
        copy_all(reader, copy)
        assert all(map(bytes.startswith, contents(written), contents(copy)))
    copy_all(FlushedReader(written), copy)
    assert contents(copy) == contents(written)


def test_zeros_that_a_crash_left_do_not_cost_the_rest_of_the_log(tmp_path):
    written, _, copy = folders(tmp_path)
    JobLog(written, Masker([]), None).program_output("stdout", b"before lost after")
    written.output.write_bytes(b"before \0\0\0\0 after")
    copy_all(reader := FlushedReader(written), copy)
    assert copy.output.read_bytes() == b"before "
    copy_all(reader, copy, has_ended=True)
    assert contents(copy) == contents(written)


@pytest.mark.on("host")
def test_a_jobs_own_zeros_arrive_while_it_runs(site, client):
    gate = site.gate()
    job_id = site.detach(f"printf 'a\\0b'; head -c 1500000 /dev/zero; echo end; {gate.sh}")
    until_logged(client, job_id, "end")
    assert log_of(client, job_id) == "a\0b" + "\0" * 1_500_000 + "end\n"
    gate.open()
