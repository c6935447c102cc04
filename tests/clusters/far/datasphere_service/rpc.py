"""The gRPC services, on Yandex's own generated stubs."""

import inspect
import re
import secrets
import time
from functools import wraps

import jwt
from google.protobuf.empty_pb2 import Empty
from grpc import StatusCode as Code
from yandex.cloud.datasphere.v2 import project_pb2, project_service_pb2_grpc
from yandex.cloud.datasphere.v2.jobs import jobs_pb2 as jobs
from yandex.cloud.datasphere.v2.jobs import project_job_service_pb2 as calls
from yandex.cloud.datasphere.v2.jobs import project_job_service_pb2_grpc
from yandex.cloud.iam.v1 import iam_token_service_pb2, iam_token_service_pb2_grpc
from yandex.cloud.operation import operation_service_pb2_grpc
from yandex.cloud.operation.operation_pb2 import Operation

from .cloud import new_id
from .job import Job
from .machine import BUCKETS, DATASETS, VARIABLE

# ruff: noqa: N802 - the methods' names are the service's

TYPES = "c1.4 c1.8 c1.32 g1.1 g1.2 g1.4 g2.1 g2.2 g2.4 gt4.1 gt4i.1 g2.mig"
ON_REQUEST = "c1.80 g2.8"
_OFFSET_UNIT = 7  # A client must take offsets as they come.


def add_services(server, cloud):
    project_job_service_pb2_grpc.add_ProjectJobServiceServicer_to_server(Jobs(cloud), server)
    project_service_pb2_grpc.add_ProjectServiceServicer_to_server(Projects(cloud), server)
    operation_service_pb2_grpc.add_OperationServiceServicer_to_server(Operations(cloud), server)
    iam_token_service_pb2_grpc.add_IamTokenServiceServicer_to_server(Tokens(cloud), server)


def call(method):
    """Counts a call as CLASS.METHOD, checks its token, and gives it any fault that is due."""

    @wraps(method)
    def guarded(self, request, context):
        fault, is_after = self.cloud.called(method.__qualname__)
        token = dict(context.invocation_metadata()).get("authorization", "").removeprefix("Bearer ")
        if not isinstance(self, Tokens) and token not in self.cloud.quirks.tokens:
            context.abort(Code.UNAUTHENTICATED, f"The token {token} has expired")
        if fault and not is_after:
            context.abort(Code[fault], "A fault that the test asked for")
        if inspect.isgeneratorfunction(method):
            return method(self, request, context)
        with self.cloud.changed:
            reply = method(self, request, context)
        if fault:
            context.abort(Code[fault], "The answer was lost")
        return reply

    return guarded


class Service:
    def __init__(self, cloud):
        self.cloud = cloud

    def check_project(self, project_id, context):
        if project_id != self.cloud.site["project"]:
            context.abort(Code.NOT_FOUND, f"Project {project_id} not found")


class Projects(Service, project_service_pb2_grpc.ProjectServiceServicer):
    @call
    def Get(self, request, context):
        self.check_project(request.project_id, context)
        return project_pb2.Project(id=request.project_id, name="study", community_id="community")


class Operations(Service, operation_service_pb2_grpc.OperationServiceServicer):
    @call
    def Get(self, request, context):
        if request.operation_id not in self.cloud.operations:
            context.abort(Code.NOT_FOUND, "Operation not found")
        return self.cloud.operations[request.operation_id]()


class Tokens(Service, iam_token_service_pb2_grpc.IamTokenServiceServicer):
    @call
    def Create(self, request, context):
        quirks = self.cloud.quirks
        try:
            key = quirks.keys[jwt.get_unverified_header(request.jwt)["kid"]]
            audience = "https://iam.api.cloud.yandex.net/iam/v1/tokens"
            needs = {"require": ["iss", "iat", "exp"]}
            jwt.decode(request.jwt, key, ["PS256"], audience=audience, options=needs)
        except (KeyError, jwt.PyJWTError):
            context.abort(Code.UNAUTHENTICATED, "The key is not known")
        quirks.tokens.append(token := f"t1.{secrets.token_urlsafe(32)}")
        reply = iam_token_service_pb2.CreateIamTokenResponse(iam_token=token)
        reply.expires_at.FromSeconds(int(time.time()) + quirks.token_seconds)
        return reply


class Jobs(Service, project_job_service_pb2_grpc.ProjectJobServiceServicer):
    @call
    def Create(self, request, context):
        cloud, parameters = self.cloud, request.job_parameters
        self.check_project(request.project_id, context)
        if request.name and any(job.record.name == request.name for job in cloud.jobs.values()):
            context.abort(Code.ALREADY_EXISTS, "A job of the project has this name")
        if refusal := next(self._refusals(parameters), None):
            context.abort(*refusal)
        job = Job(cloud, request)
        cloud.jobs[job.record.id] = job
        response = calls.CreateProjectJobResponse(job_id=job.record.id)
        for file in _inputs(parameters):
            if not cloud.path(file.sha256).exists():
                response.upload_files.append(cloud.signed("PUT", file))
                job.uploaded.append(file.desc.path)
            elif cloud.quirks.lists_cached_inputs:
                response.upload_files.add(file=file)
        done = Operation(id=new_id(), done=True)
        done.response.Pack(response)
        cloud.operations[done.id] = lambda: done
        return Operation(id=done.id)

    @call
    def Execute(self, request, context):
        job = self._job(request, context)
        inputs = _inputs(job.record.job_parameters)
        if not all(self.cloud.path(file.sha256).exists() for file in inputs):
            context.abort(Code.FAILED_PRECONDITION, "Not all inputs were uploaded")
        if job.has_ended and not job.operation_id:
            context.abort(Code.FAILED_PRECONDITION, "The job was cancelled")
        return job.execute()

    @call
    def Get(self, request, context):
        (copy := jobs.Job()).CopyFrom(self._job(request, context).record)
        return copy

    @call
    def List(self, request, context):
        self.check_project(request.project_id, context)
        start, records = int(request.page_token or 0), [j.record for j in self.cloud.jobs.values()]
        end = start + min(request.page_size or 50, self.cloud.quirks.page_size)
        more = str(end) if records[end:] else ""
        return calls.ListProjectJobResponse(jobs=records[start:end], next_page_token=more)

    @call
    def Cancel(self, request, context):
        job = self._job(request, context)
        if job.has_ended:
            context.abort(Code.FAILED_PRECONDITION, "The job has ended")
        if not self.cloud.spend("ignored_cancels"):
            job.cancel(request.graceful)
        return Empty()

    @call
    def Delete(self, request, context):
        job = self._job(request, context)
        if job.operation_id and not job.has_ended:
            context.abort(Code.FAILED_PRECONDITION, "The job is running")
        del self.cloud.jobs[request.job_id]
        return Operation(id=new_id(), done=True)

    @call
    def DeleteData(self, request, context):
        self._job(request, context).clear_data()
        return Operation(id=new_id(), done=True)

    @call
    def DownloadJobFiles(self, request, context):
        record = self._job(request, context).record
        known = [] if record.data_cleared else [*record.output_files, *record.log_files]
        if not request.files or not all(file in known for file in request.files):
            context.abort(Code.INVALID_ARGUMENT, "The job has no such files")
        signed = [self.cloud.signed("GET", file) for file in request.files]
        return calls.DownloadProjectJobFilesResponse(download_files=signed)

    @call
    def ReadLogs(self, request, context):
        job, quirks, replies = self._job(request, context), self.cloud.quirks, 0
        is_from_now = request.offset < 0 or not (quirks.replays_logs or request.offset)
        at = len(job.log) if is_from_now else request.offset // _OFFSET_UNIT
        while context.is_active() and not (job.has_ended and at >= len(job.log)):
            with self.cloud.changed:
                if not (batch := job.log[at : at + 3]):
                    self.cloud.changed.wait(0 if job.has_ended else 1)
                    continue
            at, replies = at + len(batch), replies + 1
            yield calls.ReadProjectJobLogsResponse(logs=batch, offset=at * _OFFSET_UNIT)
            if replies == quirks.stream_replies:
                if quirks.stream_breaks:
                    context.abort(Code.UNAVAILABLE, "The stream was reset")
                return

    def _job(self, request, context):
        if request.job_id not in self.cloud.jobs:
            context.abort(Code.NOT_FOUND, f"Job {request.job_id} not found")
        return self.cloud.jobs[request.job_id]

    def _refusals(self, parameters):
        kinds = [each.name for each in parameters.cloud_instance_types]
        sizes = [file.size_bytes for file in _inputs(parameters)]
        mounts = {DATASETS: parameters.dataset_ids, BUCKETS: parameters.s3_mount_ids}
        descs = [*(file.desc for file in parameters.input_files), *parameters.output_files]
        names = {*(d.var for d in descs), *(each.name for each in parameters.arguments)}
        names.update(*mounts.values(), ["DS_PROJECT_HOME"] * parameters.attach_project_disk)
        lists = (parameters.input_files, parameters.output_files, *mounts.values())
        paths = [desc.path for desc in descs if not desc.var]
        version = parameters.env.python_env.python_version
        wrong = {
            "cmd and an instance type are required": not (parameters.cmd and kinds),
            "Unknown instance type": set(kinds) - {*TYPES.split(), *ON_REQUEST.split()},
            "Inputs are too large": max(sizes, default=0) > 5 << 30 or sum(sizes) > 10 << 30,
            "A list has over 100 entries": max(map(len, lists)) > 100,
            "Unknown variable in cmd": set(VARIABLE.findall(parameters.cmd)) - names,
            "A path must be relative": any(re.match(r"/|.*\.\.", path) for path in paths),
            "Working storage is too small": 0 < parameters.extended_working_storage.size_gb < 100,
            "Python's version is 3.N": version and not re.fullmatch(r"3\.\d+", version),
        }
        yield from ((Code.INVALID_ARGUMENT, why) for why, is_so in wrong.items() if is_so)
        if set(kinds) & set(ON_REQUEST.split()):
            yield Code.PERMISSION_DENIED, "The instance type is not allowed in the community"
        absent = [i for folder, ids in mounts.items() for i in ids if not (folder / i).exists()]
        absent += {parameters.env.docker_image_resource_id} - {"", *self.cloud.site["images"]}
        yield from ((Code.NOT_FOUND, f"Resource {name} not found") for name in absent)


def _inputs(parameters):
    return [*parameters.input_files, *parameters.env.python_env.local_modules]
