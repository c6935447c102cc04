"""The routes behind the panel and a job's page."""

import base64
import io
import json
import shlex
import sys
import zipfile
from dataclasses import replace

import httpx
import pytest
from support import cli, detach

from jupyterlab_jobs.blobs.trees import read_tree
from jupyterlab_jobs.model.software import Software


def lines_of(reply):
    return [json.loads(line) for line in reply.text.splitlines()]


def text_of(reply):
    return b"".join(base64.b64decode(each["data"]) for each in lines_of(reply)[:-1]).decode()


def test_jobs_are_found_by_words_status_and_backend(client, api):
    good = client.wait(detach("true", "--name", "Обучение 100%", "--desc", "a_b")).id
    bad = client.wait(detach("false", "--name", "other", "--instance", "c1.4")).id
    found = {
        "search=обуч": [good],
        "search=A_B 100%25": [good],
        "search=%25": [good],
        "search=обуч other": [],
        f"search={bad[2:]} c1.4": [bad],
        "status=failed": [bad],
        "backend=local": [bad, good],
        "backend=far": [],
    }
    for query, ids in found.items():
        assert [job["id"] for job in api.get(f"jobs?{query}").json()["jobs"]] == ids, query
    assert "'failed'" in api.get("jobs?status=faild").json()["message"]


def test_a_log_is_searched_as_it_is_seen_and_read_around_any_line(client, api):
    script = r"""printf 'Loss \033[31mВЫСОК\033[0m\n'; seq 400000; echo 'loss высок again' >&2"""
    job_id = client.wait(detach(script)).id

    def search(text, **more):
        return api.get(f"jobs/{job_id}/search", params={"text": text, **more}).json()

    def read(**params):
        return api.get(f"jobs/{job_id}/output", params={"rich": 0, **params})

    assert len(search("loss высок")["lines"]) == 2
    assert search("31m") == {"lines": [], "more": False}
    assert (len(search("[jobs]")["lines"]), search("[jobs]", system=0)["lines"]) == (2, [])
    many = search("9")
    assert (len(many["lines"]), many["more"]) == (1000, True)
    (offset,) = search("250000")["lines"]
    before = read(end=offset, tail_lines=2)
    assert text_of(before) == "249998\n249999\n"
    assert lines_of(before)[0]["time"] > 1e9
    assert lines_of(before)[-1]["skipped"] == offset - 14
    assert text_of(read(cursor=lines_of(before)[-1]["cursor"], limit=7)) == "250000\n"
    assert text_of(read(end=offset, tail_lines=2, tail_bytes=3)) == "99\n"
    assert api.get(f"jobs/{job_id}/search").status_code == 400


def test_a_cells_page_has_what_went_in_showed_and_came_out(kernel, write, api, client):
    write({"data.txt": "12345"})
    kernel.run("rows = list(range(1000))\nfrom IPython.display import clear_output, display")
    job_id = kernel.attempt("""%%remote_job --name 'a cell' --memory 1536MB --timeout 90m
total = sum(rows) + len(open("data.txt").read())
open("é;\\"x.bin", "wb").write(bytes(5 << 20))
display("gone")
clear_output(wait=True)
handle = display("old", display_id=True)
handle.update("new")
del handle
1 / 0""").job_id

    def part(name):
        return api.get(f"jobs/{job_id}/{name}").json()

    assert ("rows", "list") in [(v["name"], v["type"]) for v in part("inputs")["variables"]]
    assert [(file["path"], file["size"]) for file in part("inputs")["files"]] == [("data.txt", 5)]
    assert ("total", "int") in [(v["name"], v["type"]) for v in part("results")["variables"]]
    first, second = (part(f"displays/{place}") for place in part("displays")["displays"])
    assert (first["data"]["text/plain"], second["ename"]) == ("'new'", "ZeroDivisionError")
    assert api.get(f"jobs/{job_id}/displays/3").status_code == 404
    assert part("launch")["line"] == "%%remote_job --name 'a cell' --memory 1536MB --timeout 90m"
    write({"job.yaml": part("launch")["job_file"]})
    assert "`cmd` is required" in cli("execute", "-c", "job.yaml", code=2).stderr

    file = api.get(f"jobs/{job_id}/files", params={"path": 'é;"x.bin'})
    assert file.content == bytes(5 << 20)
    assert file.headers["Content-Disposition"].startswith("attachment; filename=___x.bin;")
    with zipfile.ZipFile(io.BytesIO(api.get(f"jobs/{job_id}/files").content)) as archive:
        assert {name: archive.read(name) for name in archive.namelist()} == {
            'é;"x.bin': file.content
        }
    assert api.get(f"jobs/{job_id}/files?path=data.txt").status_code == 404

    # A download that breaks off must not look whole.
    (entry,) = read_tree(client.blobs, client.results(client.get(job_id)).files).values()
    client.blobs.path(client.blobs.chunks(entry.ref)[-1]).unlink()
    with pytest.raises(httpx.TransportError):
        api.get(f"jobs/{job_id}/files")


def test_launch_parameters_submit_the_same_job_again(client, api, write, monkeypatch):
    monkeypatch.setenv("KEY", "hunter2")
    write(
        {
            "in put.txt": "text",
            "lib/helper.py": "",
            "job.yaml": """
                cmd: cat ${IN} > ${OUT}; echo ${N} $A
                args: {N: "007"}
                inputs: ["in put.txt": IN]
                outputs: [out/copy.txt: OUT]
                env: {vars: [A: "no"], python: {local-paths: [lib/helper.py]}}
                graceful-shutdown: {signal: SIGINT, timeout: 1.5s}""",
        }
    )
    options = shlex.split(
        "--name 'a: b' --instance c1.4 --gpus 0 --timeout 100 --retries 1 --stall 20m:kill "
        "--env 'A=x y' --secret KEY --input 'in put.txt' --output 'out/*' --mount lib"
    )

    def submitted(*arguments):
        job = client.wait(cli(*arguments[:1], "--detach", *arguments[1:]).stdout.strip())
        spec = client.spec(job.id)
        comparable = replace(spec, command=["-"], template=None, software=Software(), files=None)
        comparable = replace(comparable, inputs=set(spec.inputs))
        return comparable, cli("logs", job.id).stdout, api.get(f"jobs/{job.id}/launch").json()

    for start in (
        ["run", *options, "--", "sh", "-c", "echo \"${A}\" 'it'\\''s' ${KEY}"],
        ["execute", "-c", "job.yaml"],
    ):
        *first, launch = submitted(*start)
        assert "hunter2" not in json.dumps(launch)
        write({"again.yaml": launch["job_file"]})
        assert list(submitted("execute", "-c", "again.yaml")[:2]) == first
        if launch["line"]:
            assert list(submitted(*shlex.split(launch["line"])[2:])[:2]) == first


def test_a_failed_command_names_its_error(client):
    for command, cause in (
        ([sys.executable, "-c", "{}['lr']"], "code 1: KeyError: 'lr'"),
        (["sh", "-c", "echo fine >&2; exit 3"], "code 3."),
    ):
        job = client.wait(cli("run", "--detach", "--", *command).stdout.strip())
        assert job.message == f"The command exited with {cause}"


def test_a_copied_magic_line_runs_none_of_its_text(kernel, api, client):
    first = kernel.run("""%%remote_job\nf"$HOME{1 + 1}" + '$In' + 'it\\'s'""").job_id
    launch = api.get(f"jobs/{first}/launch").json()
    again = kernel.run(f"{launch['line']}\n{launch['source']}").job_id
    assert "{1 + 1}" in client.get(first).name
    assert client.get(again).name == client.get(first).name
