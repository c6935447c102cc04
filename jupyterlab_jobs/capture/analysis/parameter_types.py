"""Gives a notebook's parameter the type of its default.

A default that is not written out is known only to the job's kernel. So this file's text runs there
too, and imports nothing of ours.
"""

from __future__ import annotations

import ast
import datetime
import enum
import json
import math
import pathlib
import sys
import types
import typing
from contextlib import suppress
from typing import Any

_CONTAINERS = (list, tuple, set, frozenset)
# Their constructors read text. By name, since a notebook may use none of these modules.
_READ_TEXT = (
    *("decimal.Decimal", "fractions.Fraction", "uuid.UUID", "builtins.complex", "torch.device"),
    *("pandas.Timestamp", "pandas.Timedelta", "pandas.Period", "numpy.datetime64"),
    "numpy.number",
)


class ParameterTypeError(Exception):
    """A value does not fit its type. The message continues "The parameter NAME ..."."""


def literal_of(value: object) -> str:
    """Return Python code for `value`, or raise ValueError if it has no literal."""
    if isinstance(value, float) and not math.isfinite(value):
        return f"float({str(value)!r})"
    with suppress(ValueError, SyntaxError):
        if ast.literal_eval(repr(value)) == value:
            return repr(value)
    raise ValueError(value)


def code_for(value: object, text: str, default: object, source: str) -> str:
    """Return code for `value`, given as `text`, in the type of the expression `source`."""
    kind = type(default)
    if kind is dict and isinstance(default, dict) and isinstance(value, dict):
        items = (
            f"{key!r}: {_code_for_item(item, default.get(key), f'{source}[{key!r}]')}"
            for key, item in value.items()
        )
        return f"{{{', '.join(items)}}}"
    if kind in (list, tuple) and isinstance(value, list | tuple):
        first: Any = next(iter(typing.cast("list[object]", default)), None)
        # Only what JSON cannot say follows the first item: a list may mix text and numbers.
        if first is not None and not isinstance(first, str | int | float):
            inner = ", ".join(_code_for_item(item, first, f"{source}[0]") for item in value)
            return f"[{inner}]" if kind is list else f"tuple([{inner}])"
    return _code_of_kind(value, text, kind, f"type({source})", default)


def codes_in_kernel(request: str, namespace: dict[str, Any]) -> str:
    """Run in the job's kernel: return each parameter's code, or why it has none, as JSON."""
    codes, errors, notices = {}, [], []
    for name, given in json.loads(request).items():
        value = eval(given["code"])
        text, default = given.get("text", _text_of(value)), namespace.get(name)
        try:
            if default is None and (found := _annotated(given["annotation"], namespace)):
                codes[name] = _code_of_kind(value, text, *found, None)
            else:
                codes[name] = code_for(value, text, default, name)
            made = _evaluate(codes[name], text, namespace)
            if isinstance(made, str) and isinstance(default, (int, float, dict, *_CONTAINERS)):
                notices.append(f"{name} is text, of another type than its default.")
        except ParameterTypeError as error:
            errors.append(f"The parameter {name} {error}")
    return json.dumps({"codes": codes, "errors": errors, "notices": notices})


def _code_for_item(value: object, default: object, source: str) -> str:
    is_plain = isinstance(default, str | int | float) and not isinstance(default, enum.Enum)
    return literal_of(value) if is_plain else code_for(value, _text_of(value), default, source)


def _code_of_kind(value: object, text: str, kind: type, maker: str, default: object) -> str:
    """Return code that makes a `kind` from `value`. `maker` is code for the class itself."""
    if value is None or kind is type(None):
        return literal_of(value)
    text = value if isinstance(value, str) else text
    if issubclass(kind, enum.Enum):
        return f"{maker}[{_member(kind, text)!r}]"
    if kind in (str, bytes, bool, int, float, dict, range, *_CONTAINERS):
        return _code_of_built_in(value, text, kind)
    if isinstance(value, kind):
        return literal_of(value)
    if kind in (datetime.date, datetime.datetime, datetime.time):
        return f"{maker}.fromisoformat({_iso_text(kind, text, default)!r})"
    if issubclass(kind, (pathlib.PurePath, *_loaded(*_READ_TEXT))):
        return f"{maker}({text!r})"
    if kind in _loaded("numpy.ndarray") and isinstance(value, list | tuple):
        return f"__import__('numpy').array({literal_of(value)})"
    raise ParameterTypeError(
        f"is a {kind.__name__}, which cannot be made from {text!r}. Give it a default that is a "
        f"number or text, and make the {kind.__name__} from that in a later cell."
    )


def _code_of_built_in(value: object, text: str, kind: type) -> str:
    if kind in (str, bytes):
        return repr(text if kind is str else text.encode())  # so that 007 and 3.10 stay as typed
    if kind is bool:
        if value not in (0, 1):  # "no" would count as true
            raise ParameterTypeError(f"is True or False, not {text!r}.")
        return repr(bool(value))
    if kind is int and isinstance(value, float) and value.is_integer() and "." not in text:
        return repr(int(value))  # 1e4
    if kind in _CONTAINERS and isinstance(value, _CONTAINERS):
        plain = literal_of(list(value))
        return literal_of(kind(value)) if kind in (list, tuple) else f"{kind.__name__}({plain})"
    if kind in (*_CONTAINERS, dict) and isinstance(value, str) and value.startswith(tuple("[{(")):
        raise ParameterTypeError(f"is a {kind.__name__}, and {text} is neither Python nor JSON.")
    return literal_of(value)


def _member(kind: type[enum.Enum], text: str) -> str:
    if (name := text.removeprefix(f"{kind.__name__}.")) in kind.__members__:
        return name
    for name, member in kind.__members__.items():
        if text == str(member.value):
            return name
    raise ParameterTypeError(f"is one of {', '.join(kind.__members__)}, not {text!r}.")


def _iso_text(kind: Any, text: str, default: object) -> str:
    try:
        moment = kind.fromisoformat(text.replace("Z", "+00:00"))
    except ValueError:
        example = {"date": "2024-02-03", "time": "14:30"}.get(kind.__name__, "2024-02-03T14:30")
        raise ParameterTypeError(f"is a {kind.__name__} such as {example}, not {text!r}.") from None
    if (zone := getattr(default, "tzinfo", None)) and not moment.tzinfo:
        raise ParameterTypeError(
            f"has the time zone {zone}. Add an offset to {text}, such as +00:00."
        )
    return str(moment.isoformat())


def _annotated(annotation: str, namespace: dict[str, Any]) -> tuple[type, str] | None:
    """Return the class in the annotation `X`, `X | None` or `Optional[X]`, and code for it."""
    with suppress(Exception):
        hint = eval(annotation, namespace)
        is_union = typing.get_origin(hint) in (typing.Union, types.UnionType)
        (kind,) = set(typing.get_args(hint)) - {type(None)} if is_union else [hint]
        for node in ast.walk(ast.parse(annotation)):
            code = ast.unparse(node)
            is_named = isinstance(node, ast.Name | ast.Attribute) and eval(code, namespace) is kind
            if is_named and isinstance(kind, type) and kind is not Any:
                return kind, code
    return None


def _evaluate(code: str, text: str, namespace: dict[str, Any]) -> object:
    try:
        return eval(code, namespace)
    except Exception as error:
        raise ParameterTypeError(f"cannot be {text!r}: {code} raises {error!r}.") from None


def _loaded(*names: str) -> list[type]:
    places = (name.partition(".") for name in names)
    found = (getattr(sys.modules.get(module), member, None) for module, _, member in places)
    return [kind for kind in found if isinstance(kind, type)]


def _text_of(value: object) -> str:
    return value if isinstance(value, str) else repr(value)
