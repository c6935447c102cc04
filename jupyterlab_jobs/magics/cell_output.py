"""Shows a job's output in the cell, and thins a flood that would freeze the notebook."""

from __future__ import annotations

import base64
import codecs
import sys
import time
from collections import defaultdict
from typing import TYPE_CHECKING, Any

from jupyterlab_jobs.model import events
from jupyterlab_jobs.model.text.units import format_count, format_size

if TYPE_CHECKING:
    from jupyterlab_jobs.magics.card import Card
    from jupyterlab_jobs.magics.session import Session

_TAIL_BYTES = 2000
_TAIL_SECONDS = 5.0
_REDRAW_SECONDS = 0.2


class _Allowance:
    """A burst, and then a steady rate."""

    def __init__(self, burst: float, per_second: float) -> None:
        self._left = self._burst = burst
        self._per_second = per_second
        self._at = time.monotonic()

    def take(self, amount: float) -> bool:
        moment = time.monotonic()
        self._left = min(self._burst, self._left + (moment - self._at) * self._per_second)
        self._at = moment
        if enough := amount <= self._left:
            self._left -= amount
        return enough


class CellOutput:
    """The limits are under those at which the Jupyter server itself starts to drop output."""

    def __init__(self, session: Session, job_id: str, card: Card | None) -> None:
        self._shell = session.shell
        self._job_id = job_id
        self._card = card
        self._decoders: dict[str, codecs.IncrementalDecoder] = defaultdict(
            lambda: codecs.getincrementaldecoder("utf-8")(errors="replace")
        )
        self._bytes = _Allowance(1_000_000, 10_000)
        self._displays = _Allowance(1000, 30)
        self._flushes = _Allowance(500, 50)
        self._clear_is_due = False
        self._is_mid_line = False
        # While a flood lasts: the end of its text, and the last of its rich outputs.
        self._flood_ends_at: float | None = None
        self._tail: list[tuple[str, bytes]] = []
        self._held: dict[str | None, dict[str, Any]] = {}
        self._left_out_bytes = self._left_out_displays = 0
        self.errors: list[list[str]] = []

    def show(self, item: dict[str, Any]) -> None:
        kind = item["type"]
        if self._flood_ends_at and (
            kind in ("result", "ping", "end") or time.monotonic() > self._flood_ends_at
        ):
            self._end_flood()
        if kind == "job" and self._card:
            self._card.update(item["job"])
        elif kind == "job" and item["job"].is_unreachable:
            print(item["job"].summary, file=sys.stderr)
        elif kind == "notice":
            print(item["message"], file=sys.stderr)
        elif kind == "error":
            self.errors.append(item["traceback"])
        elif kind == "result":
            self._show_result(item)
        elif kind == "text":
            self._take_text(item["stream"], base64.b64decode(item["data"]))
        elif kind in ("display", "update_display", "clear"):
            self._take_rich(item)
        elif kind == "end":
            for stream in list(self._decoders):
                self._write(stream, b"", final=True)

    def _take_text(self, stream: str, data: bytes) -> None:
        if not self._flood_ends_at and self._bytes.take(len(data)):
            self._write(stream, data)
            return
        self._start_flood(_TAIL_SECONDS)
        self._left_out_bytes += len(data)
        self._tail.append((stream, data[-_TAIL_BYTES:]))
        while sum(len(piece) for _, piece in self._tail[1:]) >= _TAIL_BYTES:
            del self._tail[0]

    def _take_rich(self, item: dict[str, Any]) -> None:
        if not self._held and self._displays.take(1):
            self._end_flood()  # A flood of text costs no plot.
            self._show_rich(item)
            return
        self._start_flood(_TAIL_SECONDS if item["type"] == "display" else _REDRAW_SECONDS)
        if item["type"] == "clear":  # What came before would be gone anyway, so nothing is lost.
            self._held = {"clear": item}
            self._tail.clear()
            self._left_out_bytes = self._left_out_displays = 0
        elif item["type"] == "update_display":
            self._held[f"update {item['display_id']}"] = item
        else:
            self._left_out_displays += self._held.pop(None, None) is not None
            self._held[None] = item

    def _start_flood(self, seconds: float) -> None:
        self._flood_ends_at = self._flood_ends_at or time.monotonic() + seconds

    def _end_flood(self) -> None:
        self._flood_ends_at = None
        if clear := self._held.pop("clear", None):
            self._show_rich(clear)
        if self._left_out_bytes > sum(len(piece) for _, piece in self._tail):
            stream, first = self._tail[0]
            self._tail[0] = (stream, first.partition(b"\n")[2] or first)
            self._decoders.clear()
        self._say_what_is_left_out(
            self._left_out_bytes - sum(len(piece) for _, piece in self._tail)
        )
        for stream, data in self._tail:
            self._write(stream, data)
        for item in self._held.values():
            self._show_rich(item)
        self._tail, self._held = [], {}
        self._left_out_bytes = self._left_out_displays = 0

    def _say_what_is_left_out(self, size: int) -> None:
        amounts = [f"{format_size(size)} of text"] * bool(size)
        amounts += [format_count(self._left_out_displays, "rich output")] * bool(
            self._left_out_displays
        )
        if amounts:
            start = "\n" * self._is_mid_line
            line = (
                f"{start}[{' and '.join(amounts)} not shown, to keep the notebook fast. "
                f"The Jobs panel and `jupyter jobs logs {self._job_id}` have the whole log.]\n"
            )
            self._write(events.SYSTEM, line.encode())
            sys.stderr.flush()

    def _write(self, stream: str, data: bytes, *, final: bool = False) -> None:
        if not (text := self._decoders[stream].decode(data, final)):
            return
        self._clear_if_due()
        target = sys.stderr if stream in (events.STDERR, events.SYSTEM) else sys.stdout
        target.write(text)
        self._is_mid_line = not text.endswith("\n")
        # Left alone, a kernel sends what has gathered five times a second.
        if self._flushes.take(1):
            target.flush()

    def _show_rich(self, item: dict[str, Any]) -> None:
        is_update = item["type"] == "update_display"
        if item["type"] == "clear":
            self._clear_is_due = True
            if not item["wait"]:
                self._clear_if_due()
            return
        if not is_update:
            self._clear_if_due()
        transient = {"display_id": item["display_id"]} if item["display_id"] else None
        self._shell.display_pub.publish(
            item["data"], item["metadata"], transient=transient, update=is_update
        )

    def _show_result(self, item: dict[str, Any]) -> None:
        self._clear_if_due()
        hook = self._shell.displayhook
        hook.start_displayhook()
        hook.write_output_prompt()
        hook.write_format_data(item["data"], item["metadata"])
        hook.finish_displayhook()

    def _clear_if_due(self) -> None:
        if self._clear_is_due:
            self._clear_is_due = False
            self._shell.display_pub.clear_output(wait=self._card is not None)
            if self._card:
                self._card.show()
