"""What `-l` asks for: checked, and totalled as Resource_List shows it."""

import re

from .site import MAX_WALLTIME, Refusal

COUNTS = {"mpiprocs", "ncpus", "ngpus", "ompthreads"}
SIZES = {"mem", "scratch_local", "vmem"}
IN_CHUNKS = COUNTS | SIZES | {"arch", "host", "vnode"}
_UNITS = ["", "k", "m", "g", "t", "p"]


def amount(name, text):
    """A count, or a size in bytes. None if the text is neither."""
    if name in COUNTS:
        return int(text) if str(text).isdecimal() else None
    size = re.fullmatch(r"(\d+)([kmgtp]?)b?", text.lower())
    return size and int(size[1]) * 1024 ** _UNITS.index(size[2])


def shown(name, number, unit=None):
    if name in COUNTS:
        return number
    if unit:
        return f"{-(-number // 1024 ** _UNITS.index(unit))}{unit}b"
    power = max(power for power in range(4) if number % 1024**power == 0)
    return f"{number // 1024**power}{_UNITS[power]}b"


def seconds(text):
    if not re.fullmatch(r"(\d+:){0,2}\d+", text):
        return None
    return sum(int(part) * 60**place for place, part in enumerate(reversed(text.split(":"))))


def clock(duration):
    minutes, second = divmod(int(duration), 60)
    return f"{minutes // 60:02}:{minutes % 60:02}:{second:02}"


def chunks(select):
    """Each chunk that a `select` asks for, with its sizes in bytes."""
    found = []
    for part in select.split("+"):
        items = part.split(":")
        count = int(items.pop(0)) if items[0].isdecimal() else 1
        chunk = {"ncpus": 1}
        for name, _, text in (item.partition("=") for item in items):
            if name not in IN_CHUNKS:
                raise Refusal(187, f"Unknown resource: {name}")
            if name in COUNTS | SIZES:
                chunk[name] = _legal(amount(name, text), f"select.{name}")
        found += [chunk] * _legal(count or None, "select")
    return found


def totals(some_chunks):
    names = {name for chunk in some_chunks for name in chunk} - {"ompthreads"}
    return {name: sum(chunk.get(name, 0) for chunk in some_chunks) for name in sorted(names)}


def resource_list(asked):
    for name, text in asked.items():
        if name not in IN_CHUNKS | {"place", "select", "walltime"}:
            raise Refusal(187, f"Unknown resource Resource_List.{name}")
        if name in IN_CHUNKS and asked.keys() & {"select", "place"}:
            raise Refusal(
                5, f'"-lresource=" cannot be used with "select" or "place", resource is: {name}'
            )
        if name in COUNTS | SIZES:
            _legal(amount(name, text), f"Resource_List.{name}")
    walltime = _legal(seconds(asked.get("walltime", MAX_WALLTIME)), "Resource_List.walltime")
    if walltime > seconds(MAX_WALLTIME):
        raise Refusal(188, "Job violates queue and/or server resource limits")
    loose = {"ncpus": 1} | {name: text for name, text in asked.items() if name in IN_CHUNKS}
    select = asked.get("select") or ":".join(["1", *(f"{k}={v}" for k, v in loose.items())])
    wanted = chunks(select)
    listed = {name: shown(name, total) for name, total in totals(wanted).items()} | {
        "nodect": len(wanted),
        "place": asked.get("place", "free" if "select" in asked else "pack"),
        "select": select,
        "walltime": clock(walltime),
    }
    return dict(sorted(listed.items()))


def _legal(value, attribute):
    if value is None:
        raise Refusal(166, f"Illegal attribute or resource value {attribute}")
    return value
