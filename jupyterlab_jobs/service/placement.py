"""Turns a request for an instance into what a backend will give, and says where they differ."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from jupyterlab_jobs.backends import Backend
from jupyterlab_jobs.config.settings import Choice, Settings
from jupyterlab_jobs.model.job import Grant, Resources
from jupyterlab_jobs.model.spec import Placement, Private
from jupyterlab_jobs.model.units import counted, format_size


async def place(
    placement: Placement,
    private: Private,
    settings: Settings,
    backend_named: Callable[[str], Backend],
) -> Grant:
    """The first choice that can be had in full, or else the first with what there is."""
    grants = []
    for choice in settings.choices(placement):
        given = await backend_named(choice.backend.name).offer(choice.resources, private)
        notices = [] if given == choice.resources else [_shortfall(choice, given)]
        grants.append(
            Grant(choice.backend.name, choice.instance, given, notices, choice.backend.shared_paths)
        )
    return next((grant for grant in grants if not grant.notices), grants[0])


def changed_placement(old: Placement, changes: Placement) -> Placement:
    """A new instance brings its own size and backend, so it drops what overrode the old one's."""
    if changes.instances:
        return changes
    given = {key: value for key, value in vars(changes).items() if value not in (None, [])}
    return replace(old, **given)


def _shortfall(choice: Choice, given: Resources) -> str:
    short = [name for name, amount in vars(given).items() if amount != vars(choice.resources)[name]]
    return (
        f"{choice.instance or 'The job'} asks for {_describe(choice.resources, short)}; "
        f"on {choice.backend.name} it runs with {_describe(given, short)}."
    )


def _describe(resources: Resources, names: list[str]) -> str:
    words = {
        "cpus": counted(resources.cpus or 0, "CPU"),
        "memory": format_size(resources.memory or 0),
        "gpus": counted(resources.gpus, "GPU") if resources.gpus else "no GPU",
    }
    return ", ".join(words[name] for name in names)
