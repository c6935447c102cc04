"""Turns a request for an instance into what a backend will give, and says where they differ."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace

from jupyterlab_jobs.backends import Request
from jupyterlab_jobs.config.loader import Candidate
from jupyterlab_jobs.model.errors import InputError, JobsError, UnreachableError
from jupyterlab_jobs.model.job import Instance, ResolvedPlacement, Resources
from jupyterlab_jobs.model.spec import PlacementQuery
from jupyterlab_jobs.model.text.units import describe_resources
from jupyterlab_jobs.service.backends import Backends


async def place(query: PlacementQuery, backends: Backends) -> ResolvedPlacement:
    choices = backends.reload().choices(query.placement)
    grant, fallbacks = await _best(choices, query, backends), []
    for choice in choices if backends.named(grant.backend).falls_back else ():
        if choice.backend.name == grant.backend and choice.instance != grant.instance:
            with suppress(InputError):
                fallbacks.append(Instance.of(await _grant(choice, query, backends)))
    return replace(grant, fallbacks=fallbacks)


async def _best(
    choices: list[Candidate], query: PlacementQuery, backends: Backends
) -> ResolvedPlacement:
    """The first choice that can be had in full and now, or else the first that can be had."""
    grants, refusals = [], []
    for choice in choices:
        try:
            grants.append(await _grant(choice, query, backends))
        except InputError as error:
            refusals.append(f"{choice.instance}: {error}" if choice.instance else str(error))
            continue
        if not grants[-1].notices and (
            len(choices) == 1 or await _has_room(choice, query, backends)
        ):
            return grants[-1]
    if not grants:
        raise InputError("\n".join(refusals))
    return grants[0]


async def _has_room(choice: Candidate, query: PlacementQuery, backends: Backends) -> bool:
    with suppress(JobsError):
        return await backends.named(choice.backend.name).has_room(_request(choice, query))
    return False


def _request(choice: Candidate, query: PlacementQuery) -> Request:
    return Request(
        choice.resources,
        choice.options,
        query.timeout,
        team=query.team,
        brings_software=query.brings_software,
        instance=choice.instance,
    )


async def _grant(choice: Candidate, query: PlacementQuery, backends: Backends) -> ResolvedPlacement:
    settings, backend = choice.backend, backends.named(choice.backend.name)
    if query.team and not backend.runs_teams:
        raise InputError(f"{settings.name} runs one process for each job. Choose another backend.")
    if query.serves and not backend.reaches_ports:
        raise InputError(
            f"Nothing leads from here to a port on the nodes of {settings.name}, so a JupyterLab "
            "there could not be reached. Choose an SSH host, Slurm or PBS."
        )
    if foreign := query.attached.keys() - backend.attaches:
        raise InputError(
            f"The job has `{min(foreign)}` that another backend holds, and {settings.name} cannot "
            "attach. Submit its job file anew, with `data` in the configuration for this backend."
        )
    choice = replace(choice, options=choice.options | query.attached)
    try:
        given = await backend.offer(_request(choice, query), query.private)
        notices = _shortfall(choice, given)
    except UnreachableError as error:
        given, notices = choice.resources, [f"{error} The job waits until then."]
    return ResolvedPlacement(
        settings.name,
        choice.instance,
        given,
        notices,
        settings.shared_paths,
        choice.options,
        backend.is_remote,
        choice.price_per_hour,
        settings.has_own_python,
        list(backend.attaches),
        relays_requests=backend.relays_requests,
    )


def _shortfall(choice: Candidate, given: Resources) -> list[str]:
    wanted, got = describe_resources(choice.resources), describe_resources(given)
    short = [name for name in wanted if wanted[name] != got.get(name)]
    # An alias for one of a catalogue's types may well be larger than the configuration says.
    is_alias = choice.instance and choice.backend.has_catalogue and given.covers(choice.resources)
    if not short or is_alias:
        return []
    asks, has = (", ".join(words[name] for name in short) for words in (wanted, got))
    where = choice.backend.name
    return [f"{choice.instance or 'The job'} asks for {asks}; on {where} it runs with {has}."]
