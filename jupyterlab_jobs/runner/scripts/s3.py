"""Moves files to or from S3, under whichever Python has s3fs.

It reads a JSON list of [pattern, path, URL], and prints the files that it moved and any problems.
"""

from __future__ import annotations

import glob
import json
import re
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

_WILDCARD = re.compile(r"[*?\[]")
_AT_ONCE = 8


class _RefusedError(Exception):
    """A transfer cannot be done, for a reason that needs no traceback."""


def _fixed_part(pattern: str) -> str:
    """Return the folders before the first wildcard, with a slash at the end."""
    return "".join(_WILDCARD.split(pattern)[0].rpartition("/")[:2])


def downloads(s3: Any, pattern: str, path: str, url: str) -> Iterator[tuple[Path, str]]:
    """Yield the local path and the key of each object that `url` names."""
    name = url.removeprefix("s3://")
    if not name.endswith("/") and "/" in name and _is_object(s3, name):
        yield Path(path, name.rpartition("/")[2] if _is_folder(pattern) else ""), name
        return
    if _WILDCARD.search(name):
        start, matches = _fixed_part(name), s3.glob(name, detail=True)
        folders = (match for match, info in matches.items() if info["type"] == "directory")
        keys = {match for match, info in matches.items() if info["type"] == "file"}
        keys.update(key for folder in folders for key in s3.find(folder))
    else:
        start = f"{name.rstrip('/')}/"
        keys = set(s3.find(start))
    places: dict[Path, str] = {}
    for key in sorted(key for key in keys if key.startswith(start) and not key.endswith("/")):
        parts = key.removeprefix(start).split("/")
        place = Path(path, *filter(None, parts))
        if ".." in parts or place in places:
            raise _RefusedError(f"the key {key!r} has no place of its own in the job's folder")
        places[place] = key
    if not places:
        raise _RefusedError("nothing is there")
    yield from places.items()


def _is_object(s3: Any, name: str) -> bool:
    """Whether a key exists. Unlike `isfile`, this raises if access is denied."""
    try:
        return bool(s3.info(name)["type"] == "file")
    except FileNotFoundError:
        return False


def _is_folder(pattern: str) -> bool:
    return pattern.endswith("/") or pattern == "."


def uploads(s3: Any, pattern: str, path: str, url: str) -> Iterator[tuple[Path, str]]:
    """Yield the local path and the key of each file that `pattern` names."""
    name, whole = url.removeprefix("s3://"), Path(path)
    if whole.is_file():
        is_prefix = name.endswith("/") or "/" not in name
        yield whole, f"{name.rstrip('/')}/{whole.name}" if is_prefix else name
        return
    base, matches = whole, [whole]
    if not whole.is_dir():
        rest = pattern.removeprefix(_fixed_part(pattern))
        base = whole.parents[len(Path(rest).parts) - 1] if rest else whole
        matches = [base / m for m in glob.glob(rest, root_dir=base, recursive=True)]  # noqa: PTH207
    files = {file for match in matches for file in (match, *match.rglob("*")) if file.is_file()}
    if not files:
        raise _RefusedError("the job did not write it")
    for file in sorted(files):
        yield file, f"{name.rstrip('/')}/{file.relative_to(base).as_posix()}"


def _get(s3: Any, file: Path, key: str) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    file.unlink(missing_ok=True)  # It may be a link.
    s3.get_file(key, str(file))


def _put(s3: Any, file: Path, key: str) -> None:
    s3.put_file(str(file), key)


_VERBS: dict[str, tuple[Callable[..., Iterator[tuple[Path, str]]], Callable[..., None]]] = {
    "download": (downloads, _get),
    "upload": (uploads, _put),
}


def main(verb: str, request: str) -> None:
    import botocore.session  # type: ignore[import-untyped]
    from s3fs import S3FileSystem

    plan, move = _VERBS[verb]
    is_anonymous = not botocore.session.get_session().get_credentials()
    s3 = S3FileSystem(anon=is_anonymous)
    moved, problems = [], []
    for pattern, path, url in json.loads(Path(request).read_bytes()):
        try:
            pairs = list(plan(s3, pattern, path, url))
            with ThreadPoolExecutor(_AT_ONCE) as pool:
                list(pool.map(lambda pair: move(s3, *pair), pairs))
            moved += [str(file) for file, _ in pairs]
        except Exception as error:
            is_ours = isinstance(error, _RefusedError)
            cause = str(error) if is_ours else f"{type(error).__name__}: {str(error).rstrip('.')}"
            lacks = ", and the job has no credentials" * (is_anonymous and not is_ours)
            problems.append([pattern, url, f"{cause}{lacks}"])
    print(f"\n{json.dumps({'moved': moved, 'problems': problems})}")


if __name__ == "__main__":
    main(*sys.argv[1:])
