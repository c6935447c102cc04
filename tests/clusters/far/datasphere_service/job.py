"""A job from its creation to its end: its status, its log and its operation."""

import threading

import grpc
from yandex.cloud.datasphere.v2.jobs import jobs_pb2 as jobs
from yandex.cloud.datasphere.v2.jobs import project_job_service_pb2 as calls
from yandex.cloud.operation.operation_pb2 import Operation

from .cloud import new_id
from .machine import Machine, SetupError

ENDED = (jobs.SUCCESS, jobs.ERROR, jobs.CANCELLED)
_LOG_FILES = {calls.OUT: "stdout.txt", calls.ERR: "stderr.txt"}


class Job:
    def __init__(self, cloud, request):
        self.cloud = cloud
        self.record = jobs.Job(
            id=new_id(),
            name=request.name,
            desc=request.desc,
            config=request.config,
            project_id=request.project_id,
            job_parameters=request.job_parameters,
            status=jobs.CREATING,
        )
        self.record.created_at.GetCurrentTime()
        expires_at = self.record.created_at.seconds + request.data_ttl.seconds
        self.record.data_expires_at.FromSeconds(expires_at)
        self.log, self.uploaded, self.runs = [], [], 0
        self.operation_id = None
        self._logged = dict.fromkeys(_LOG_FILES, 0)
        self._machine = self._thread = self._error = None
        self._code, self._is_cancelled = 0, False

    @property
    def has_ended(self):
        return self.record.status in ENDED

    def execute(self):
        with self.cloud.changed:
            if not self.operation_id:
                self.operation_id, self.record.status = new_id(), jobs.PREPARING
                self.cloud.operations[self.operation_id] = self.operation
                self._thread = threading.Thread(target=self._run)
                self._thread.start()
        return self.operation()

    def join(self):
        if self._thread:
            self._thread.join()

    def cancel(self, graceful):
        with self.cloud.changed:
            if self.has_ended:
                return
            self._is_cancelled = True
            self._set(jobs.CANCELLING if self._thread else jobs.CANCELLED)
            parameters = self.record.job_parameters
            graceful = graceful and parameters.HasField("graceful_shutdown_parameters")
            if self._machine:
                self._machine.stop(parameters.graceful_shutdown_parameters if graceful else None)

    def crash(self):
        self._error = (grpc.StatusCode.ABORTED, "The VM was lost")
        self._machine.stop(None)

    def clear_data(self):
        self.record.data_cleared, self.log = True, []

    def operation(self):
        operation = Operation(id=self.operation_id, done=self.has_ended)
        summary = jobs.JobMetadata(id=self.record.id, status=self.record.status)
        operation.metadata.Pack(calls.ExecuteProjectJobMetadata(job=self.record, metadata=summary))
        if operation.done and self._error:
            operation.error.code, operation.error.message = self._error[0].value[0], self._error[1]
        elif operation.done:
            response = calls.ExecuteProjectJobResponse(
                output_files=[self.cloud.signed("GET", file) for file in self.record.output_files],
                output_files_errors=self.record.file_errors,
                result=jobs.JobResult(return_code=self._code),
            )
            operation.response.Pack(response)
        return operation

    def say(self, content, **source):
        with self.cloud.changed:
            if stream := source.get("standard_stream"):
                content = content[: self.cloud.quirks.log_limit - self._logged[stream]]
                self._logged[stream] += len(content)
            if content:
                self.log.append(message := calls.LogMessage(content=content, **source))
                message.created_at.GetCurrentTime()
                self.cloud.changed.notify_all()

    def _set(self, status):
        with self.cloud.changed:
            if not self._is_cancelled or status in (jobs.CANCELLING, *ENDED):
                self.record.status = status
            self.cloud.changed.notify_all()

    def _run(self):
        quirks = self.cloud.quirks
        if kind := self._await_machine():
            try:
                self._run_on(Machine(self, kind))
            except SetupError as error:
                self._error = (grpc.StatusCode.INVALID_ARGUMENT, str(error))
        for stream, name in _LOG_FILES.items():
            text = b"".join(each.content for each in self.log if each.standard_stream == stream)
            self.record.log_files.append(self.cloud.keep(jobs.FileDesc(path=name), text))
        if self._is_cancelled and quirks.failure_is_error:
            self._error = (grpc.StatusCode.CANCELLED, "The job was cancelled")
        elif self._code and quirks.failure_is_error and not self._error:
            self._error = (grpc.StatusCode.ABORTED, f"The program returned {self._code}")
        self.record.status_details = self._error[1] if self._error else ""
        self.record.finished_at.GetCurrentTime()
        failed = jobs.ERROR if self._error or self._code else jobs.SUCCESS
        self._set(jobs.CANCELLED if self._is_cancelled else failed)

    def _await_machine(self):
        """A type that is in use is waited for. With none of any type, the operation fails."""
        cloud = self.cloud
        wanted = [each.name for each in self.record.job_parameters.cloud_instance_types]
        with cloud.changed:
            while not self._is_cancelled:
                if not any(map(cloud.quirks.machines.get, wanted)):
                    self._error = (grpc.StatusCode.INTERNAL, "Internal error")
                    return None
                live = [job.record for job in cloud.jobs.values() if not job.has_ended]
                taken = [record.actual_cloud_instance_type.name for record in live]
                for kind in wanted:
                    if taken.count(kind) < cloud.quirks.machines.get(kind, 0):
                        self.record.actual_cloud_instance_type.name = kind
                        return kind
                cloud.changed.wait()
        return None

    def _run_on(self, machine):
        with machine:
            self.say(b"The environment is ready.\n", file_path=".system.log")
            with self.cloud.changed:
                if self._is_cancelled:
                    return
                self._machine, self.runs = machine, self.runs + 1
                machine.start()
                self.record.started_at.GetCurrentTime()
                self._set(jobs.EXECUTING)
            self.say(b"cpu\tmemory\n", file_path=".docker_stats.tsv")
            self._code = machine.wait()
            self._set(jobs.UPLOADING_OUTPUT)
            is_dropped = self._is_cancelled and not self.cloud.quirks.collects_when_cancelled
            if not (self._error or is_dropped):
                self._collect(machine)

    def _collect(self, machine):
        room, errors = self.cloud.quirks.results_limit, jobs.FileUploadError
        for desc in self.record.job_parameters.output_files:
            data, compression = machine.output(desc)
            if data is None:
                self.record.file_errors.add(output_file_desc=desc, type=errors.NOT_FOUND)
            elif len(data) > room:
                why = {"type": errors.UPLOAD_FAILED, "description": "Results are too large"}
                self.record.file_errors.add(output_file_desc=desc, **why)
            else:
                room -= len(data)
                self.record.output_files.append(self.cloud.keep(desc, data, compression))
