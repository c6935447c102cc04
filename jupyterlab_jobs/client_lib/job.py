"""ML Space's `Job` and `ImageBuildJob`."""

from __future__ import annotations

import os
import uuid
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import partial
from typing import Any, ClassVar, cast

from jupyterlab_jobs.capture.draft import Draft
from jupyterlab_jobs.client_lib import actions, launching
from jupyterlab_jobs.client_lib.images import Image
from jupyterlab_jobs.client_lib.launching import DEFAULT
from jupyterlab_jobs.client_lib.names import JobType
from jupyterlab_jobs.client_lib.places import Places
from jupyterlab_jobs.client_lib.recovery import JobHealthParams, recovery_options
from jupyterlab_jobs.client_lib.regions import backend_of, placement, smallest_of, traits_of
from jupyterlab_jobs.model.backends import BackendTraits
from jupyterlab_jobs.model.errors import InputError
from jupyterlab_jobs.model.spec import PlacementQuery, Restart
from jupyterlab_jobs.python_api.client import Client
from jupyterlab_jobs.python_api.keywords import JobOptions, Location, plain
from jupyterlab_jobs.python_api.notices import warn

_IN_THE_INSTANCE = "Set the backend's own equivalent in the instance's `options`."
# Where the backend has an option of that name, it is passed on.
_WITHOUT_EFFECT = {
    **dict.fromkeys(
        ("priority_class", "queue_name", "allocation_name", "include_nodes", "exclude_nodes"),
        _IN_THE_INSTANCE,
    ),
    "shm_size_class": "The job has the shared memory of its node.",
    "tmp_storage": "The job has the /tmp of its node.",
    "logs_dir": "`jupyter jobs logs` gives the log.",
    "preflight_check": "`jupyter jobs doctor` checks a backend.",
    "forbid_s3": "internet=False cuts off S3 along with the rest.",
}


@dataclass(eq=False)
class _Submitted:
    job_name: str | None = field(default=None, init=False)

    def status(self) -> str:
        """Such as `Job status=Running`. Once the job has ended, its files are brought back."""
        return actions.job_status(self.job_name)

    def logs(self, tail: int = 0, verbose: bool = False) -> None:
        """Print the log and follow it to the job's end, or with `tail`, print its last lines."""
        actions.logs(self.job_name, None, tail, verbose)

    def kill(self) -> str:
        """Stop the job, and wait until it has. Its log and files are kept."""
        return actions.kill(self.job_name)


@dataclass(eq=False, repr=False)
class Job(_Submitted):
    """A training job. Nothing is checked or sent before `submit`."""

    Type: ClassVar = JobType

    script: Location
    base_image: str
    instance_type: str
    _: KW_ONLY
    region: str | None = None
    type: str = JobType.horovod
    job_desc: str | None = None
    n_workers: int = 1
    processes_per_worker: int | str = DEFAULT
    flags: Mapping[str, Any] | None = None
    env_variables: Mapping[str, Any] | None = None
    conda_env: str | None = None
    pytorch_use_env: bool = False
    elastic_min_workers: int | str = DEFAULT
    elastic_max_workers: int | str = DEFAULT
    elastic_max_restarts: int = 5
    spark_executor_memory: float | None = None
    stop_timer: int = 0
    internet: bool | None = True
    forbid_internet: bool = False
    max_retry: int | None = None
    checkpoints_dir: Location | None = None
    checkpoint_dir: Location | None = None  # ML Space has spelt it both ways
    health_params: JobHealthParams | Mapping[str, Any] | None = None
    detached: bool = True
    priority_class: str | None = None
    queue_name: str | None = None
    allocation_name: str | None = None
    include_nodes: Sequence[str] | None = None
    exclude_nodes: Sequence[str] | None = None
    shm_size_class: str | None = None
    tmp_storage: str | None = None
    logs_dir: Location | None = None
    preflight_check: bool | None = None
    forbid_s3: bool = False

    def submit(self) -> str:
        """Start a job, and set `job_name`. Each call starts another."""
        name = _new_name()
        client = Client()
        job = client._submit(self._draft(client, name))
        self.job_name = name
        if not self.detached:
            weakref.finalize(self, job.kill, wait=False)
        return f'Job "{name}" created.'

    @classmethod
    def restart(cls, job_name: str) -> str:
        """Stop that job, and start another with the same parameters."""
        name = _new_name()
        with actions.found(job_name) as job:
            service = job._client._service
            renamed = replace(service.spec(job.id), name=name)
            job._client._announce(service.restart(job.id, Restart(spec=renamed)))
        return f"Job {job_name} restarted at {name}."

    def _draft(self, client: Client, name: str) -> Draft:
        recovery = recovery_options(self.max_retry, self.stop_timer, self.health_params)
        where = placement(client, self.region, self.instance_type)
        grant = client._service.grant(PlacementQuery(where))
        traits = traits_of(client)[grant.backend]
        if traits.has_catalogue and grant.resources.gpus is None:
            raise InputError(
                f"{grant.backend} does not tell the size of {self.instance_type}, so the job's "
                f"processes cannot be counted. See `jupyter jobs doctor {grant.backend}`."
            )
        team = launching.team_options(self, grant.resources.gpus or 0)
        passed_on = self._backends_own(traits)
        places = Places(grant, self._checkpoints())
        command = launching.command(self, places, team)
        env = launching.variables(self, team)
        places.show(self.conda_env or "", *env.values())
        options: JobOptions = {
            "name": name,
            "desc": self.job_desc or os.fspath(self.script),
            "instance": where.instances,
            "backend": where.backend,
            "env": env,
            "mount": places.mounts,
            "no_internet": bool(self.forbid_internet or self.internet in (False, 0)),
        }
        image = Image.named(self.base_image)
        with image.options(client, traits, self.conda_env or None) as software:
            own = {**passed_on, **cast("dict[str, str]", software.get("option", {}))}
            return client._draft(
                command, {**options, **software, **recovery, **team, "option": own}
            )

    def _backends_own(self, traits: BackendTraits) -> dict[str, str]:
        options = {}
        for parameter in filter(partial(getattr, self), _WITHOUT_EFFECT):
            value, option = getattr(self, parameter), parameter.replace("_", "-")
            if option in traits.options:
                values = value if isinstance(value, list | tuple) else [value]
                options[option] = ",".join(plain(parameter, each) for each in values)
            else:
                warn(f"{parameter} has no effect here. {_WITHOUT_EFFECT[parameter]}")
        return options

    def _checkpoints(self) -> str | None:
        given = {
            plain("checkpoints_dir", each)
            for each in (self.checkpoints_dir, self.checkpoint_dir)
            if each
        }
        if len(given) > 1:
            raise InputError("checkpoints_dir and checkpoint_dir are one parameter. Give one.")
        return next(iter(given), None)


@dataclass(eq=False)
class ImageBuildJob(_Submitted):
    """Prepares `from_image` with packages on top. `submit` sets `new_image`, for `base_image`."""

    from_image: str
    requirements_file: Location
    _: KW_ONLY
    region: str | None = None
    new_image: str | None = field(default=None, init=False)

    def submit(self) -> str:
        file = plain("requirements_file", self.requirements_file)
        image = Image.named(self.from_image).with_requirements(file)
        client = Client()
        backend = backend_of(client, self.region)
        with image.options(client, traits_of(client)[backend]) as options:
            options |= {"backend": backend, "instance": smallest_of(client, backend)}
            self.job_name, self.new_image = client.build(**options).id, image.name
        return f'ImageBuildJob "{self.job_name}" created.'

    def logs(self, tail: int = 0, verbose: bool = True) -> None:
        """As for a `Job`. A build prints only the runner's lines, so those are shown."""
        super().logs(tail, verbose)


def _new_name() -> str:
    return f"{actions.PREFIX}{uuid.uuid4()}"
