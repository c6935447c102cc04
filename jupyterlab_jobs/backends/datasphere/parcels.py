"""A job's inputs as DataSphere's: a few files, which it asks for only if it lacks their hashes."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from jupyterlab_jobs.backends.datasphere import brief as files
from jupyterlab_jobs.backends.datasphere.brief import Brief, Chunk
from jupyterlab_jobs.backends.remote.bundle import bundle
from jupyterlab_jobs.backends.remote.script import find_python
from jupyterlab_jobs.blobs import PORTABLE, BlobStore, digest_of
from jupyterlab_jobs.model.errors import InputError
from jupyterlab_jobs.model.text.units import format_size
from jupyterlab_jobs.storage.records import FORMAT, to_json

_MOST_IN_ONE, _MOST_IN_ALL = 5 << 30, 10 << 30
_OUR_OWN = 16 << 20  # room for our code and the brief
_CHUNKS_IN_A_PACK = 256  # 1 GiB
# With these, and four files of our own, a job stays under DataSphere's hundred inputs.
_OWN_PACKS, _MIXED_PACKS = 78, 16
_MIXED_FROM = 4 << 20


@dataclass(frozen=True)
class Parcel:
    name: str
    size: int
    sha256: str
    pieces: Callable[[], Iterator[bytes]]

    @classmethod
    def of(cls, name: str, pieces: Callable[[], Iterator[bytes]]) -> Parcel:
        digest, size = hashlib.sha256(), 0
        for piece in pieces():
            digest.update(piece)
            size += len(piece)
        return cls(name, size, digest.hexdigest(), pieces)


def check_sizes(inputs: int, checkpoints: int) -> None:
    if checkpoints > _MOST_IN_ONE:
        raise InputError(
            f"Its checkpoints ({format_size(checkpoints)}) are more than DataSphere takes in one "
            f"file ({format_size(_MOST_IN_ONE)}). `jupyter jobs fork` starts without them."
        )
    if inputs + checkpoints + _OUR_OWN > _MOST_IN_ALL:
        raise InputError(
            f"Its inputs ({format_size(inputs + checkpoints)}) are more than DataSphere takes "
            f"({format_size(_MOST_IN_ALL)}). Put the largest in a dataset or an S3 mount, or give "
            "it as --input s3://BUCKET/KEY."
        )


def packed(store: BlobStore, sizes: dict[str, int]) -> tuple[list[Parcel], dict[str, list[Chunk]]]:
    parcels, contents = [], {}
    for number, refs in enumerate(_groups(store, sizes)):
        digest, chunks = hashlib.sha256(), []
        for ref in refs:
            digest.update(data := store.read_chunk(ref))
            chunks.append(Chunk(ref, len(data), digest_of(data, like=PORTABLE)))
        contents[name := f"pack-{number}"] = chunks
        size = sum(chunk.size for chunk in chunks)
        parcels.append(Parcel(name, size, digest.hexdigest(), partial(map, store.read_chunk, refs)))
    return parcels, contents


def own_parcels(brief: Brief, python: str | None, checkpoints: Path) -> list[Parcel]:
    script = (
        f"{find_python([python, 'python'])}\n"
        '[ "$python" ] || { echo "The image has no Python 3.10 or newer on PATH." >&2; exit 1; }\n'
        f'"$python" -m zipfile -e {files.CODE} code || exit\n'
        f'exec "$python" "$PWD/code" {files.__package__}.relay "$@"\n'
    )
    contents = {
        files.START: script.encode(),
        files.CODE: bundle().data,
        files.BRIEF: json.dumps({"format": FORMAT, **to_json(brief)}).encode(),
    }
    parcels = [Parcel.of(name, partial(_whole, data)) for name, data in contents.items()]
    if checkpoints.exists():
        parcels.append(Parcel.of(files.LAST_CHECKPOINTS, partial(_in_pieces, checkpoints)))
    return parcels


def _groups(store: BlobStore, sizes: dict[str, int]) -> list[list[str]]:
    """A long blob has packs of its own, so that they are reused whatever goes with it."""
    blobs = [store.chunks(ref) for ref in sorted(sizes) if ref.endswith(".list")]
    parts = [
        list(dict.fromkeys(chunks[at : at + _CHUNKS_IN_A_PACK]))
        for chunks in blobs
        for at in range(0, len(chunks), _CHUNKS_IN_A_PACK)
    ]
    own, rest = list[list[str]](), set(sizes)
    for part in sorted(parts, key=len, reverse=True)[:_OWN_PACKS]:
        own.append([ref for ref in part if ref in rest])
        rest.difference_update(part)
    # By digest, so that a change to one small file leaves most packs as they were.
    count = _MIXED_PACKS if sum(map(sizes.__getitem__, rest)) > _MIXED_FROM else 1
    mixed: list[list[str]] = [[] for _ in range(count)]
    for ref in sorted(rest):
        mixed[int(ref.partition("-")[2][:2], 16) % count].append(ref)
    return [refs for refs in (*own, *mixed) if refs]


def _whole(data: bytes) -> Iterator[bytes]:
    yield data


def _in_pieces(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        yield from iter(partial(file.read, 1 << 22), b"")
