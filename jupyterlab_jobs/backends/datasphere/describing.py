"""A job in DataSphere's terms."""

from __future__ import annotations

import json
import math
from dataclasses import dataclass, replace
from pathlib import Path
from signal import SIGTERM

from packaging.version import Version

from jupyterlab_jobs.backends.datasphere import brief as files
from jupyterlab_jobs.backends.datasphere import parcels
from jupyterlab_jobs.backends.datasphere.brief import Brief
from jupyterlab_jobs.backends.datasphere.machines import GIB, machine_for
from jupyterlab_jobs.backends.datasphere.options import RESOURCE_ID, TYPE, Attached
from jupyterlab_jobs.backends.datasphere.parcels import Parcel
from jupyterlab_jobs.backends.datasphere.protos import calls, jobs
from jupyterlab_jobs.backends.datasphere.settings import DataSphereSettings
from jupyterlab_jobs.backends.remote.base import Cargo
from jupyterlab_jobs.backends.remote.frames import SAVING_SECONDS
from jupyterlab_jobs.backends.remote.wire import Order
from jupyterlab_jobs.blobs import BlobStore
from jupyterlab_jobs.environments.choice import choose_environment
from jupyterlab_jobs.model.errors import InputError
from jupyterlab_jobs.model.job import Instance, Job
from jupyterlab_jobs.model.software import minor_version
from jupyterlab_jobs.model.spec import PROJECT_DISK, PROJECT_HOME, JobSpec

_USUAL_PYTHON = "3.10"  # The default image has it, so it starts soonest.
# The shares of DataSphere's limits that leave room for a job's last frames.
_OF_THE_LOG, _OF_THE_RESULTS = 0.7, 0.95


@dataclass(frozen=True)
class Shipment:
    request: calls.CreateProjectJobRequest  # with no name yet
    parcels: list[Parcel]


def instances_of(job: Job) -> dict[str, Instance]:
    """By DataSphere's names for them, in order of preference."""
    found: dict[str, Instance] = {}
    for each in (Instance.of(job), *job.fallbacks):
        kind, size = machine_for(each.name, each.resources, each.options.get(TYPE))
        found.setdefault(kind, replace(each, name=each.name or kind, **vars(size)))
    return found


def shipment(
    job: Job,
    spec: JobSpec,
    cargo: Cargo,
    settings: DataSphereSettings,
    store: BlobStore,
    checkpoints: Path,
) -> Shipment:
    """The same job gives the same bytes, so an upload that was cut can go on."""
    instances = instances_of(job)
    attached, *others = (
        Attached.read(settings.options | each.options, settings.name) for each in instances.values()
    )
    if any(other != attached for other in others):
        raise InputError("Its instances attach different data or images. List only like ones.")
    carried = checkpoints.stat().st_size if checkpoints.exists() else 0
    parcels.check_sizes(sum(cargo.sizes.values()), carried)
    packs, contents = parcels.packed(store, cargo.sizes)
    variables = {name: name for name in (*attached.datasets, *attached.s3_mounts)}
    variables |= {PROJECT_DISK: PROJECT_HOME} if attached.project_disk else {}
    # The relay finds out which of them it is on.
    least = min(instances.values(), key=lambda each: (each.gpus or 0, each.memory or 0))
    launch = replace(cargo.launch, cpus=None, memory=least.memory, gpus=least.gpus)
    record = Job(job.id, job.name, job.kind, job.backend, job.folder, job.created_at)
    order = Order(record, spec, cargo.private, launch)
    rooms = (int(settings.log_limit * _OF_THE_LOG), int(settings.results_limit * _OF_THE_RESULTS))
    brief = Brief(order, settings.setup, contents, list(variables), *rooms)
    inputs = parcels.own_parcels(brief, settings.python, checkpoints)
    inputs += packs
    parameters = jobs.JobParameters(
        cmd=" ".join(["sh", files.START, *(f"${{{name}}}" for name in variables.values())]),
        input_files=map(_file, inputs),
        output_files=[jobs.FileDesc(path=name) for name in files.OUTPUTS],
        dataset_ids=attached.datasets,
        s3_mount_ids=attached.s3_mounts,
        attach_project_disk=attached.project_disk,
        env=_environment(spec, settings, attached),
        cloud_instance_types=[jobs.CloudInstanceType(name=kind) for kind in instances],
    )
    if disk := max(each.disk or 0 for each in instances.values()):
        parameters.extended_working_storage.type = jobs.ExtendedWorkingStorage.SSD
        parameters.extended_working_storage.size_gb = disk // GIB
    stopping = parameters.graceful_shutdown_parameters
    stopping.signal = SIGTERM
    stopping.timeout.FromSeconds(math.ceil(spec.grace) + SAVING_SECONDS)
    request = calls.CreateProjectJobRequest(
        project_id=settings.project,
        job_parameters=parameters,
        config=f"cmd: {json.dumps(parameters.cmd)}\n",
        desc=f"Job {job.id} of jupyterlab-jobs. For its output, run: jupyter jobs logs {job.id}",
    )
    request.data_ttl.FromSeconds(int(settings.keep))
    return Shipment(request, inputs)


def _file(parcel: Parcel) -> jobs.File:
    return jobs.File(
        desc=jobs.FileDesc(path=parcel.name),
        sha256=parcel.sha256,
        size_bytes=parcel.size,
        compression_type=jobs.NONE,
    )


def _environment(
    spec: JobSpec, settings: DataSphereSettings, attached: Attached
) -> jobs.Environment:
    """DataSphere gives the system and the interpreter. The runner installs the pinned packages."""
    choice, env = (
        choose_environment(spec.software, settings.site, is_remote=True),
        jobs.Environment(),
    )
    if not choice.image:
        # The relay needs this one or a newer. For an older, the runner turns to uv.
        versions = (_USUAL_PYTHON, minor_version(choice.version or _USUAL_PYTHON))
        env.python_env.python_version = max(versions, key=Version)
    image = (choice.image or attached.base_image or "").removeprefix("docker://")
    if RESOURCE_ID.fullmatch(image) or image.startswith("system-"):
        env.docker_image_resource_id = image
    elif image.startswith(("/", "~")) or image.endswith(".sif") or "://" in image:
        raise InputError(f"DataSphere runs images of a registry or of the project, not {image}.")
    elif image:
        env.docker_image_spec.image_url = image
        env.docker_image_spec.username = attached.registry_user or ""
        if attached.registry_secret:
            env.docker_image_spec.password_ds_secret_name = attached.registry_secret
    return env
