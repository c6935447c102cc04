"""Bytes stored once, in chunks named by their digest.

A reference is a string that names one chunk, and says by its suffix how to read it:

    blake3-HEX        the bytes themselves
    blake3-HEX.list   a JSON list of the chunks of a longer blob
    blake3-HEX.doc    a JSON document, with the references it depends on

So everything that a reference needs can be found without understanding its content.
A chunk that was sent to another machine has its SHA-256 beside it, for readers without BLAKE3.
"""

from __future__ import annotations

import hashlib
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from jupyterlab_jobs.blobs.open_files import OpenFiles
from jupyterlab_jobs.blobs.parallel import map_chunks, sync_paths
from jupyterlab_jobs.model.errors import InputError, StorageError, is_disk_full
from jupyterlab_jobs.util.disk import atomic_write, exists_now

CHUNK_SIZE = 4 << 20

_REFERENCE = re.compile(r"((blake3|sha256)-([0-9a-f]{64}))(?:\.(list|doc))?")
_HASHES: dict[str, Callable[[Any], Any]] = {"sha256": hashlib.sha256}
try:
    from blake3 import blake3

    _HASHES["blake3"] = blake3
except ImportError:  # A runner may have only the standard library.
    pass
_FASTEST = "blake3" if "blake3" in _HASHES else "sha256"

Bytes = bytes | bytearray | memoryview
T = TypeVar("T")

PORTABLE = "sha256"  # for digests that two machines compare


def can_digest(like: str) -> bool:
    return like.partition("-")[0] in _HASHES


def digest_of(data: Bytes, *, like: str = _FASTEST) -> str:
    """The name of a chunk, by the algorithm of the reference `like`."""
    algorithm = like.partition("-")[0]
    if algorithm not in _HASHES:
        raise StorageError(f"This data was stored with {algorithm}. Run: pip install {algorithm}")
    return f"{algorithm}-{_HASHES[algorithm](data).hexdigest()}"


class BlobStore:
    """A folder of chunks that any number of processes may read and write at once.

    With `dry`, references are computed and nothing is written.
    `on_chunk` is told the size of each chunk that is put or read, to show progress.
    """

    def __init__(
        self, root: Path, *, dry: bool = False, on_chunk: Callable[[int], None] | None = None
    ) -> None:
        self.root = root
        self._dry = dry
        self._on_chunk = on_chunk
        self._open_files = OpenFiles()

    @contextmanager
    def all_or_nothing(self) -> Iterator[BlobStore]:
        """A store whose new chunks go again if the disk fills, even if the block went on."""
        attempt = _Attempt(self.root, dry=self._dry, on_chunk=self._on_chunk)
        try:
            yield attempt
        finally:
            if attempt.failure:
                attempt.take_back()
                raise attempt.failure

    def put(self, data: Bytes) -> str:
        """Store contiguous bytes without copying them."""
        view = memoryview(data)
        view = view.cast("B") if view.nbytes else memoryview(b"")
        return self.put_pieces(view[at : at + CHUNK_SIZE] for at in range(0, len(view), CHUNK_SIZE))

    def put_file(self, path: Path, *, like: str = _FASTEST) -> str:
        with self.all_or_nothing() as store:
            return store.put_pieces(self._open_files.pieces(path, CHUNK_SIZE), like=like)

    def put_pieces(self, pieces: Iterable[Bytes], *, like: str = _FASTEST) -> str:
        """Store a blob whose pieces are all `CHUNK_SIZE` long, but for the last."""
        chunks = map_chunks(partial(self.put_chunk, like=like), pieces)
        if len(chunks) < 2:
            return chunks[0] if chunks else self.put_chunk(b"", like=like)
        return self.put_chunk(json.dumps(chunks).encode(), like=like) + ".list"

    def put_document(self, body: Any, refs: Iterable[str]) -> str:
        """Store JSON, together with every reference that it mentions."""
        document = {"refs": sorted(set(refs)), "body": body}
        return self.put_chunk(json.dumps(document, separators=(",", ":")).encode()) + ".doc"

    def put_chunk(self, data: Bytes, *, like: str = _FASTEST) -> str:
        digest = digest_of(data, like=like)
        if not self._dry:
            self._add(digest, data)
        if self._on_chunk:
            self._on_chunk(len(data))
        return digest

    def keep(self, pieces: Iterable[Bytes]) -> str:
        """Like `put_pieces`, for what will be the only copy: a chunk that is there is compared."""

        def checked(data: Bytes) -> Bytes:
            with suppress(FileNotFoundError):
                if (path := self.path(digest_of(data))).read_bytes() != data:
                    _write(path, data)
            return data

        with self.all_or_nothing() as store:
            return store.put_pieces(map(checked, pieces))

    def put_as(self, ref: str, data: Bytes) -> None:
        """Store a chunk that came under a name, which it must live up to."""
        if self.put_chunk(data, like=ref) != self.path(ref).name:
            raise StorageError(f"{ref} was damaged on its way.")

    def receive(self, ref: str, data: Bytes, portable: str) -> None:
        """Store a chunk from another machine, which vouches for it by its portable digest."""
        if digest_of(data, like=PORTABLE) != portable:
            raise StorageError(f"{ref} was damaged on its way.")
        if not ref.startswith(PORTABLE):
            _write(self.voucher(ref), portable.encode())
        _write(self.path(ref), data)

    def voucher(self, ref: str) -> Path:
        return self.path(ref).with_suffix(f".{PORTABLE}")

    def read(self, ref: str) -> bytes:
        return b"".join(self.pieces(ref))

    def pieces(self, ref: str) -> Iterator[bytes]:
        return map(self.read_chunk, self.chunks(ref))

    def head(self, ref: str, size: int) -> bytes:
        """A blob's first bytes, unchecked."""
        with _from_chunk(self.path(self.chunks(ref)[0]), lambda found: found.open("rb")) as file:
            return file.read(size)

    def chunks(self, ref: str) -> list[str]:
        """The digests of a blob's chunks, in order."""
        return list(json.loads(self.read_chunk(ref))) if ref.endswith(".list") else [ref]

    def read_document(self, ref: str) -> Any:
        return json.loads(self.read_chunk(ref))["body"]

    def read_chunk(self, ref: str) -> bytes:
        path = self.path(ref)
        data = _from_chunk(path, Path.read_bytes)
        self._check(ref, path, data)
        return data

    def read_chunk_into(self, ref: str, target: memoryview) -> None:
        """Fill memory of the chunk's size. After an error, what it holds is not to be used."""
        path = self.path(ref)
        with _from_chunk(path, lambda found: found.open("rb")) as file:
            file.readinto(target)
        self._check(ref, path, target)

    def _check(self, ref: str, path: Path, data: Bytes) -> None:
        expected = path.name
        if not can_digest(ref) and self.voucher(ref).exists():
            expected = self.voucher(ref).read_text()
        if digest_of(data, like=expected) != expected:
            # Set aside, so that storing the same bytes again repairs the store.
            path.replace(path.with_suffix(".damaged"))
            raise StorageError(f"Stored data is damaged: {path}. Submit the job again.")
        if self._on_chunk:
            self._on_chunk(len(data))

    def closure(self, refs: Iterable[str]) -> Iterator[str]:
        """Every reference that `refs` need. Each is yielded before it is read."""
        pending, seen = list(refs), set()
        while pending:
            ref = pending.pop()
            if ref in seen:
                continue
            seen.add(ref)
            yield ref
            pending += self._parts(ref)

    def names_needed_by(self, roots: Iterable[str]) -> set[str]:
        """Of the files that hold `roots` and all they need. What is not here needs nothing."""
        pending, seen = list(roots), set()
        while pending:
            if (ref := pending.pop()) not in seen:
                seen.add(ref)
                try:
                    pending += self._parts(ref) if "." in ref and self.has(ref) else ()
                except StorageError:
                    if self.has(ref):  # A damaged one has been set aside by now.
                        raise
        return {self.path(ref).name for ref in seen}

    def _parts(self, ref: str) -> list[str]:
        if ref.endswith(".doc"):
            return list(json.loads(self.read_chunk(ref))["refs"])
        return self.chunks(ref) if ref.endswith(".list") else []

    def sync(self, refs: Iterable[str]) -> None:
        """Flush `refs` and all they need to disk."""
        paths = {self.path(ref) for ref in self.closure(refs)}
        sync_paths([*paths, *{path.parent for path in paths}, self.root])

    def sizes(self, refs: Iterable[str]) -> dict[str, int]:
        return {ref: _from_chunk(self.path(ref), Path.stat).st_size for ref in refs}

    def lacking(self, sizes: dict[str, int]) -> list[str]:
        return [ref for ref, size in sizes.items() if not self._reuse(ref, size)]

    def has(self, ref: str) -> bool:
        return self.path(ref).exists()

    def claim(self, ref: str) -> bool:
        """Like `has`, for one who is about to rely on it. No cleaning then takes it."""
        try:
            os.utime(self.path(ref))
        except FileNotFoundError:
            return False
        return True

    def path(self, ref: str) -> Path:
        match = _REFERENCE.fullmatch(ref)
        if not match:
            raise InputError(f"{ref!r} is not a reference to stored data.")
        return self.root / f"{match[3][:2]}/{match[1]}"

    def _add(self, digest: str, data: Bytes) -> bool:
        """Whether the chunk is new."""
        if is_new := not self._reuse(digest, len(data)):
            _write(self.path(digest), data)
        return is_new

    def _reuse(self, digest: str, size: int) -> bool:
        """Whether the chunk is there whole. Its time then shows that it is still in use."""
        with suppress(FileNotFoundError):
            os.utime(path := self.path(digest))
            return path.stat().st_size == size
        return False


class _Attempt(BlobStore):
    def __init__(self, root: Path, *, dry: bool, on_chunk: Callable[[int], None] | None) -> None:
        super().__init__(root, dry=dry, on_chunk=on_chunk)
        self.failure: OSError | None = None
        self._added: dict[str, os.stat_result] = {}

    def take_back(self) -> None:
        for digest, status in self._added.items():
            with suppress(OSError):
                remove_unless_touched(self.path(digest), status)

    def _add(self, digest: str, data: Bytes) -> bool:
        try:
            if is_new := digest not in self._added and super()._add(digest, data):
                self._added[digest] = self.path(digest).stat()
        except OSError as error:
            self.failure = error if is_disk_full(error) else self.failure
            raise
        return is_new


def remove_unless_touched(path: Path, seen: os.stat_result) -> bool:
    """Whoever reuses a chunk touches it. Once it is aside, they write it anew instead."""
    aside = path.rename(path.with_name(f".{path.name}.gone"))
    if aside.stat().st_mtime != seen.st_mtime:
        aside.rename(path)
        return False
    aside.unlink()
    return True


def _from_chunk(path: Path, get: Callable[[Path], T]) -> T:
    with suppress(FileNotFoundError):
        return get(path)
    if exists_now(path.parent) and exists_now(path):  # Another node has just written it.
        with suppress(FileNotFoundError):
            return get(path)
    raise StorageError(f"Stored data is missing: {path}. Submit the job again.")


def _write(path: Path, data: Bytes) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with atomic_write(path) as file:
        file.write(data)
