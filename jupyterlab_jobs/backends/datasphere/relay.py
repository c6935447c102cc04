"""The command of a DataSphere job: starts the runner, tells of it, and writes the outputs."""

from __future__ import annotations

import gzip
import os
import signal
import subprocess
import sys
import tarfile
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

from jupyterlab_jobs.backends.datasphere import brief as files
from jupyterlab_jobs.backends.datasphere.brief import Brief
from jupyterlab_jobs.backends.remote import endings, far_home, journal
from jupyterlab_jobs.backends.remote.frames import End
from jupyterlab_jobs.backends.remote.relaying import (
    Teller,
    chunk_frames,
    not_set_up,
    say,
    start_runner,
)
from jupyterlab_jobs.backends.remote.wire import frame
from jupyterlab_jobs.blobs import BlobStore
from jupyterlab_jobs.blobs.trees import Entry, Kind, put_tree, read_tree
from jupyterlab_jobs.model.errors import JobsError
from jupyterlab_jobs.model.job import Outcome, Status
from jupyterlab_jobs.model.software import is_version
from jupyterlab_jobs.model.spec import DATA_FOLDER, PROJECT_DISK, PROJECT_HOME, JobSpec, Kill
from jupyterlab_jobs.storage.layout import Launch
from jupyterlab_jobs.storage.records import find_record, read_record, write_record
from jupyterlab_jobs.util.disk import atomic_write

_MOST_IN_LOG = 16 << 20  # of a stopped job's results


class Relay:
    def __init__(self, brief: Brief, paths: list[str]) -> None:
        self._brief = brief
        self._mounts = dict(zip(brief.mounts, map(os.path.abspath, paths), strict=True))
        self._home = far_home.open_home(str(Path("home").absolute()))
        self._folder = self._home.job(brief.order.job.id)
        self._store = BlobStore(self._home.blobs)
        self._checkpoints = self._home.checkpoints / brief.order.launch.lineage
        self._first = journal.Sizes(*brief.order.launch.log_sizes)
        self._had_checkpoints = Path(files.LAST_CHECKPOINTS).exists()
        self._is_cancelled = False

    def run(self) -> int:
        """Returns the exit code by which DataSphere's page is to show the job."""
        signal.signal(signal.SIGTERM, self._cancel)
        for name in files.OUTPUTS:
            Path(name).touch()
        try:
            self._set_up()
        except (JobsError, OSError, tarfile.TarError) as error:
            say(ending := not_set_up(error))
            Path(files.RESULTS).write_bytes(ending)
            return 1
        if self._is_cancelled:
            self._cancel()
        teller = Teller(self._folder, self._first, self._brief.log_room)
        teller.follow(runner := start_runner(self._folder, self._brief.setup))
        outcome = find_record(Outcome, self._folder.outcome) or endings.without_record(self._folder)
        teller.catch_up()
        runner.wait()  # It removes the job's folder, which makes room for the outputs.
        self._write_outputs(End(outcome, endings.stderr_tail(self._folder)))
        return 0 if outcome.status is Status.COMPLETED else outcome.exit_code or 1

    def _cancel(self, *_: object) -> None:
        self._is_cancelled = True
        if self._folder.root.exists():
            write_record(self._folder.stop, Kill())

    def _set_up(self) -> None:
        for name, chunks in self._brief.packs.items():
            with Path(name).open("rb") as pack:
                for chunk in chunks:
                    self._store.receive(chunk.ref, pack.read(chunk.size), chunk.portable)
            _free(name)
        if self._had_checkpoints:
            with tarfile.open(files.LAST_CHECKPOINTS) as archive:
                # We wrote it. A stricter filter would refuse the job's own links.
                archive.extraction_filter = lambda member, _: member
                archive.extractall(self._checkpoints)
            _free(files.LAST_CHECKPOINTS)
        order = self._brief.order
        spec, launch = _in_this_image(self._with_mounts(order.spec), self._on_this_machine())
        far_home.create_job(self._home, replace(order, spec=spec, launch=launch))

    def _on_this_machine(self) -> Launch:
        """Which of the job's instance types this is shows only here."""
        launch = replace(self._brief.order.launch, home=str(self._home.root))
        env = {PROJECT_HOME: self._mounts[PROJECT_DISK]} if PROJECT_DISK in self._mounts else {}
        if (ids := _gpu_ids()) and "CUDA_VISIBLE_DEVICES" not in os.environ:
            env["CUDA_VISIBLE_DEVICES"] = ",".join(ids)
        return replace(launch, env=env | launch.env, gpu_ids=ids, gpus=len(ids) or launch.gpus)

    def _with_mounts(self, spec: JobSpec) -> JobSpec:
        if not self._mounts:
            return spec
        links = {
            str(Path(spec.folder, DATA_FOLDER, name)): Entry(Kind.MOUNT, target=path)
            for name, path in self._mounts.items()
        }
        sent = read_tree(self._store, spec.files).items()
        tree = {name: e for name, e in sent if not any(map(Path(name).is_relative_to, links))}
        return replace(spec, files=put_tree(self._store, tree | links))

    def _write_outputs(self, end: End) -> None:
        packs = self._brief.packs.values()
        sent = {self._store.path(chunk.ref).name for chunks in packs for chunk in chunks}
        made = _by_need(self._store, end.outcome.results)
        sizes = self._store.sizes(ref for ref in made if ref not in sent)
        whole = Teller(self._folder, self._first)
        ending = frame({"end": end})
        # DataSphere does not say that it collects the outputs of a job that was cancelled.
        if self._is_cancelled and sum(sizes.values()) <= _MOST_IN_LOG:
            for framed in chunk_frames(self._store, sizes):
                say(framed)
        say(ending)
        with _output(files.OVERFLOW) as overflow, _output(files.RESULTS) as results:
            for ref, framed in zip(sizes, chunk_frames(self._store, sizes), strict=True):
                fits = results.tell() + len(framed) <= self._brief.results_room
                (results if fits and not overflow.tell() else overflow).write(framed)
                _free(self._store.path(ref))
            results.writelines((whole.status(), ending))
        with _output(files.JOURNAL) as file, gzip.open(file, "wb", compresslevel=1) as log:
            log.writelines(whole.pieces())
        if self._had_checkpoints or any(self._checkpoints.glob("*")):
            self._checkpoints.mkdir(exist_ok=True)
            with _output(files.CHECKPOINTS) as file, tarfile.open(None, "w", file) as archive:
                archive.add(self._checkpoints, ".")


def _in_this_image(spec: JobSpec, launch: Launch) -> tuple[JobSpec, Launch]:
    """DataSphere has started the job's image, so the runner is to start no container."""
    software, site = spec.software, launch.site
    if software.image:
        software = replace(software, image=None, python=software.python or sys.executable)
    if site.image:
        python = None if is_version(site.python) else site.python
        site = replace(site, image=None, python=python or sys.executable)
    return replace(spec, software=software), replace(launch, site=site)


def _by_need(store: BlobStore, results: str | None) -> list[str]:
    """If not all of them return, the names of all do, and the smallest blobs."""
    refs = list(store.closure(filter(None, [results])))
    blobs = [store.chunks(ref) for ref in refs if ref.endswith(".list")]
    long = [chunk for chunks in sorted(blobs, key=len) for chunk in chunks]
    short = store.sizes({ref for ref in refs if "." not in ref}.difference(long))
    indexes = [ref for ref in refs if "." in ref]
    ordered = (*indexes, *sorted(short, key=short.__getitem__), *long)
    return list(dict.fromkeys(store.path(ref).name for ref in ordered))


def _gpu_ids() -> list[str]:
    try:
        listing = subprocess.check_output(["nvidia-smi", "-L"], text=True, timeout=60)
    except (OSError, subprocess.SubprocessError):
        return []
    return list(map(str, range(sum(line.startswith("GPU ") for line in listing.splitlines()))))


def _output(name: str) -> AbstractContextManager[BinaryIO]:
    """Whole or empty, whenever we are killed."""
    return atomic_write(Path(name), mode=0o644)


def _free(path: str | Path) -> None:
    """The disk is small, and an input may be read-only."""
    with suppress(OSError):
        Path(path).unlink()


if __name__ == "__main__":
    given = read_record(Brief, Path(files.BRIEF))
    _free(files.BRIEF)
    sys.exit(Relay(given, sys.argv[1:]).run())
