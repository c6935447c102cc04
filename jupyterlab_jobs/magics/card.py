"""The card above a job's output: live in JupyterLab, and plain HTML or text elsewhere."""

from __future__ import annotations

import html
import os
from typing import TYPE_CHECKING

from jupyterlab_jobs.model.job import Job
from jupyterlab_jobs.model.text.tables import printable

if TYPE_CHECKING:
    from jupyterlab_jobs.magics.session import Session

MIME_TYPE = "application/vnd.jupyterlab-jobs.job+json"


class Card:
    def __init__(self, session: Session, job: Job, *, detached: bool = False) -> None:
        self._session = session
        self._job = job
        self._detached = detached
        self._display_id = f"job-{os.urandom(8).hex()}"

    def show(self) -> None:
        self._publish(update=False)

    def update(self, job: Job) -> None:
        is_news, self._job = job.summary != self._job.summary, job
        if is_news and self._session.has_rich_front_end:
            self._publish(update=True)
        elif is_news and job.is_delayed:  # A terminal cannot redraw it, so only a wait is said.
            self.show()

    def detach(self) -> None:
        self._detached = True
        if self._session.has_rich_front_end:
            self._publish(update=True)

    def _publish(self, *, update: bool) -> None:
        job = self._job
        name, text = printable(job.name), printable(job.summary)
        if self._detached:
            text += f" `%job pull {job.id}` loads its results when it has ended."
        markup = f"<b>{html.escape(name)}</b><br>{html.escape(text)}"
        data = {
            MIME_TYPE: {"id": job.id, "name": job.name, "detached": self._detached},
            "text/html": f'<div class="tex2jax_ignore">{markup}</div>',
            "text/plain": f"{name}\n{text}",
        }
        self._session.shell.display_pub.publish(
            data, transient={"display_id": self._display_id}, update=update
        )
