"""Finds text in a log of any size, from its end, as a reader sees it: without colours."""

from __future__ import annotations

from collections.abc import Iterator

from jupyterlab_jobs.service.output import OutputReader, Text
from jupyterlab_jobs.service.plain_text import without_controls

_BLOCK = 1 << 20


def matching_lines(reader: OutputReader, text: str) -> Iterator[list[int]]:
    """For each block of the log, the offsets of the lines that hold `text`, all newest first."""
    wanted, end = text.lower(), reader.size()
    while end > reader.start:
        start = max(reader.start, end - _BLOCK)
        block = _block(reader, start, end)
        # The first line is the next block's, unless it would leave that no end in sight.
        skipped = 0 if start == reader.start else block.find(b"\n", 0, _BLOCK // 2) + 1
        found = []
        if wanted in _as_seen(block):
            offset = start + skipped
            for line in block[skipped:].split(b"\n"):
                if wanted in _as_seen(line):
                    found.append(offset)
                offset += len(line) + 1
        yield found[::-1]
        end = start + skipped


def _block(reader: OutputReader, start: int, end: int) -> bytes:
    """The streams that are not shown become empty lines, so that offsets hold."""
    block = bytearray(b"\n" * (end - start))
    reader.seek(start)
    for item in reader.read():
        if isinstance(item, Text) and item.offset < end:
            data = item.data[: end - item.offset]
            block[item.offset - start : item.offset - start + len(data)] = data
        if reader.cursor.offset >= end:
            break
    return bytes(block)


def _as_seen(data: bytes) -> str:
    return without_controls(data.decode(errors="replace")).lower()
