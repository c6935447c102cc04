"""Adapters for the options of Python and of common libraries. To add one, extend `ADAPTERS`."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

from jupyterlab_jobs.state import wire_names
from jupyterlab_jobs.state.adapters import Adapter
from jupyterlab_jobs.state.introspection import is_importable, lookup

Accessors = dict[str, tuple[Callable[[], Any], Callable[[Any], Any]]]

# These describe the front end, not the plots.
_RC_OF_THE_FRONT_END = {"backend", "backend_fallback", "interactive"}


def accessor_adapter(module: str, accessors: Callable[[Any], Accessors], name: str = "") -> Adapter:
    """Make an adapter. `accessors` maps the module to a getter and a setter for each setting."""

    def get() -> dict[str, Any]:
        return {key: read() for key, (read, _) in accessors(sys.modules[module]).items()}

    def set_(settings: dict[str, Any]) -> None:
        for key, (_, write) in accessors(sys.modules[module]).items():
            if key in settings:
                write(settings[key])

    return Adapter(name or module, module=module, get=get, set=set_)


def attribute_accessors(owner: Any, *names: str) -> Accessors:
    return {name: (partial(getattr, owner, name), partial(setattr, owner, name)) for name in names}


def _python(module: Any) -> Accessors:
    return {"recursion limit": (module.getrecursionlimit, module.setrecursionlimit)}


def _decimal(decimal: Any) -> Accessors:
    context = decimal.getcontext()
    traps = {"traps": (lambda: dict(context.traps), partial(setattr, context, "traps"))}
    names = ("prec", "rounding", "Emin", "Emax", "capitals", "clamp")
    return attribute_accessors(context, *names) | traps


def _numpy(np: Any) -> Accessors:
    return {
        "print": (np.get_printoptions, lambda options: np.set_printoptions(**options)),
        "errors": (np.geterr, lambda errors: np.seterr(**errors)),
    }


def _pandas(pandas: Any) -> Accessors:
    config = sys.modules["pandas._config.config"]
    current = config._registered_options.keys() - config._deprecated_options.keys()
    return {
        key: (partial(_pandas_option, config._global_config, key), partial(pandas.set_option, key))
        for key in sorted(current - {"display.encoding"})
    }


def _pandas_option(options: Any, key: str) -> Any:
    for part in key.split("."):
        options = options[part]
    return options


def _sklearn(sklearn: Any) -> Accessors:
    return {"config": (sklearn.get_config, lambda config: sklearn.set_config(**config))}


def _matplotlib(matplotlib: Any) -> Accessors:
    rc = matplotlib.rcParams
    return {
        key: (partial(dict.__getitem__, rc, key), partial(dict.__setitem__, rc, key))
        for key in sorted(dict.keys(rc) - _RC_OF_THE_FRONT_END)
    }


def _torch(torch: Any) -> Accessors:
    printing = ("precision", "threshold", "edgeitems", "linewidth", "sci_mode")
    return {
        "dtype": (torch.get_default_dtype, torch.set_default_dtype),
        "device": (
            lambda: getattr(
                getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None), "device", None
            ),
            torch.set_default_device,
        ),
        "grad": (torch.is_grad_enabled, torch.set_grad_enabled),
        "anomaly": (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
        "matmul": (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
        "algorithms": (
            lambda: (
                torch.are_deterministic_algorithms_enabled(),
                torch.is_deterministic_algorithms_warn_only_enabled(),
            ),
            lambda modes: torch.use_deterministic_algorithms(modes[0], warn_only=modes[1]),
        ),
        **attribute_accessors(torch.backends.cudnn, "enabled", "benchmark", "deterministic"),
        **attribute_accessors(torch._tensor_str.PRINT_OPTS, *printing),
    }


def _keras(keras: Any) -> Accessors:
    config, scope = keras.config, sys.modules["keras.src.backend.common.global_state"]

    def shared(name: str) -> tuple[Callable[[], Any], Callable[[Any], Any]]:
        return partial(scope.get_global_attribute, name), partial(scope.set_global_attribute, name)

    names = ("dtype_policy", "object_name_uids", "global_seed_generator")
    return {"floatx": (config.floatx, config.set_floatx), **{name: shared(name) for name in names}}


def _tensorflow(_module: Any) -> Accessors:
    context = sys.modules["tensorflow.python.eager.context"].context()

    def set_seeds(seeds: tuple[Any, Any]) -> None:
        context._set_global_seed(seeds[0])
        context._rng = seeds[1]

    return {
        "seeds": (lambda: (context._seed, context._seed is not None and context._rng), set_seeds)
    }


class _NamedCategory(type):
    """Stands in a warning filter for a class whose library is not imported yet."""

    def __subclasscheck__(cls, other: type) -> bool:
        return _full_name(cls) in map(_full_name, other.__mro__)


def _full_name(cls: type) -> tuple[str, str]:
    return cls.__module__, cls.__qualname__


def _get_filters() -> list[tuple[Any, ...]]:
    def portable(category: Any) -> Any:
        is_class = isinstance(category, type)
        by_name = is_class and (isinstance(category, _NamedCategory) or is_importable(category))
        by_name = by_name and not wire_names.reduce_name(category)  # Ours have wire names.
        return ":".join(_full_name(category)) if by_name else category

    return [(a, text, portable(kind), where, n) for a, text, kind, where, n in warnings.filters]


def _set_filters(filters: list[tuple[Any, ...]]) -> None:
    def usable(category: Any) -> Any:
        if not isinstance(category, str):
            return category
        module, _, name = category.partition(":")
        if ours := wire_names.from_format_1_name(module, name):
            return ours
        if module in sys.modules:
            return lookup(module, name)
        return _NamedCategory(name, (Warning,), {"__module__": module})

    usable_filters = [(a, text, usable(kind), where, n) for a, text, kind, where, n in filters]
    warnings.resetwarnings()
    warnings.filters.extend(usable_filters)  # type: ignore[attr-defined]


ADAPTERS = [
    accessor_adapter("sys", _python),
    accessor_adapter("warnings", lambda _: {"filters": (_get_filters, _set_filters)}),
    accessor_adapter("decimal", _decimal),
    accessor_adapter("numpy", _numpy),
    accessor_adapter("pandas", _pandas),
    accessor_adapter("sklearn", _sklearn),
    accessor_adapter("matplotlib", _matplotlib),
    accessor_adapter("torch", _torch),
    accessor_adapter("tensorflow", _tensorflow),
    accessor_adapter("keras", _keras),
    accessor_adapter(
        "param", lambda param: attribute_accessors(param.parameterized, "object_count")
    ),
]
