"""Random changes to random folders, with the return cut short before each change to the disk."""

import contextlib
import errno
import os
import random
import shutil
import sys
from itertools import count

import pytest
from returning_support import Bench, snapshot

from jupyterlab_jobs.model.errors import StorageError

CHANGING = {"open", "os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.link", "os.symlink"}
CHANGING |= {"os.chmod", "os.utime"}


def random_folder(top, rng):
    for name in ("a", "b", "held", "d/a", "d/e/b", "d/.git/HEAD", "f/a", "twin"):
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        (top / name).write_text(name * rng.randint(1, 9))
    (top / "link").symlink_to("f")
    os.link(top / "twin", top / "f/twin")


def random_script(rng):
    """One from each group, so that no command is left without its file."""
    groups = (
        ["echo more >> a", "rm a", "mv a n", "rm a; mkdir a; echo x > a/x", "chmod +x a"],
        ["echo more >> b", "mkdir -p new/deep; mv b new/deep", "rm b; ln -s held b"],
        ["echo more >> held", "echo > held"],
        ["mv d d2", "rm -r d/e; echo file > d/e", "echo more >> d/e/b; rm d/a"],
        ["rm link; cp -r f link", "ln -sfn d link", "true"],
        ["echo more >> twin", "mv twin twin2", "true"],
    )
    return "; ".join(map(rng.choice, groups))


def cut_short(work, number, *, dies, held):
    """Runs in a child. Says whether the work got to its end without reaching that step."""
    if not (child := os.fork()):
        steps = count()

        def cut(*_):
            if next(steps) == number:
                if dies:
                    os._exit(9)
                raise OSError(errno.ENOSPC, "No space left on device")

        def watch(event, arguments):
            if event in CHANGING and not (event == "open" and not arguments[2] & os.O_ACCMODE):
                cut()

        def half_write(descriptor, data, at, write=os.pwrite):
            done = write(descriptor, data[: len(data) // 2 + 1], at)
            cut()
            return done

        try:
            with held.open("a"):
                os.pwrite, os.fsync = half_write, lambda _: None
                sys.addaudithook(watch)
                with contextlib.suppress(StorageError, OSError):
                    work()
                os._exit(int(next(steps) > number))
        finally:
            os._exit(70)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert code in (0, 1, 9)
    return code == 0


def assert_whole(now, old, new):
    for name in {*now, *old, *new}:
        if "-returning" not in name and now.get(name) not in (old.get(name), new.get(name)):
            # Only what changes between a file and a folder is absent for a moment.
            assert (now.get(name), "folder" in (old.get(name), new.get(name))) == (None, True), name
    contents = [version for version in now.values() if isinstance(version, tuple)]
    assert all(v in contents for v in new.values() if isinstance(v, tuple) and v in old.values())


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize(
    "seed", [0, 7, *(pytest.param(n, marks=pytest.mark.on_demand) for n in range(8, 40))]
)
def test_each_file_is_whole_nothing_is_applied_twice_and_undo_restores(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    monkeypatch.setattr("psutil.pids", list)  # To search every process hundreds of times is slow.
    rng, bench, local = random.Random(seed), Bench(tmp_path), tmp_path / "local"
    script = random_script(rng)
    random_folder(bench.folder, random.Random(seed))
    random_folder(local, random.Random(seed))
    bench.shell(script, local)
    old, new = snapshot(bench.folder), snapshot(local)
    job, held = bench.run(script, unseen=[".git"]), bench.folder / "held"

    def start_anew():
        for folder in (bench.folder, bench.home.root / "returns"):
            shutil.rmtree(folder, ignore_errors=True)
        random_folder(bench.folder, random.Random(seed))

    for number in count():
        start_anew()
        is_done = cut_short(job.bring, number, dies=(number + seed) % 2, held=held)
        assert_whole(snapshot(bench.folder), old, new)
        if rng.random() < 0.3:
            cut_short(bench.roll_back, rng.randrange(20), dies=True, held=held)
        bench.roll_back()
        assert snapshot(bench.folder) in (old, new), (script, number)
        job.bring()
        job.bring()
        assert snapshot(bench.folder) == new, (script, number)
        cut_short(job.undo, number, dies=(number + seed + 1) % 2, held=held)
        assert_whole(snapshot(bench.folder), new, old)
        job.undo()
        assert snapshot(bench.folder) == old, (script, number)
        if is_done:
            break
    assert number > 20
