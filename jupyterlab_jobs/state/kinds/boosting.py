"""The datasets of LightGBM and XGBoost, which live in C and are pickled in the library's format."""

from __future__ import annotations

import contextlib
import io
import pickle
import sys
import tempfile
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from jupyterlab_jobs.state.kinds.context import (
    CannotTravelError,
    ReduceContext,
    Reduced,
    with_state,
)

_DATASET_FIELDS = ("label", "weight", "init_score", "position")
_MATRIX_FIELDS = (
    *("label", "weight", "base_margin", "feature_weights"),
    *("label_lower_bound", "label_upper_bound"),
)
# Parameters that describe the original file, or that are saved with the bins.
_FILE_PARAMETERS = ("categorical", "cat_", "header", "label", "weight", "group", "query", "ignore")


def reduce_dataset(dataset: Any, context: ReduceContext) -> Reduced:
    """Pickle a LightGBM Dataset. One that is constructed has only its bins, and no raw data."""
    attributes, built = dict(vars(dataset)), None
    if handle := attributes.get("_handle"):
        attributes["_handle"] = None
        fields = {name: dataset.get_field(name) for name in _DATASET_FIELDS}
        if fields["init_score"] is None or not fields["init_score"].size:
            del fields["init_score"]
        built = _saved(dataset.save_binary) if context.stores else handle.value, fields
    return with_state(object.__new__, (type(dataset),), (attributes, built), _fill_dataset)


def _fill_dataset(dataset: Any, state: tuple[dict[str, Any], Any]) -> None:
    attributes, built = state
    basic = sys.modules["lightgbm.basic"]
    handle = None
    if built:
        data, fields = built
        given = attributes["params"] or {}
        options = {k: v for k, v in given.items() if not k.startswith(_FILE_PARAMETERS)}
        with _as_file(data) as path:
            loaded = basic.Dataset(path, params=options).construct()
        for name, values in fields.items():
            if values is not None:
                loaded.set_field(name, values)
        handle, loaded._handle = loaded._handle, None
    if old := vars(dataset).get("_handle"):  # A booster that is still training may point at it.
        weakref.finalize(dataset, basic._LIB.LGBM_DatasetFree, old).atexit = False
    vars(dataset).update(attributes, _handle=handle)


def reduce_matrix(matrix: Any, context: ReduceContext) -> Reduced:
    if any(base.__name__.endswith("QuantileDMatrix") for base in type(matrix).__mro__):
        raise CannotTravelError(
            "is a QuantileDMatrix, which XGBoost cannot save",
            "Create it in the cell that uses it, or use xgboost.DMatrix.",
        )
    attributes = {name: value for name, value in vars(matrix).items() if name != "handle"}
    if context.stores:
        data: Any = _saved(matrix.save_binary)
    else:  # For a digest: all that can change once it is made.
        data = [matrix.get_float_info(name).tobytes() for name in _MATRIX_FIELDS]
        data += [matrix.get_uint_info("group_ptr").tobytes(), matrix.handle.value]
        data += [matrix.feature_names, matrix.feature_types]
    return with_state(object.__new__, (type(matrix),), (attributes, data), _fill_matrix)


def _fill_matrix(matrix: Any, state: tuple[dict[str, Any], Any]) -> None:
    attributes, data = state
    with _as_file(data) as path:
        loaded = sys.modules["xgboost"].DMatrix(path, silent=True)
    old = vars(matrix).get("handle")
    vars(matrix).update(attributes, handle=vars(loaded).pop("handle"))
    if old:
        loaded.handle = old  # To be freed with it.


@contextlib.contextmanager
def _scratch_file() -> Iterator[Path]:
    """A temporary path. Output is muted, since LightGBM prints a line for each file."""
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        yield Path(folder, "data.bin")


def _saved(save: Callable[[str], object]) -> pickle.PickleBuffer:
    with _scratch_file() as path:
        save(str(path))
        return pickle.PickleBuffer(path.read_bytes())


@contextlib.contextmanager
def _as_file(data: Any) -> Iterator[str]:
    with _scratch_file() as path:
        path.write_bytes(data)
        yield str(path)
