"""A node's way to the store: a path in a shared folder, or a signed URL that needs no account."""

from __future__ import annotations

import io
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, TypeVar

from jupyterlab_jobs.util.disk import atomic_write

PART_BYTES = 2 << 30

T = TypeVar("T")


def download(source: str) -> bytes:
    if source.startswith("/"):
        return Path(source).read_bytes()
    return _patiently(lambda: _request(source))


def upload(data: bytes, target: str) -> None:
    _upload(io.BytesIO(data), target)


def upload_in_parts(frames: Iterator[bytes], targets: list[str], scratch: Path) -> None:
    """Each part is whole frames. S3 wants to know a part's size before it takes it."""
    framed = next(frames, None)
    for target in targets:
        with tempfile.TemporaryFile(dir=scratch) as part:
            while framed and part.tell() < PART_BYTES:
                part.write(framed)
                framed = next(frames, None)
            _upload(part, target)
        if not framed:
            return
    raise OSError(f"they are larger than {len(targets) * PART_BYTES >> 30} GiB")


def _upload(part: IO[bytes], target: str) -> None:
    if not target.startswith("/"):
        _patiently(lambda: _request(target, part))
        return
    part.seek(0)
    with atomic_write(Path(target), sync=True, mode=0o666) as file:  # The folder says who may read.
        shutil.copyfileobj(part, file)


def _request(url: str, body: IO[bytes] | None = None) -> bytes:
    from urllib.request import Request, urlopen

    request = Request(url, body, method="PUT" if body else "GET")
    if body:
        request.add_header("Content-Length", str(body.seek(0, 2)))
        request.add_header("Content-Type", "application/octet-stream")
        body.seek(0)
    with urlopen(request, timeout=120) as response:
        return bytes(response.read())


def _patiently(work: Callable[[], T]) -> T:
    for pause in (1, 5, 20):
        try:
            return work()
        except OSError as error:
            if 400 <= getattr(error, "code", 0) < 429:  # A refusal stays one.
                raise
            time.sleep(pause)
    return work()
