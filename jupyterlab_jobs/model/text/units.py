"""Sizes, durations and counts as people write and read them."""

from __future__ import annotations

import re

from jupyterlab_jobs.model.errors import InputError
from jupyterlab_jobs.model.job import Resources

_NUMBER = r"\d+(?:\.\d+)?"
_SIZE_PREFIXES = "kmgtp"
_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1, "ms": 0.001}
_DURATION_PART = (
    rf"({_NUMBER})\s*(ms|d(?:ays?)?|h(?:ours?|rs?)?|m(?:in(?:ute)?s?)?|s(?:ec(?:ond)?s?)?)\s*"
)


def parse_size(text: str) -> int:
    """Parse `512M`, `4gb` or `4 GiB` to bytes. Units are powers of 1024, as in schedulers."""
    match = re.fullmatch(rf"({_NUMBER})\s*(?:([{_SIZE_PREFIXES}])i?b?|b)", text.strip().lower())
    if not match:
        raise InputError(
            f"{text!r} is not a size. Write a number and a unit, such as 512MB or 4GB."
        )
    power = _SIZE_PREFIXES.index(match[2]) + 1 if match[2] else 0
    return int(float(match[1]) * (1 << 10 * power))


def parse_duration(text: str) -> float:
    """Parse `90`, `45s`, `1h30m` or `1:30:00` to seconds."""
    cleaned = text.strip().lower()
    if re.fullmatch(_NUMBER, cleaned):
        return float(cleaned)
    if clock := re.fullmatch(r"(\d+):([0-5]\d):([0-5]\d)", cleaned):
        return int(clock[1]) * 3600 + int(clock[2]) * 60 + int(clock[3])
    if re.fullmatch(f"(?:{_DURATION_PART})+", cleaned):
        parts = re.findall(_DURATION_PART, cleaned)
        return sum(float(n) * _SECONDS[unit if unit == "ms" else unit[0]] for n, unit in parts)
    raise InputError(f"{text!r} is not a duration. Write it like 45s, 20m, 1h30m or 1:30:00.")


def parse_age(text: str) -> float:
    """Parse an age at which to delete. It refuses `30` and `6m`, which may mean longer."""
    if match := re.fullmatch(rf"({_NUMBER})\s*(m?)", text.strip().lower()):
        number, guess = match[1], "months or minutes" if match[2] else "days or seconds"
        if float(number):
            examples = (
                f"{float(number) * 30:g}d or {number}min" if match[2] else f"{number}d or {number}s"
            )
            raise InputError(f"{text!r} could mean {guess}. Write {examples}.")
    return parse_duration(text)


def parse_price(text: str) -> float:
    if not re.fullmatch(_NUMBER, text):
        raise InputError(f"{text!r} is not a price. Write a number, such as 2.40.")
    return float(text)


def format_size(size: float) -> str:
    if size < 1024:
        return f"{size:.0f} B"
    power = min((int(size).bit_length() - 1) // 10, len(_SIZE_PREFIXES))
    number = f"{size / 1024**power:.1f}".removesuffix(".0")
    return f"{number} {_SIZE_PREFIXES[power - 1].upper()}iB"


def format_duration(seconds: float) -> str:
    if seconds < 10:
        return f"{seconds:.1f}".removesuffix(".0") + "s"
    minutes, rest = divmod(int(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours}h {minutes:02}m"
    return f"{minutes}m {rest:02}s" if minutes else f"{rest}s"


def format_count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def format_list(names: list[str], most: int) -> str:
    more = f" and {len(names) - most:,} more" if names[most:] else ""
    return ", ".join(names[:most]) + more


def describe_resources(resources: Resources) -> dict[str, str]:
    """Return a phrase for each amount that is set, such as `4 CPUs`."""
    model = f"{resources.gpu_type} GPU" if resources.gpu_type else "GPU"
    words = {
        "cpus": format_count(resources.cpus or 0, "CPU"),
        "memory": format_size(resources.memory or 0),
        "gpus": format_count(resources.gpus, model) if resources.gpus else "no GPU",
        "disk": f"{format_size(resources.disk or 0)} of disk",
    }
    return {name: text for name, text in words.items() if getattr(resources, name) is not None}
