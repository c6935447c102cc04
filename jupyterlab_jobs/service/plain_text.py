"""A log without colours, and with only the last state of each line that was redrawn."""

from __future__ import annotations

import codecs
import re
from collections.abc import Iterable, Iterator

_ESCAPE = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\)?|[ -/]*[0-~])")
_REDRAWN = re.compile(r"^[^\n]*\r(?=[^\r\n])|\r+$", re.MULTILINE)
_LONGEST_LINE = 1 << 20


def plain_text(pieces: Iterable[bytes]) -> Iterator[bytes]:
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    unfinished = ""
    for piece in pieces:
        lines, newline, unfinished = (unfinished + decoder.decode(piece)).rpartition("\n")
        yield without_controls(lines + newline).encode()
        if len(unfinished) > _LONGEST_LINE:
            # A bar that redraws all night never ends its line. Keep its last two states.
            last = unfinished.rfind("\r", 0, max(0, unfinished.rfind("\r")))
            if last > 0:
                unfinished = unfinished[last:]
            else:
                yield without_controls(unfinished).encode()
                unfinished = ""
    yield without_controls(unfinished + decoder.decode(b"", final=True)).encode()


def without_controls(text: str) -> str:
    text = _ESCAPE.sub("", text) if "\x1b" in text else text
    return _REDRAWN.sub("", text) if "\r" in text else text
