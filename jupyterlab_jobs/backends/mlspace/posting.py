"""The node's side of a store: fetches the job, posts its news, and at the end its results."""

from __future__ import annotations

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

from jupyterlab_jobs.backends.mlspace.brief import Post, Wishes
from jupyterlab_jobs.backends.remote import endings, far_home, holds, journal, urls
from jupyterlab_jobs.backends.remote.frames import End
from jupyterlab_jobs.backends.remote.relaying import Teller, ended_job_frames, say
from jupyterlab_jobs.backends.remote.renaming import add_name
from jupyterlab_jobs.backends.remote.wire import frame
from jupyterlab_jobs.blobs import BlobStore
from jupyterlab_jobs.model.job import Outcome
from jupyterlab_jobs.storage.layout import Home
from jupyterlab_jobs.storage.records import from_json, write_record


class Postman:
    def __init__(self, post: Post, home: Home) -> None:
        self._post = post
        self._home = home
        self._folder = home.job(post.order.job.id)
        self._store = BlobStore(home.blobs)
        self._wishes = Wishes(post.order.launch.log_sizes)
        self._posted = b""

    def fetch_job(self) -> None:
        def fetch(ref: str) -> None:
            if not add_name(self._store, ref, post.portable[ref]):
                self._store.receive(ref, urls.download(post.sources[ref]), post.portable[ref])

        post = self._post
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(fetch, holds.missing_for(self._home, post.order.job.id, post.sizes)))
        far_home.create_job(self._home, post.order)

    def exchange_until(self, over: threading.Event) -> None:
        """A store that does not answer costs live output, and never the job."""
        while not over.wait(self._post.pause):
            with suppress(OSError, ValueError):
                self._read_wishes()
            with suppress(OSError):
                self._post_news()

    def deliver(self, outcome: Outcome) -> None:
        """If the store does not take the results, they stay, and ML Space's log says so."""
        folder, order = self._folder, self._post.order
        end = End(outcome, endings.stderr_tail(folder), discarded=self._discard())
        made = self._store.closure(filter(None, [outcome.results]))
        refs = [ref for ref in made if ref not in self._post.sizes]
        first = journal.Sizes(*order.launch.log_sizes)
        whole = ended_job_frames(folder, first, self._store, refs, end)
        try:
            urls.upload_in_parts(whole, self._post.targets, self._home.drafts)
        except OSError as error:
            folder.private.unlink(missing_ok=True)
            say(frame({"end": End(_held(outcome, error), "")}))
            return
        far_home.remove_job(self._home, order.job.id, order.job.lineage)
        with suppress(OSError):  # The service also looks when ML Space says that the job has ended.
            urls.upload(frame({"end": end}), self._post.news)

    def _discard(self) -> list[str]:
        with suppress(OSError):
            if self._post.deleted:
                return far_home.discard_jobs(self._home, self._post.deleted)
        return []

    def _read_wishes(self) -> None:
        wishes = from_json(Wishes, json.loads(urls.download(self._post.wishes)))
        if wishes.stop and wishes.stop != self._wishes.stop:
            write_record(self._folder.stop, wishes.stop, sync=True)
        self._wishes = wishes

    def _post_news(self) -> None:
        teller = Teller(self._folder, journal.Sizes(*self._wishes.at))
        news = teller.status() + next(teller.pieces(), b"")
        if news != self._posted:
            urls.upload(news, self._post.news)
            self._posted = news


def _held(outcome: Outcome, error: OSError) -> Outcome:
    message = (
        f"{outcome.message or ''} The store did not take its results ({error}), so they are kept "
        "on the region's NFS. Pull or download them, and a small job brings them."
    )
    return replace(outcome, results_held=bool(outcome.results), message=message.strip())
