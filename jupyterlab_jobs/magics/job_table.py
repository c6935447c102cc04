"""`%jobs`: a table that keeps itself up to date, in any front end that shows ipywidgets."""

from __future__ import annotations

import html
import threading
import time
from collections.abc import Iterable

from jupyterlab_jobs.magics.session import KernelSession
from jupyterlab_jobs.model.errors import JobsError
from jupyterlab_jobs.model.job import Job
from jupyterlab_jobs.model.text.tables import JOB_COLUMNS, format_table, job_row, printable
from jupyterlab_jobs.service_client import ServiceClient

_EMPTY = "No jobs to show. Put %%remote_job at the top of a cell to start one."
_REDRAW_SECONDS = 0.2
_CELL_STYLE = "text-align:left;padding:0 1.5em 0 0"


def show_jobs(session: KernelSession, active: bool, limit: int) -> None:
    jobs = session.client.jobs(limit=limit, active=active, trials=False)
    text = format_table([JOB_COLUMNS, *map(job_row, jobs)]) if jobs else _EMPTY
    if not session.has_rich_front_end:
        print(text)
        return
    session.close_table()  # One live table is enough. Earlier ones stay as they were.
    table = _LiveTable(session, jobs, active, limit)
    session.close_table = table.close
    # The snapshot is what remains where the widget cannot be shown, as after a restart.
    data = {**table.widget._repr_mimebundle_(), "text/plain": text, "text/html": _as_html(jobs)}
    session.shell.display_pub.publish(data)


class _LiveTable:
    """A widget, with one thread that listens for changes and one that redraws it."""

    def __init__(self, session: KernelSession, jobs: list[Job], active: bool, limit: int) -> None:
        import ipywidgets

        self.widget = ipywidgets.HTML(_as_html(jobs))
        self._home = session.client.home
        self._active, self._limit = active, limit
        self._changed = threading.Event()
        self._is_closed = False
        for work in (self._listen, self._draw):
            threading.Thread(target=work, name="jobs table", daemon=True).start()

    def close(self) -> None:
        self._is_closed = True
        self._changed.set()

    def _listen(self) -> None:
        client = ServiceClient(self._home)
        while not self._is_closed:
            try:
                for update in client.updates():
                    if self._is_closed:
                        return
                    if update["type"] not in ("output", "ping"):
                        self._changed.set()
            except JobsError:
                self._changed.set()
                time.sleep(10)

    def _draw(self) -> None:
        jobs: list[Job] = []
        client = ServiceClient(self._home)
        while True:
            is_any_running = any(job.started_at and not job.status.ended for job in jobs)
            has_changed = self._changed.wait(1 if is_any_running else None)
            self._changed.clear()
            if self._is_closed:
                return
            try:
                if has_changed:
                    jobs = client.jobs(limit=self._limit, active=self._active, trials=False)
                self.widget.value = _as_html(jobs)
            except JobsError as error:
                jobs, self.widget.value = [], html.escape(str(error))
            time.sleep(_REDRAW_SECONDS)


def _as_html(jobs: list[Job]) -> str:
    if not jobs:
        return html.escape(_EMPTY)
    rows = [_row("th", JOB_COLUMNS), *(_row("td", job_row(job)) for job in jobs)]
    return f'<table class="tex2jax_ignore">{"".join(rows)}</table>'


def _row(tag: str, texts: Iterable[str]) -> str:
    cells = (f'<{tag} style="{_CELL_STYLE}">{html.escape(printable(t))}</{tag}>' for t in texts)
    return f"<tr>{''.join(cells)}</tr>"
