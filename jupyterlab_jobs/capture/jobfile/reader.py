"""A job file, in DataSphere's format with our options as further keys, to a job."""

from __future__ import annotations

import copy
import re
import signal
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from jupyterlab_jobs.blobs import BlobStore
from jupyterlab_jobs.capture.analysis.source import Source
from jupyterlab_jobs.capture.draft import Draft, without_secrets
from jupyterlab_jobs.capture.jobfile import schema as keys
from jupyterlab_jobs.capture.jobfile.attachments import Data, Held, Image
from jupyterlab_jobs.capture.jobfile.env import Python, read_env
from jupyterlab_jobs.capture.jobfile.options import Gathered, existing, from_here, section
from jupyterlab_jobs.capture.jobfile.template import command_of, script_of
from jupyterlab_jobs.capture.work.command import Beyond, capture_command
from jupyterlab_jobs.config.yaml_file import YamlValue, read_yaml
from jupyterlab_jobs.environments.install.installer import names_asked_for
from jupyterlab_jobs.model.errors import InputError
from jupyterlab_jobs.model.job import ResolvedPlacement
from jupyterlab_jobs.model.settings import one_of
from jupyterlab_jobs.model.software import PackageIndex, Role, Software
from jupyterlab_jobs.model.spec import PROJECT_DISK, PROJECT_HOME, STOP_SIGNALS, Template
from jupyterlab_jobs.model.text.units import format_list, parse_duration
from jupyterlab_jobs.options.definitions import Options

_REFUSED = {
    "output-datasets": "DataSphere no longer makes datasets. List a folder with the same "
    "variable under `outputs`, or upload it with `output: PATH/=s3://BUCKET/KEY`.",
    "spark": "Spark connectors are not supported. Start Spark's client from `cmd`, "
    "or run Spark on the job's own workers with `launcher: spark`.",
}


@dataclass(frozen=True)
class JobFile:
    options: Options
    template: Template
    python: Python
    stopping: dict[str, Any]  # fields of the spec
    results: list[str]
    gathered: Gathered
    data: list[Data]
    configured_data: Mapping[str, str]
    image: Image | None


def read_job_file(
    path: Path, data: Mapping[str, str], overrides: Mapping[str, Any] | None = None
) -> JobFile:
    """`data` is the configuration's. `overrides` are fields of `Options`, which win."""
    if not (document := read_yaml(path)):
        raise InputError(f"{path} is empty. A job file needs at least `cmd: COMMAND`.")
    top = section(document, {"properties": [*keys.JOB_FILE["properties"], *_REFUSED]})
    for key, remedy in _REFUSED.items():
        if key in top and top[key].items():
            raise top[key].error(f"`{key}` cannot be honoured. {remedy}")
    if "cmd" not in top:
        raise document.error("The key `cmd` is required: the command to run.")
    gathered = Gathered(overrides or {})
    _read_options(top, gathered)
    python, image = read_env(top["env"], gathered) if "env" in top else (Python(), None)
    variables = _Variables(top, gathered)
    template = replace(
        variables.template, local_paths=python.local_paths, root_paths=python.root_paths
    )
    top["cmd"].parsed(lambda _: script_of(template))
    stopping = _stopping(top["graceful-shutdown"]) if "graceful-shutdown" in top else {}
    options = gathered.options()
    # With its folder, since a schedule is known by its name.
    inner = path.with_suffix("")
    options = replace(
        options, name=options.name or (inner.name if path.is_absolute() else str(inner))
    )
    held = (variables.data, data, image)
    return JobFile(options, template, python, stopping, variables.results, gathered, *held)


def capture_job_file(file: JobFile, grant: ResolvedPlacement, store: BlobStore) -> Draft:
    python, gathered = file.python, copy.deepcopy(file.gathered)
    held, paths = Held(grant, file.configured_data, gathered), dict[str, str]()
    for data in file.data:
        paths |= dict.fromkeys(data.variables, held.path_of(data))
    template = replace(file.template, data=paths)
    options = replace(gathered.options(), name=file.options.name)
    if file.image and held.takes_as_base(file.image):
        options = replace(options, image=None)
    code = Source(strings={*python.root_paths, *python.local_paths})
    code.imports = {Path(path).name.removesuffix(".py") for path in python.local_paths}
    folders = [Path(folder).resolve() for folder in template.import_folders]
    beyond = Beyond("by `env.python`", code, folders=folders, results=file.results)
    with gathered.placing_errors():
        draft = capture_command(["sh", "-c", script_of(template)], options, grant, store, beyond)
    software = draft.spec.software
    software = replace(software, index=software.index.plus(python.index))
    if python.lists_packages:
        if grant.is_remote or software.has_base_environment:
            draft.files.notices += _unlisted(software)
        software = replace(software, packages=[])
    draft.files.notices[:0] = gathered.notices
    if python.index != PackageIndex() and not software.is_pinned:
        draft.files.notices.append("`env.python.pip` has no effect here: nothing is installed.")
    spec = replace(
        draft.spec,
        command=command_of(template),
        template=template,
        software=software,
        attached=held.attached,
        **file.stopping,
    )
    draft.spec = without_secrets(spec, draft.environment, store)
    return draft


def _unlisted(software: Software) -> list[str]:
    used = {package.name for package in software.packages if package.role is Role.USED}
    if not (names := sorted(used - names_asked_for(software))):
        return []
    return [f"The code uses {format_list(names, 5)}, which `requirements-file` does not name."]


def _read_options(top: dict[str, YamlValue], gathered: Gathered) -> None:
    for key, place in top.items():
        if key in keys.OPTION_KEYS:
            gathered.read(key, place)
    older, newer = top.get("cloud-instance-type"), top.get("cloud-instance-types")
    if older and newer:
        gathered.notice(older, "`cloud-instance-type` is not used: `cloud-instance-types` wins.")
    if instances := newer or older:
        gathered.read("instance", instances)
    if whole := top.get("working-storage"):  # Once it was a list of its keys.
        storage = {k: v for item in whole.items() for k, v in section(item, keys.STORAGE).items()}
        if "type" in storage:
            storage["type"].parsed(lambda text: one_of("SSD")(text.upper()))
        if not (size := storage.get("size")):
            raise whole.error("`working-storage` needs a `size`, such as 100GB.")
        gathered.read("disk", size, size.text() + "B" * size.text().isdecimal())


def _stopping(place: YamlValue) -> dict[str, Any]:
    def signal_named(text: str) -> str:
        by_number = {str(signal.Signals[name].value): name for name in STOP_SIGNALS}
        return one_of(*STOP_SIGNALS)(by_number.get(text, f"SIG{text.upper().removeprefix('SIG')}"))

    given = section(place, keys.SHUTDOWN)
    fields = {"signal": ("stop_signal", signal_named), "timeout": ("grace", parse_duration)}
    return {fields[key][0]: value.parsed(fields[key][1]) for key, value in given.items()}


class _Variables:
    """The keys that give values to `cmd`, and the files and data that those stand for."""

    def __init__(self, top: dict[str, YamlValue], gathered: Gathered) -> None:
        self._top = top
        self.data: list[Data] = []
        self._taken: set[str] = set()
        self.template = template = Template(top["cmd"].text())
        self.results: list[str] = []
        for name, value in top["args"].mapping().items() if "args" in top else ():
            self._bind(template.args, name, value.verbatim(), value)
        for text, variable, place in self._entries("inputs"):
            gathered.read("input", place, path := _at(place, text, must_exist=True))
            self._bind(template.inputs, variable, path, place)
        for text, variable, place in self._entries("outputs"):
            gathered.read("output", place, path := _at(place, text, must_exist=False))
            self._bind(template.outputs, variable, path, place)
            self.results.append(path)
        for key in ("datasets", "s3-mounts"):
            for name, variable, place in self._entries(key):
                variables = list(dict.fromkeys(filter(None, (name, variable))))
                for each in variables:
                    self._bind(template.data, each, "", place)
                self._name_data(Data(key, name, variables, place))
        for place in top["flags"].items() if "flags" in top else ():
            place.parsed(one_of("attach-project-disk"))
            self._name_data(Data("flags", PROJECT_DISK, [PROJECT_HOME], place))

    def _entries(self, key: str) -> Iterator[tuple[str, str | None, YamlValue]]:
        for item in self._top[key].items() if key in self._top else ():
            if not item.is_mapping:
                yield item.text(), None, item
                continue
            for text, value in item.mapping().items():
                if text == "var":
                    raise value.error("Indent `var` under its path, or write `PATH: VAR`.")
                variable = section(value, keys.VARIABLE).get("var") if value.is_mapping else value
                yield text, variable.text() if variable and not variable.is_blank else None, value

    def _bind(self, values: dict[str, str], name: str | None, value: str, place: YamlValue) -> None:
        if name is None:
            return
        if not re.fullmatch(r"[\w.-]+", name) or name == PROJECT_HOME:
            raise place.error(
                f"{name!r} cannot name a variable. Use letters, digits, - and _, as in DATA."
            )
        if name in self._taken:
            raise place.error(f"The variable {name} is given twice. Rename one.")
        self._taken.add(name)
        values[name] = value

    def _name_data(self, data: Data) -> None:
        self.data.append(data)
        self.template.data.update(dict.fromkeys(data.variables, data.link))


def _at(place: YamlValue, path: str, *, must_exist: bool) -> str:
    if "://" in path:
        raise place.error(f"{path} is no path. For S3, use the key `input` or `output`.")
    try:
        return existing(path) if must_exist else from_here(path, Path.cwd())
    except InputError as error:
        raise place.error(f"The input {error}") from None
