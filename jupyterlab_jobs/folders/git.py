"""Compares Git indexes by content, since even `git status` rewrites a copied one."""

from __future__ import annotations

import struct

INDEX = "/.git/index"

_HEADER = struct.Struct(">4sII")
_MODE, _UID, _HASH, _FLAGS, _NAME = 24, 28, 40, 60, 62  # where each starts in an entry
_HAS_MORE_FLAGS = 0x40


def staged(index: bytes) -> bytes:
    """Return an index's entries without cached times and inodes. An unknown format is kept."""
    try:
        _, version, count = _HEADER.unpack_from(index)
        at, entries = _HEADER.size, []
        for _ in range(count):
            name = at + _NAME + 2 * bool(index[at + _FLAGS] & _HAS_MORE_FLAGS)
            end = index.index(b"\0", name)
            entries += [index[at + _MODE : at + _UID], index[at + _HASH : end + 1]]
            at += (end - at) // 8 * 8 + 8
    except (struct.error, LookupError, ValueError):
        return index
    return b"".join(entries) if version in (2, 3) else index
