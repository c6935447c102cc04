"""The service answers a remote job's requests for files. The job plays the runner's part."""

import json
import os
import shlex
from pathlib import Path

import pytest
from support import cli, until, until_logged

from jupyterlab_jobs.blobs import BlobStore

_REQUESTS = 'R="${JUPYTERLAB_JOBS_METRICS%/*/*}/requests"; mkdir -p "$R"'


def _ask(name):
    request = shlex.quote(json.dumps({"fetch": [str(Path(f"{name}.bin").resolve())]}))
    return f'printf %s {request} >"$R/.new"; mv "$R/.new" "$R/{name}.ask"'


def _await(name):
    return (
        f'until [ -e "$R/{name}.answer" ]; do sleep 0.02; done; test -s "$R/{name}.taken" && '
        f'echo "{name} $(cat "$R/{name}.answer")"; rm "$R/{name}".*'
    )


@pytest.mark.on("host", on_demand=["slurm", "pbs"])
def test_requests_are_answered_at_once_and_after_an_outage(site, client, home):
    gates = [site.gate() for _ in range(3)]
    steps = [_REQUESTS, gates[0].sh, _ask("a"), _ask("b"), _await("a"), _await("b")]
    steps += [gates[1].sh, _ask("c"), _await("c"), gates[2].sh]
    job_id = site.detach("; ".join(steps))
    for name in "abc":
        Path(f"{name}.bin").write_bytes(os.urandom(5 << 20))
    gates[0].open()
    until_logged(client, job_id, "b blake3")
    site.cluster.cut_link()
    gates[1].open()
    until(lambda: any(path.endswith("c.ask") for path in site.files("jobs")))
    cli("service", "stop")
    site.cluster.restore_link()
    answers = dict(map(str.split, until_logged(client, job_id, "c blake3").splitlines()))
    store, there = BlobStore(home.blobs), {Path(path).name for path in site.files("blobs")}
    assert list(answers) == ["a", "b", "c"]
    for ref in answers.values():
        names = store.names_needed_by([ref])
        assert sum(store.sizes(names).values()) > 5 << 20
        assert names | {f"{name}.sha256" for name in names} <= there
    gates[2].open()
