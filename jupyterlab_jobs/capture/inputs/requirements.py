"""Reads what was given to --pip: requirements, wheels, and files that list them."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path

from jupyterlab_jobs.model.errors import InputError
from jupyterlab_jobs.model.software import PackageIndex
from jupyterlab_jobs.model.text.files import read_text

_LIST = re.compile(r"(?:-r|--requirement)[\s=]*(.+)|([^:]+\.(?:txt|in))")
_URL = re.compile(r"(\w+\+)?(https?|ssh)://\S+")
_INDEX_OPTION = re.compile(r"(-i|--index-url|--extra-index-url|--trusted-host)[\s=]+(\S+)")


def read_requirements(given: list[str], folder: Path) -> Iterator[str | Path | PackageIndex]:
    """Yield requirements as text, local wheels as paths, and the settings of indexes."""
    for text in given:
        yield from _read(text.strip(), folder, "--pip got", ())


def index_address(text: str) -> str:
    if not re.fullmatch(r"(https?|file)://\S+", text):
        raise InputError(f"{text!r} is not the URL of an index. It starts with https://.")
    return text


def _read(
    text: str, folder: Path, where: str, within: tuple[Path, ...]
) -> Iterator[str | Path | PackageIndex]:
    if listing := _LIST.fullmatch(text):
        file = (folder / Path(listing[1] or listing[2]).expanduser()).resolve()
        if not file.is_file():
            raise InputError(f"{where} {text!r}, which cannot be read: there is no such file.")
        for number, line in _lines(file) if file not in within else ():
            yield from _read(line, file.parent, f"{file}, line {number} has", (*within, file))
    elif text.endswith(".whl") and "://" not in text:
        if not (wheel := folder / Path(text).expanduser()).is_file():
            raise InputError(f"{where} {text}, and there is no such file.")
        yield wheel
    elif within and text == "--no-deps":
        yield PackageIndex(no_deps=True)
    elif within and (option := _INDEX_OPTION.fullmatch(text)):
        try:
            yield _index(*option.groups())
        except InputError as error:
            raise InputError(f"{where} {option[1]}. {error}") from None
    else:
        yield _requirement(text, where)


def _index(option: str, value: str) -> PackageIndex:
    if option == "--trusted-host":
        return PackageIndex(trusted_hosts=[value])
    url = index_address(value)
    return PackageIndex(extra_urls=[url]) if option == "--extra-index-url" else PackageIndex(url)


def _lines(file: Path) -> Iterator[tuple[int, str]]:
    """Yield numbered lines, without comments and with continuations joined."""
    begun = ""
    for number, line in enumerate([*read_text(file).splitlines(), ""], 1):
        begun += re.sub(r"(^|\s)#.*", "", line).rstrip()
        if begun.endswith("\\"):
            begun = f"{begun[:-1]} "
        elif begun:
            yield number, " ".join(begun.split())
            begun = ""


def _requirement(text: str, where: str) -> str:
    from packaging.requirements import InvalidRequirement, Requirement

    if text.startswith((".", "/", "~", "-e ")) or "file://" in text:
        raise InputError(
            f"{where} {text!r}, which is a folder or an archive. Give a wheel, or install it here: "
            "what is installed here and imported travels by itself."
        )
    if text.startswith("-") or " --" in text:
        raise InputError(
            f"{where} {text!r}, and options of pip do not apply, but for --index-url, "
            "--extra-index-url, --trusted-host and --no-deps on a line of a requirements file."
        )
    try:
        if "\n" not in text:
            return text if _URL.fullmatch(text) else str(Requirement(text))
    except InvalidRequirement:
        pass
    raise InputError(
        f"{where} {text!r}, which is no requirement. Write them one by one, as in 'numpy>=2'."
    )
