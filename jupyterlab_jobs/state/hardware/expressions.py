"""Recognises code that asks about the hardware or uses a device, and evaluates it safely.

A probe is an expression such as `torch.cuda.is_available`. Code is harmless if running it again has
no effect but output.
"""

from __future__ import annotations

import ast
import logging
import os
import re
import sys
import types
from collections.abc import Collection, Iterator, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

from jupyterlab_jobs.state.analysis.syntax import dotted_name, parse_expression, root_of
from jupyterlab_jobs.state.analysis.user_code import body_of, functions_of, resolve
from jupyterlab_jobs.state.imports import output_muted
from jupyterlab_jobs.state.introspection import ABSENT, attributes_of, is_subclass

BEST_DEVICE = "_best_device()"

_PROBE_FUNCTIONS = (
    r"is_available|device_count|is_bf16_supported|current_accelerator|get_device_capability"
    r"|get_device_properties|is_torch_(?:cuda|mps|bf16_gpu)_available|is_cuda_available|has_mps"
    r"|list_(?:physical|logical)_devices|gpu_device_name|is_gpu_available|default_backend"
    r"|(?:local_)?devices|local_device_count|getDeviceCount"
)
_PROBE = (
    r"(?:torch|tensorflow|jax|cupy|numba|transformers|accelerate)\.(?!distributed)(?:\w+\.)*"
    rf"(?:{_PROBE_FUNCTIONS})|torch\.version\.cuda|torch\.backends\.\w+\.is_built"
)
_PROBING_TEXTS = ("CUDA_VISIBLE_DEVICES", "nvidia-smi")
_ANY_PROBE_WORD = "|".join((_PROBE_FUNCTIONS, "cuda", *_PROBING_TEXTS))
_DEVICE = r"/?(?:device:)?(cpu|cuda|gpu|mps|xpu)(?::(\d+))?"
_HARMLESS_CALLS = {
    *("str", "int", "float", "bool", "len", "min", "max", "round", "abs", "any", "all", "print"),
    *("dict", "list", "tuple", "range", "hasattr", "getattr", "isinstance", "__import__"),
    *("torch.device", "os.getenv", "os.cpu_count", "shutil.which", "os.environ.get"),
}
_HARMLESS_METHODS = {
    *("startswith", "endswith", "lower", "upper", "strip", "split", "format"),
    *("get_device_name", "current_device", "memory_allocated", "mem_get_info"),
    *("debug", "info", "warning", "warn"),
}
_HARMLESS_STATEMENTS = (
    *(ast.Return, ast.If, ast.Try, ast.Assign, ast.AnnAssign, ast.Expr, ast.Pass, ast.Raise),
    *(ast.Assert, ast.Import, ast.ImportFrom),
)


@lru_cache(maxsize=4096)
def may_probe(source: str) -> bool:
    """A quick test of source text, which spares most notebooks all further analysis."""
    return bool(re.search(_ANY_PROBE_WORD, source))


def is_probe(node: ast.AST, namespace: dict[str, Any]) -> bool:
    if isinstance(node, ast.Constant):
        return node.value in _PROBING_TEXTS
    match node:
        case ast.Attribute(ast.Call() as owner, "is_available" | "device_count"):
            return "torch" in ast.unparse(owner)
    last = getattr(node, "attr", None) or getattr(node, "id", "")
    name = full_name(node, namespace) if last == "is_built" or may_probe(last) else ""
    return bool(re.fullmatch(_PROBE, name))


def full_name(node: ast.AST, namespace: dict[str, Any]) -> str:
    """A dotted name, with the name of a library's module or function in place of its alias."""
    root, dot, rest = (dotted_name(node) or "").partition(".")
    value = namespace.get(root)
    if issubclass(type(value), types.ModuleType):
        root = value.__name__  # type: ignore[union-attr]
    elif type(value) is types.FunctionType or is_subclass(type(value), type):
        root = f"{value.__module__}.{value.__name__}"  # type: ignore[union-attr]
    return root + dot + rest


def callees_in(root: ast.AST, namespace: dict[str, Any]) -> Iterator[Any]:
    """What a node calls, as far as names show: functions, `__init__` methods and properties."""
    for node in ast.walk(root):
        if isinstance(node, ast.Call):
            callee = resolve(node.func, namespace)
            is_class = issubclass(type(callee), type)
            yield attributes_of(callee).get("__init__") if is_class else callee
        elif isinstance(node, ast.Attribute) and type(got := resolve(node, namespace)) is property:
            yield got


def is_harmless(
    root: ast.AST, namespace: dict[str, Any], modules: Collection[str], depth: int = 4
) -> bool:
    """Whether a node only computes and prints. It may call such functions of the user's."""
    for node in ast.walk(root):
        is_store = isinstance(getattr(node, "ctx", None), ast.Store | ast.Del)
        if (
            (is_store and not isinstance(node, ast.Name | ast.Tuple))
            or (isinstance(node, ast.stmt) and not isinstance(node, _HARMLESS_STATEMENTS))
            or isinstance(node, ast.Await | ast.Yield | ast.YieldFrom | ast.NamedExpr | ast.Lambda)
            or (isinstance(node, ast.Call) and not _calls_harmless(node, namespace, modules, depth))
        ):
            return False
    return True


def _calls_harmless(
    call: ast.Call, namespace: dict[str, Any], modules: Collection[str], depth: int
) -> bool:
    callee = resolve(call.func, namespace)
    if functions := list(functions_of(callee, modules)):
        bodies = [(body_of(each.__code__), each.__globals__) for each in functions]
        return bool(depth and not isinstance(callee, type)) and all(
            body and all(is_harmless(node, scope, modules, depth - 1) for node in body)
            for body, scope in bodies
        )
    return (
        is_probe(call.func, namespace)
        or full_name(call.func, namespace) in _HARMLESS_CALLS
        or getattr(call.func, "attr", None) in _HARMLESS_METHODS
        or callee is dict.get
        or (dotted_name(call.func) == "next" and isinstance(call.args[0], ast.GeneratorExp))
    )


def evaluate(expression: str, namespace: dict[str, Any]) -> Any:
    """The value of an expression on this machine, with no output, or ABSENT if it raises."""
    level = logging.root.manager.disable
    try:
        logging.disable()
        with output_muted():
            return eval(expression, namespace, {"_best_device": best_device})
    except Exception:
        return ABSENT
    finally:
        logging.disable(level)


def best_device() -> str:
    """The device that most code would choose on this machine."""
    if torch := sys.modules.get("torch"):
        kinds = {"cuda": "torch.cuda", "mps": "torch.backends.mps"}
        for kind, backend in kinds.items():
            if evaluate(f"{backend}.is_available()", {"torch": torch}) is True:
                return kind
        return "cpu"
    is_visible = os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1")
    return "cuda" if is_visible and Path("/dev/nvidiactl").exists() else "cpu"


def repr_of(expression: str, namespace: dict[str, Any]) -> str:
    value = evaluate(expression, namespace)
    return "" if value is ABSENT else repr(value)


def device_named(value: Any) -> str | None:
    """One text for all spellings of a device, such as "cuda:0". None for anything else."""
    is_device = is_subclass(type(value), "torch:device")
    if not is_device and (type(value) is not str or len(value) > 20):
        return None
    match = re.fullmatch(_DEVICE, str(value).lower())
    return match and f"{match[1]}:{match[2] or 0}"


def substitute_names(
    root: ast.AST, loads: Mapping[str, str], stores: Mapping[str, str] = {}
) -> str:
    """The source of a node, with other expressions in place of some dotted names."""

    class Renamer(ast.NodeTransformer):
        def visit(self, node: ast.AST) -> Any:
            is_stored = isinstance(getattr(node, "ctx", None), ast.Store)
            new = (stores if is_stored else loads).get(
                ast.unparse(node) if hasattr(node, "ctx") else ""
            )
            return parse_expression(new) if new else self.generic_visit(node)

    return ast.unparse(Renamer().visit(ast.parse(ast.unparse(root))))


def assigned_variables(root: ast.AST) -> list[str]:
    """The variables that the blocks of a compound statement assign, or assign into."""
    body = [each for each in getattr(root, "body", ()) if not isinstance(each, ast.FunctionDef)]
    nodes = [node for each in (*body, *getattr(root, "orelse", ())) for node in ast.walk(each)]
    return [root_of(node) for node in nodes if isinstance(getattr(node, "ctx", None), ast.Store)]


def _device_moves(root: ast.AST) -> Iterator[tuple[str, list[ast.expr]]]:
    """Each `.to()`, `.cuda()`, `.cpu()` or `device=` in a node, with its argument."""
    for node in ast.walk(root):
        if isinstance(node, ast.Call):
            method = getattr(node.func, "attr", "")
            if method in ("to", "cuda", "cpu"):
                yield method, node.args[:1]
            yield from (("to", [k.value]) for k in node.keywords if k.arg == "device")


def moves_to_device(root: ast.AST) -> bool:
    return any(method != "cpu" for method, _ in _device_moves(root))


def literal_gpus(root: ast.AST) -> Iterator[str]:
    """The GPUs to which a node moves something by a literal name."""
    for method, arguments in _device_moves(root):
        named = "cuda" if method == "cuda" else _literal_argument(arguments)
        if device_named(named) and named != "cpu":
            yield named


def moves_to_cpu(root: ast.AST) -> bool:
    return any(
        "cpu" in (method, _literal_argument(arguments)) for method, arguments in _device_moves(root)
    )


def _literal_argument(arguments: list[ast.expr]) -> str:
    match arguments:
        case [ast.Constant(str(text))] | [ast.Call(_, [ast.Constant(str(text))])]:
            return text
    return ""


def names_a_gpu(body: ast.AST) -> bool:
    texts = (node.value for node in ast.walk(body) if isinstance(node, ast.Constant))
    return any(literal_gpus(body)) or any(str(text).startswith("cuda") for text in texts)


def tries_a_gpu(node: ast.AST) -> bool:
    """Whether it is a `try` that uses a GPU, and falls back on the CPU in its `except`."""
    if not isinstance(node, ast.Try) or not names_a_gpu(ast.Module(node.body, [])):
        return False
    return any("'cpu'" in ast.unparse(handler) for handler in node.handlers)


def dict_entries(node: ast.expr) -> list[tuple[ast.expr, ast.expr]]:
    """The keys and values of a dictionary that is written out, or an empty list."""
    match node:
        case ast.Dict(keys, values) if all(keys):
            return list(zip(filter(None, keys), values, strict=True))
        case ast.Call(ast.Name("dict"), [], keywords) if all(each.arg for each in keywords):
            return [(ast.Constant(each.arg), each.value) for each in keywords]
    return []
