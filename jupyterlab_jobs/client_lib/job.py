"""ML Space's `Job` and `ImageBuildJob`."""

from __future__ import annotations

import os
import uuid
import weakref
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import partial
from typing import cast

from jupyterlab_jobs.actions.submit import Submitter
from jupyterlab_jobs.client_lib import actions
from jupyterlab_jobs.client_lib.command import job_command, job_variables, worker_options
from jupyterlab_jobs.client_lib.images import BaseImage
from jupyterlab_jobs.client_lib.parameters import JobParameters, recovery_options
from jupyterlab_jobs.client_lib.paths import JobPaths
from jupyterlab_jobs.client_lib.regions import (
    backend_of,
    backend_traits,
    placement,
    smallest_instance,
)
from jupyterlab_jobs.model.backends import BackendTraits
from jupyterlab_jobs.model.errors import InputError
from jupyterlab_jobs.model.spec import PlacementQuery, Restart
from jupyterlab_jobs.options.definitions import JobOptions, PathArg
from jupyterlab_jobs.options.value_types import as_text
from jupyterlab_jobs.python_api.client import Client, warn
from jupyterlab_jobs.python_api.client import Job as JobHandle
from jupyterlab_jobs.service_client import ServiceClient

_IN_THE_INSTANCE = "Set the backend's own equivalent in the instance's `options`."
# Parameters that have no effect unless the backend has an option of that name, with advice.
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
class _JobMethods:
    """The methods that a training job and an image build share."""

    job_name: str | None = field(default=None, init=False)

    def status(self) -> str:
        """Return text such as `Job status=Running`. An ended job's files are brought back."""
        return actions.job_status(self.job_name)

    def logs(self, tail: int = 0, verbose: bool = False) -> None:
        """Print the log and follow it to the job's end, or with `tail`, print its last lines."""
        actions.logs(self.job_name, None, tail, verbose)

    def kill(self) -> str:
        """Stop the job, and wait until it has. Its log and files are kept."""
        return actions.kill(self.job_name)


@dataclass(eq=False, repr=False)
class Job(JobParameters, _JobMethods):
    """A training job. Nothing is checked or sent before `submit`."""

    def submit(self) -> str:
        """Start a job, and set `job_name`. Each call starts another."""
        job = self._start(name := _new_name())
        self.job_name = name
        if not self.detached:
            weakref.finalize(self, job.kill, wait=False)
        return f'Job "{name}" created.'

    @classmethod
    def restart(cls, job_name: str) -> str:
        """Stop that job, and start another with the same parameters."""
        name = _new_name()
        job, submitter = actions.find_job(job_name), Submitter(ServiceClient(), warn)
        renamed = replace(submitter.service.spec(job.id), name=name)
        submitter.wait_until_submitted(submitter.restart(job.id, Restart(spec=renamed)))
        return f"Job {job_name} restarted at {name}."

    def _start(self, name: str) -> JobHandle:
        service = ServiceClient()
        recovery = recovery_options(self.max_retry, self.stop_timer, self.health_params)
        where = placement(service, self.region, self.instance_type)
        target = service.resolve_placement(PlacementQuery(where))
        traits = backend_traits(service)[target.backend]
        if traits.has_catalogue and target.resources.gpus is None:
            raise InputError(
                f"{target.backend} does not tell the size of {self.instance_type}, so the job's "
                f"processes cannot be counted. See `jupyter jobs doctor {target.backend}`."
            )
        workers = worker_options(self, target.resources.gpus or 0)
        backend_options = self._backend_options(traits)
        paths = JobPaths(target, self._checkpoints())
        command = job_command(self, paths, workers)
        env = job_variables(self, workers)
        paths.mount_shared(self.conda_env or "", *env.values())
        options: JobOptions = {
            "name": name,
            "desc": self.job_desc or os.fspath(self.script),
            "instance": where.instances,
            "backend": where.backend,
            "env": env,
            "mount": paths.mounts,
            "no_internet": bool(self.forbid_internet or self.internet in (False, 0)),
        }
        image = BaseImage.named(self.base_image)
        with image.options(service, traits, self.conda_env or None) as software:
            backend_options |= cast("dict[str, str]", software.get("option", {}))
            keywords = {**options, **software, **recovery, **workers, "option": backend_options}
            return Client().submit(command, **cast("JobOptions", keywords))

    def _backend_options(self, traits: BackendTraits) -> dict[str, str]:
        """Pass on the parameters that the backend has an option for, and warn of the others."""
        options = {}
        for parameter in filter(partial(getattr, self), _WITHOUT_EFFECT):
            value, option = getattr(self, parameter), parameter.replace("_", "-")
            if option in traits.options:
                values = value if isinstance(value, list | tuple) else [value]
                options[option] = ",".join(as_text(parameter, each) for each in values)
            else:
                warn(f"{parameter} has no effect here. {_WITHOUT_EFFECT[parameter]}")
        return options

    def _checkpoints(self) -> str | None:
        spellings = filter(None, (self.checkpoints_dir, self.checkpoint_dir))
        given = {as_text("checkpoints_dir", each) for each in spellings}
        if len(given) > 1:
            raise InputError("checkpoints_dir and checkpoint_dir are one parameter. Give one.")
        return next(iter(given), None)


@dataclass(eq=False)
class ImageBuildJob(_JobMethods):
    """Prepares `from_image` with packages on top. `submit` sets `new_image`, for `base_image`."""

    from_image: str
    requirements_file: PathArg
    _: KW_ONLY
    region: str | None = None
    new_image: str | None = field(default=None, init=False)

    def submit(self) -> str:
        file = as_text("requirements_file", self.requirements_file)
        image = BaseImage.named(self.from_image).with_requirements(file)
        service = ServiceClient()
        backend = backend_of(service, self.region)
        with image.options(service, backend_traits(service)[backend]) as options:
            options |= {"backend": backend, "instance": smallest_instance(service, backend)}
            self.job_name, self.new_image = Client().build(**options).id, image.name
        return f'ImageBuildJob "{self.job_name}" created.'

    def logs(self, tail: int = 0, verbose: bool = True) -> None:
        """Print the log. It is verbose by default, since a build has only the runner's lines."""
        super().logs(tail, verbose)


def _new_name() -> str:
    return f"{actions.PREFIX}{uuid.uuid4()}"
