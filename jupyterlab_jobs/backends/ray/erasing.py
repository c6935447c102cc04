"""Removes what deleted jobs left on a Ray cluster's nodes, in its store and in its records."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping
from dataclasses import replace

from jupyterlab_jobs.backends.ray.api import Api
from jupyterlab_jobs.backends.ray.errands import Errands
from jupyterlab_jobs.backends.remote import stocking
from jupyterlab_jobs.backends.remote.base import each_at_once
from jupyterlab_jobs.backends.remote.store import using_store
from jupyterlab_jobs.backends.remote.wire import Remains

ANY_NODE = "*"


async def erase(
    api: Api,
    errands: Errands,
    environment: Mapping[str, str],
    deleted: list[Remains],
    in_use: set[str],
) -> list[str]:
    """Returns the jobs of which nothing is left. A node does not know all chunks `in_use`."""
    alive = {node["node_ip"] for node in (await api.node_resources()).values()}
    ended = [
        (replace(each, chunks=sorted(set(each.chunks) - in_use), may_be_live=False), nodes)
        for each in deleted
        if (nodes := await _nodes_of(api, each)) is not None
    ]
    done = {each.job_id: each for each, _ in ended}
    if location := api.settings.store:
        await asyncio.to_thread(_erase_in_store, location, environment, list(done))

    async def erase_on(node_ip: str) -> None:
        there = [each for each, nodes in ended if nodes & {node_ip, ANY_NODE}]
        if there and not await errands.discard(there, node_ip):
            for each in there:
                done.pop(each.job_id, None)

    await each_at_once(erase_on, alive)
    for each in done.values():
        for submission_id in each.traces.get("submission", ()):
            await api.delete(submission_id)
    return list(done)


async def _nodes_of(api: Api, remains: Remains) -> set[str] | None:
    """Where a deleted job may have left something. None if it has not ended."""
    nodes = set(remains.traces.get("nodes", ()))
    for submission_id in remains.traces.get("submission", ()):
        if not (status := await api.job(submission_id)).ended:
            return None
        nodes.update(filter(None, [status.node_ip]))
    return nodes


def _erase_in_store(location: str, environment: Mapping[str, str], job_ids: list[str]) -> None:
    with using_store(location, environment) as store:
        for job_id in job_ids:
            store.remove(job_id)
        stocking.release(store, job_ids)
