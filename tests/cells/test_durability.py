"""Jobs that outlive the cell that started them: detaching, attaching and pulling."""

import pytest
from support import cli, kill_process, until_logged


@pytest.mark.own_service
def test_a_job_outlives_its_kernel_and_the_service_and_loads_into_a_new_kernel(
    kernel, client, gate, folder
):
    kernel.run("class Model: pass\nmodel = Model(); history = [0]")
    kernel.start(f"""%%remote_job
for i in range(500): print(i)
{gate.py}
for i in range(500, 1000): print(i)
model.fitted = True; history.append(1)
open("out.txt", "w").write("done")""")
    job_id = kernel.read(lambda shown: "499" in shown.stdout).job_id
    kernel.restart()
    kill_process(client.status()["pid"])
    gate.open()
    assert client.wait(job_id).status == "completed"
    assert "model" in kernel.run("%job pull").stdout
    assert kernel.value("model.fitted, history, isinstance(model, Model)") == "(True, [0, 1], True)"
    assert (folder / "out.txt").read_text() == "done"
    assert kernel.run("%job logs").stdout == "".join(f"{i}\n" for i in range(1000)) + "4\n"


@pytest.mark.own_service
def test_a_waiting_cell_rides_out_the_services_death(kernel, client, gate):
    kernel.start(f"%%remote_job\nprint('one')\n{gate.py}\nprint('two'); x = 1")
    kernel.read(lambda shown: "one" in shown.stdout)
    kill_process(client.status()["pid"])
    gate.open()
    assert kernel.read().stdout == "one\ntwo\n"
    assert kernel.value("x") == "1"


def test_an_interrupt_detaches_and_running_the_cell_again_attaches(kernel, client, gate):
    kernel.run("items = []; alias = items")
    cell = f"%%remote_job\nprint('one')\n{gate.py}\nitems.append(1)"
    kernel.start(cell)
    kernel.read(lambda shown: "one" in shown.stdout)
    kernel.interrupt()
    first = kernel.read()
    assert first.error["ename"] == "KeyboardInterrupt"
    assert f"%job attach {first.job_id}" in first.traceback
    kernel.start(cell)
    assert kernel.read(lambda shown: "one" in shown.stdout).job_id == first.job_id
    gate.open()
    assert kernel.read().error is None
    assert kernel.value("alias") == "[1]"
    assert len(client.jobs()) == 1


def test_a_restarted_kernel_that_runs_all_again_attaches(kernel, client, gate):
    setup, cell = "import random, numpy as np\ndata = np.zeros(3)", f"\n{gate.py}\ndata += 1"
    kernel.run(setup)
    job_id = kernel.run(f"%%remote_job --detach{cell}").job_id
    kernel.restart()
    kernel.run(setup)
    kernel.start(f"%%remote_job{cell}")
    assert kernel.read(lambda shown: shown.of_type("display_data")).job_id == job_id
    gate.open()
    kernel.read()
    assert kernel.value("data.sum().item()") == "3.0"


def test_changed_inputs_or_new_start_another_job(kernel, client, gate):
    cell = f"\n{gate.py}\nprint(n)"
    kernel.run("n = 1")
    first = kernel.run(f"%%remote_job --detach{cell}").job_id
    assert kernel.run(f"%%remote_job --detach --new{cell}").job_id != first
    kernel.run("n = 2")
    assert f"%job kill {first}" in kernel.run(f"%%remote_job --detach{cell}").stderr
    assert len(client.jobs()) == 3


def test_attach_replays_and_follows(kernel, client, gate):
    job_id = kernel.run(f"%%remote_job --detach\nprint('one')\n{gate.py}\nx = 7\nx").job_id
    until_logged(client, job_id, "one")
    assert "%job attach" in kernel.fail("%job pull").traceback
    kernel.start("%job attach")
    kernel.read(lambda shown: "one" in shown.stdout)
    gate.open()
    assert kernel.read().value == "7"
    assert kernel.value("x") == "7"


def test_pull_keeps_what_the_user_changed_unless_forced(kernel, client):
    kernel.run("a, b = 1, [1]")
    job_id = kernel.run("%%remote_job --detach\na += 1; b.append(2); c = d = 3").job_id
    client.wait(job_id)
    kernel.run("a = 'mine'")
    kernel.run("%job pull c")
    assert kernel.value("c, 'd' in globals()") == "(3, False)"
    assert "a." in kernel.run("%job pull").stderr
    assert kernel.value("a, b, d") == "('mine', [1, 2], 3)"
    kernel.run(f"%job pull {job_id} --force")
    assert kernel.value("a, b") == "(2, [1, 2])"
    assert "Did you mean 'c'" in kernel.fail(f"%job pull {job_id} cc").traceback


def test_reading_a_variable_that_a_job_changed_warns_until_it_is_pulled(kernel, client):
    kernel.run("scores, other = [], 1\ndef count(): return len(scores)")
    job_id = kernel.run("%%remote_job --detach\nscores.append(other)").job_id
    client.wait(job_id)
    assert kernel.run("other").stderr == ""
    for cell in ("scores", "count()"):
        (line,) = kernel.run(cell).stderr.splitlines()
        assert f"%job pull {job_id}" in line
    kernel.run("%job pull")
    assert kernel.run("scores").stderr == ""


def test_what_a_killed_cell_had_computed_can_be_pulled(kernel, client, gate, folder):
    kernel.start(
        f"%%remote_job\nepoch = 3\nopen('ckpt', 'w').close()\nprint('up')\n{gate.py}\nepoch = 4"
    )
    job_id = kernel.read(lambda shown: "up" in shown.stdout).job_id
    cli("kill", job_id)
    assert f"%job pull {job_id}" in kernel.read().traceback
    assert "until then" in kernel.run("%job pull").stderr
    assert kernel.value("epoch") == "3"
    assert (folder / "ckpt").exists()


def test_what_a_timed_out_cell_had_computed_can_be_pulled(kernel, client, gate):
    shown = kernel.fail(f"%%remote_job --timeout 5s\nepoch = 3\n{gate.py}")
    assert "time limit" in shown.traceback
    kernel.run("%job pull")
    assert kernel.value("epoch") == "3"


def test_kill_restart_and_pull_by_magic(kernel, client, gate):
    kernel.run("items = [0]; keep = {'items': items}")
    parent = kernel.run(f"%%remote_job --detach\nprint('up')\n{gate.py}\nitems.append(1)").job_id
    until_logged(client, parent, "up")
    assert "stopped" in kernel.run("%job kill").stdout
    gate.open()
    child = kernel.run("%job restart --instance c1.4").job_id
    client.wait(child)
    assert parent in kernel.run("%job status").stdout
    kernel.run("%job pull")
    assert kernel.value("keep") == "{'items': [0, 1]}"


def test_a_waiting_cell_follows_its_job_through_a_restart(kernel, gate):
    kernel.start(f"%%remote_job\nprint('up')\n{gate.py}\nx = 1")
    child = cli("restart", kernel.read(lambda shown: "up" in shown.stdout).job_id).stdout.strip()
    gate.open()
    shown = kernel.read()
    assert shown.error is None
    assert child in shown.stderr
    assert kernel.value("x") == "1"


def test_the_default_job_is_this_notebooks_or_this_folders(new_kernel):
    ours, theirs, console = new_kernel("a.ipynb"), new_kernel("b.ipynb"), new_kernel(None)
    first = ours.run("%%remote_job\n1").job_id
    second = theirs.run("%%remote_job\n2").job_id
    assert first in ours.run("%job status").stdout
    assert second in console.run("%job status").stdout


def test_damaged_input_fails_the_job_and_is_repaired_by_the_next(kernel, client, home):
    kernel.run("import numpy as np; data = np.ones(300_000)")
    job_id = kernel.run("%%remote_job\ndata.sum()").job_id
    chunk = max(home.blobs.rglob("*-*"), key=lambda path: path.stat().st_size)
    chunk.write_bytes(bytes(chunk.stat().st_size))
    child = client.wait(cli("restart", job_id).stdout.strip())
    assert (child.status, child.reason) == ("failed", "setup_failed")
    assert "damaged" in child.message
    assert kernel.value("%%remote_job\nfloat(data.sum())") == "300000.0"


def test_a_changed_secret_or_file_in_place_is_a_changed_input(kernel, client, gate, write, folder):
    write({"cfg": "1"})
    cell = f"%%remote_job --detach\n{gate.py}\nopen({str(folder / 'cfg')!r})"
    kernel.run("import os; os.environ['API_KEY'] = 'a'")
    ids = [kernel.run(cell).job_id, kernel.run(cell).job_id]
    kernel.run("os.environ['API_KEY'] = 'b'")
    ids.append(kernel.run(cell).job_id)
    write({"cfg": "2"})
    ids.append(kernel.run(cell).job_id)
    assert (ids[0], len(set(ids))) == (ids[1], 3)
