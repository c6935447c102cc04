"""A job's output as text."""

from __future__ import annotations

import base64
import codecs
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from jupyterlab_jobs.model.job import Job


def text_of(items: Iterable[dict[str, Any]], seen: Callable[[Job], None]) -> Iterator[str]:
    """Each stream has its own decoder, since the other may write in the middle of a character."""
    decoders: dict[str, codecs.IncrementalDecoder] = defaultdict(
        lambda: codecs.getincrementaldecoder("utf-8")("replace")
    )
    for item in items:
        if item["type"] == "job":
            seen(item["job"])
        elif item["type"] == "text" and (
            text := decoders[item["stream"]].decode(base64.b64decode(item["data"]))
        ):
            yield text
    yield from filter(None, (decoder.decode(b"", final=True) for decoder in decoders.values()))
