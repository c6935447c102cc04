"""What a submission may hold."""

import json
import re

from .site import REGIONS, RefusalError

_TYPES = "binary binary_exp horovod pytorch pytorch2 torchrun pytorch_elastic nogpu"
_TEXTS = (
    "script base_image instance_type job_desc conda_env allocation_name queue_name checkpoint_dir "
    "logs_dir tmp_storage"
)
# A guess: all that is known is that some requests are blocked.
_SUSPECT = re.compile(r"\$\(|`|&&|\||\.\./")


def _of(kind):
    return lambda value: type(value) is kind


def _count(value):
    return type(value) is int and value > 0


_FIELDS = {
    **dict.fromkeys(_TEXTS.split(), _of(str)),
    **dict.fromkeys(("env_variables", "flags", "health_params"), _of(dict)),
    **dict.fromkeys(("include_nodes", "exclude_nodes"), _of(list)),
    **dict.fromkeys(("internet", "pytorch_use_env"), _of(bool)),
    **dict.fromkeys(("elastic_max_restarts", "stop_timer"), _of(int)),
    **dict.fromkeys(
        ("processes_per_worker", "elastic_min_workers", "elastic_max_workers"),
        lambda value: value == "default" or _count(value),
    ),
    "n_workers": _count,
    "max_retry": range(3, 101).__contains__,
    "region": REGIONS.__contains__,
    "type": _TYPES.split().__contains__,
    "priority_class": ("low", "medium", "high", "shared-low", "shared-medium").__contains__,
    "shm_size_class": ("small", "medium", "large").__contains__,
}
_DEFAULTS = {
    "region": "DGX2-MT",
    "type": "horovod",
    "n_workers": 1,
    "processes_per_worker": "default",
    "env_variables": {},
    "flags": {},
}


def checked(body):
    if _SUSPECT.search(json.dumps(body)):
        raise RefusalError(445, "<html><body><h1>Request blocked</h1></body></html>")
    for name in {"script", "base_image", "instance_type"} - body.keys():
        raise RefusalError.invalid("body", name, "Field required")
    for name, value in body.items():
        if name not in _FIELDS:
            raise RefusalError.invalid("body", name, "Extra inputs are not permitted")
        if not _FIELDS[name](value):
            raise RefusalError.invalid("body", name, "Input is not valid")
    return _DEFAULTS | body
