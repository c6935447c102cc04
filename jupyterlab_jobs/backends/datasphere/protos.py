"""Yandex Cloud's generated stubs. Its `SDK` class is not used: it asks the metadata address."""

from __future__ import annotations

from jupyterlab_jobs.model.errors import InputError

try:
    import grpc
    from yandex.cloud.datasphere.v2 import project_service_pb2 as projects
    from yandex.cloud.datasphere.v2.jobs import jobs_pb2 as jobs
    from yandex.cloud.datasphere.v2.jobs import project_job_service_pb2 as calls
    from yandex.cloud.datasphere.v2.jobs.project_job_service_pb2_grpc import ProjectJobServiceStub
    from yandex.cloud.datasphere.v2.project_service_pb2_grpc import ProjectServiceStub
    from yandex.cloud.iam.v1 import iam_token_service_pb2 as iam
    from yandex.cloud.iam.v1.iam_token_service_pb2_grpc import IamTokenServiceStub
    from yandex.cloud.operation import operation_service_pb2 as operations
    from yandex.cloud.operation.operation_pb2 import Operation
    from yandex.cloud.operation.operation_service_pb2_grpc import OperationServiceStub
except (ImportError, RuntimeError) as error:  # The stubs raise the second for an old grpcio.
    raise InputError(f"{error}. Run: pip install 'jupyterlab-jobs[datasphere]'") from None

__all__ = [
    "IamTokenServiceStub",
    "Operation",
    "OperationServiceStub",
    "ProjectJobServiceStub",
    "ProjectServiceStub",
    "calls",
    "grpc",
    "iam",
    "jobs",
    "operations",
    "projects",
]
