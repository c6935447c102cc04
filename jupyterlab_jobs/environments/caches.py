"""Where downloads are kept from one job to the next."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

_FOLDERS = {"HF_HOME": "huggingface", "TORCH_HOME": "torch", "UV_CACHE_DIR": "uv"}


def cache_folders(env: Mapping[str, str]) -> dict[str, str]:
    """The folders in use under `env`, by the variable that names each."""
    usual = Path(env.get("XDG_CACHE_HOME") or Path(env.get("HOME") or Path.home(), ".cache"))
    return {name: env.get(name) or str(usual / folder) for name, folder in _FOLDERS.items()}


def moved_caches(cache: str | None, env: Mapping[str, str]) -> dict[str, str]:
    """The variables that move them all to a backend's `cache`."""
    if not cache:
        return {}
    root = Path(cache).expanduser()
    folders = {**_FOLDERS, "APPTAINER_CACHEDIR": "apptainer", "SINGULARITY_CACHEDIR": "apptainer"}
    return {
        # The account stays signed in to Hugging Face.
        "HF_TOKEN_PATH": env.get("HF_TOKEN_PATH") or f"{cache_folders(env)['HF_HOME']}/token",
        **{name: str(root / folder) for name, folder in folders.items()},
    }
