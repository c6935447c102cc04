"""The Python and the packages that a job needs, and what a site offers to provide them."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Software:
    """What a job asks for, and what was pinned for it."""

    @property
    def refs(self) -> list[str]:
        return []


@dataclass(frozen=True)
class Site:
    """A backend's settings for software. Paths are the far side's, and may start with `~`."""

    python: str | None = None  # an existing interpreter, used as it is
    conda_env: str | None = None  # likewise, by name or path
    image: str | None = None
    wheels: str | None = None  # a folder to install from
    index_url: str | None = None
    cache: str | None = None  # for the downloads of uv, Hugging Face and torch
    uv: str | None = None  # a reference to the program, where the far side may lack it
