"""Turns a request for an instance into what a backend will give, and says where they differ."""

from __future__ import annotations

from jupyterlab_jobs.backends import Request
from jupyterlab_jobs.config.settings import Choice
from jupyterlab_jobs.model.errors import InputError, UnreachableError
from jupyterlab_jobs.model.job import Grant, Resources
from jupyterlab_jobs.model.spec import PlacementQuery
from jupyterlab_jobs.model.units import describe_resources
from jupyterlab_jobs.service.backends import Backends


async def place(query: PlacementQuery, backends: Backends) -> Grant:
    """The first choice that can be had in full and now, or else the first that can be had."""
    grants, refusals = [], []
    for choice in backends.reload().choices(query.placement):
        try:
            grants.append(await _grant(choice, query, backends))
        except InputError as error:
            refusals.append(f"{choice.instance}: {error}" if choice.instance else str(error))
            continue
        if not grants[-1].notices:
            return grants[-1]
    if not grants:
        raise InputError("\n".join(refusals))
    return grants[0]


async def _grant(choice: Choice, query: PlacementQuery, backends: Backends) -> Grant:
    settings, backend = choice.backend, backends.named(choice.backend.name)
    request = Request(choice.resources, choice.options, query.timeout)
    try:
        given = await backend.offer(request, query.private)
        notices = [] if given == choice.resources else [_shortfall(choice, given)]
    except UnreachableError as error:
        given, notices = choice.resources, [f"{error} The job waits until then."]
    return Grant(
        settings.name,
        choice.instance,
        given,
        notices,
        settings.shared_paths,
        choice.options,
        backend.is_remote,
        choice.price_per_hour,
    )


def _shortfall(choice: Choice, given: Resources) -> str:
    wanted, got = describe_resources(choice.resources), describe_resources(given)
    short = [name for name in wanted if wanted[name] != got.get(name)]
    return (
        f"{choice.instance or 'The job'} asks for {', '.join(wanted[name] for name in short)}; "
        f"on {choice.backend.name} it runs with {', '.join(got[name] for name in short)}."
    )
