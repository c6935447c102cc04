"""Reads what was given to --pip: requirements, wheels, and files that list them."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path

from jupyterlab_jobs.model.errors import InputError
from jupyterlab_jobs.model.variables import looks_secret

_LIST = re.compile(r"(?:-r|--requirement)[\s=]*(.+)|([^:]+\.(?:txt|in))")
_URL = re.compile(r"(\w+\+)?(https?|ssh)://\S+")


def read_requirements(
    given: list[str], folder: Path, within: tuple[Path, ...] = ()
) -> Iterator[str | Path]:
    """A path is a wheel on this machine."""
    where = f"{within[-1]} has" if within else "--pip got"
    for text in map(str.strip, given):
        if listing := _LIST.fullmatch(text):
            file = (folder / Path(listing[1] or listing[2]).expanduser()).resolve()
            if file not in within:
                yield from read_requirements(_lines(file), file.parent, (*within, file))
        elif text.endswith(".whl") and "://" not in text:
            if not (wheel := folder / Path(text).expanduser()).is_file():
                raise InputError(f"{where} {text}, and there is no such file.")
            yield wheel
        else:
            yield _requirement(text, where)


def _lines(file: Path) -> list[str]:
    try:
        text = file.read_text(encoding="utf-8-sig", errors="replace")
    except OSError as error:
        raise InputError(f"--pip: {file} cannot be read: {error.strerror}.") from None
    lines = (re.sub(r"(^|\s)#.*", "", line) for line in text.replace("\\\n", " ").splitlines())
    return [line for line in lines if line.strip()]


def _requirement(text: str, where: str) -> str:
    from packaging.requirements import InvalidRequirement, Requirement

    if looks_secret("", re.sub(r":\$\{\w+\}@", "@", text)):
        raise InputError(
            f"{where} a URL with a password, which the job's record would show. Write ${{NAME}} "
            "in its place, and add --secret NAME."
        )
    if text.startswith((".", "/", "~", "-e ")) or "file://" in text:
        raise InputError(
            f"{where} {text!r}, which is a folder or an archive. Give a wheel, or install it here: "
            "what is installed here and imported travels by itself."
        )
    if text.startswith("-") or " --" in text:
        raise InputError(
            f"{where} {text!r}, and options of pip do not apply. Give requirements alone. "
            "The index is the backend's `index-url:`, or --env UV_INDEX=URL."
        )
    try:
        if "\n" not in text:
            return text if _URL.fullmatch(text) else str(Requirement(text))
    except InvalidRequirement:
        pass
    raise InputError(
        f"{where} {text!r}, which is no requirement. Write one such as 'numpy>=2', and give "
        "--pip for each."
    )
