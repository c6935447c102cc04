"""Whether a value that no code is seen to read must stay here."""

from __future__ import annotations

import types
from collections import deque
from itertools import islice
from typing import Any

from jupyterlab_jobs.secrets.patterns import looks_secret
from jupyterlab_jobs.state.digests import attributes_of

_MOST_PARTS = 2_000
_MOST_ITEMS = 200
_LONGEST_TEXT = 10_000


def holds_secret(name: str, value: Any) -> bool:
    """Looks at its nearest parts, each under the name of its key or attribute."""
    pending, seen = deque([(name, value)]), set[int]()
    while pending and len(seen) < _MOST_PARTS:
        name, part = pending.popleft()
        cls = type(part)
        if issubclass(cls, str | bytes):
            text = part[:_LONGEST_TEXT]
            if looks_secret(name, text.decode(errors="replace") if cls is bytes else str(text)):
                return True
        elif id(part) not in seen and not issubclass(cls, types.ModuleType):
            seen.add(id(part))
            if cls in (list, tuple, set, frozenset):
                pending += ((name, item) for item in islice(part, _MOST_ITEMS))
            elif not issubclass(cls, type) or part.__module__ == "__main__":
                entries = dict.items(part) if issubclass(cls, dict) else attributes_of(part).items()
                pending += (
                    (key if type(key) is str else "", item)
                    for key, item in islice(entries, _MOST_ITEMS)
                )
    return False
