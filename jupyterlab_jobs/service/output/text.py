"""Turns a log into the text that a terminal would show, for downloading and searching."""

from __future__ import annotations

import codecs
import re
from collections.abc import Iterable, Iterator

from jupyterlab_jobs.service.output.reader import OutputReader, TextChunk

_ESCAPE = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\)?|[ -/]*[0-~])")
_REDRAWN = re.compile(r"^[^\n]*\r(?=[^\r\n])|\r+$", re.MULTILINE)
_LONGEST_LINE = 1 << 20
_BLOCK = 1 << 20


def plain_text(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """Remove colours, and keep only the last state of each line that was redrawn."""
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    unfinished = ""
    for piece in pieces:
        lines, newline, unfinished = (unfinished + decoder.decode(piece)).rpartition("\n")
        yield _without_controls(lines + newline).encode()
        if len(unfinished) > _LONGEST_LINE:
            # A bar that redraws all night never ends its line. Keep its last two states.
            last = unfinished.rfind("\r", 0, max(0, unfinished.rfind("\r")))
            if last > 0:
                unfinished = unfinished[last:]
            else:
                yield _without_controls(unfinished).encode()
                unfinished = ""
    yield _without_controls(unfinished + decoder.decode(b"", final=True)).encode()


def _without_controls(text: str) -> str:
    text = _ESCAPE.sub("", text) if "\x1b" in text else text
    return _REDRAWN.sub("", text) if "\r" in text else text


def matching_lines(reader: OutputReader, text: str) -> Iterator[list[int]]:
    """Search backwards, yielding for each block the offsets of the lines that hold `text`."""
    wanted, end = text.lower(), reader.size()
    while end > reader.start:
        start = max(reader.start, end - _BLOCK)
        block = _read_block(reader, start, end)
        # The partial first line is left to the next block, unless it is very long.
        skipped = 0 if start == reader.start else block.find(b"\n", 0, _BLOCK // 2) + 1
        found = []
        if wanted in _searchable(block):
            offset = start + skipped
            for line in block[skipped:].split(b"\n"):
                if wanted in _searchable(line):
                    found.append(offset)
                offset += len(line) + 1
        yield found[::-1]
        end = start + skipped


def _read_block(reader: OutputReader, start: int, end: int) -> bytes:
    """Read a range of the log. Hidden streams become empty lines, so offsets are kept."""
    block = bytearray(b"\n" * (end - start))
    reader.seek(start)
    for item in reader.read():
        if isinstance(item, TextChunk) and item.offset < end:
            data = item.data[: end - item.offset]
            block[item.offset - start : item.offset - start + len(data)] = data
        if reader.cursor.offset >= end:
            break
    return bytes(block)


def _searchable(data: bytes) -> str:
    return _without_controls(data.decode(errors="replace")).lower()
