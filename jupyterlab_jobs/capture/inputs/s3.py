"""Inputs and outputs that are in S3."""

from __future__ import annotations

import glob
import re
from typing import TYPE_CHECKING

from jupyterlab_jobs.model.errors import InputError
from jupyterlab_jobs.model.spec import Transfer

if TYPE_CHECKING:
    from jupyterlab_jobs.capture.inputs.files import Files

_GIVEN = re.compile(r"(?:((?:(?!://).)*?)=)?(\w+)://(.*)", re.DOTALL)
_VARIABLES = {
    "AWS_ACCESS_KEY_ID",
    "AWS_SECRET_ACCESS_KEY",
    "AWS_SESSION_TOKEN",
    "AWS_ENDPOINT_URL",
    "AWS_ENDPOINT_URL_S3",
    "AWS_REGION",
    "AWS_DEFAULT_REGION",
    "AWS_EC2_METADATA_DISABLED",
}


def split_urls(option: str, given: list[str]) -> tuple[list[str], list[Transfer]]:
    """The paths on this machine, and the rest."""
    matches = {text: _GIVEN.fullmatch(text) for text in given}
    paths = [text for text, match in matches.items() if not match]
    return paths, [_transfer(option, match) for match in matches.values() if match]


def s3_variables(files: Files) -> set[str]:
    """The variables that the job's transfers read."""
    return _VARIABLES if files.downloads or files.uploads else set()


def _transfer(option: str, match: re.Match[str]) -> Transfer:
    text, path, scheme, name = match[0], *match.groups()
    if scheme != "s3":
        raise InputError(f"{option} takes a path on this machine or an s3:// URL, not {text!r}.")
    if not re.fullmatch(r"[\w.-]+", name.partition("/")[0]):
        raise InputError(f"{option} {text}: the bucket is missing. Write s3://BUCKET/KEY.")
    is_pattern = glob.has_magic(name)
    if is_pattern and option == "--output":
        raise InputError(f"{option} {text}: put the pattern first, as in '*.pt=s3://BUCKET/run/'.")
    if not path:
        last = name.rstrip("/").rpartition("/")[2]
        if last in (".", ".."):
            raise InputError(f"{option} {text} ends in no name. Give one: NAME=s3://{name}")
        path = "." if is_pattern else last + "/" * name.endswith("/")
    if path.startswith(("/", "~")):
        raise InputError(f"{option} {text}: the path must be relative to the job's folder.")
    return Transfer(path, f"s3://{name}")
