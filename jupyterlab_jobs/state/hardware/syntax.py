"""Small questions about the syntax of statements that choose or use a device."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Mapping
from typing import Any

from jupyterlab_jobs.state.hardware.expressions import (
    device_named,
)
from jupyterlab_jobs.state.user_code import root_of


def parsed(expression: str) -> ast.expr:
    return ast.parse(expression, mode="eval").body


def renamed(root: ast.AST, loads: Mapping[str, str], stores: Mapping[str, str] = {}) -> str:
    """Its source, with other expressions in place of some names or dotted names."""

    class Renamer(ast.NodeTransformer):
        def visit(self, node: ast.AST) -> Any:
            is_stored = isinstance(getattr(node, "ctx", None), ast.Store)
            new = (stores if is_stored else loads).get(
                ast.unparse(node) if hasattr(node, "ctx") else ""
            )
            return parsed(new) if new else self.generic_visit(node)

    return ast.unparse(Renamer().visit(ast.parse(ast.unparse(root))))


def stored(root: ast.AST) -> list[str]:
    nodes = [
        n
        for s in getattr(root, "body", ())
        if not isinstance(s, ast.FunctionDef)
        for n in ast.walk(s)
    ]
    nodes += [n for s in getattr(root, "orelse", ()) for n in ast.walk(s)]
    return [root_of(node) for node in nodes if isinstance(getattr(node, "ctx", None), ast.Store)]


def _moves(root: ast.AST) -> Iterator[tuple[str, list[ast.expr]]]:
    for node in ast.walk(root):
        if isinstance(node, ast.Call):
            method = getattr(node.func, "attr", "")
            if method in ("to", "cuda", "cpu"):
                yield method, node.args[:1]
            yield from (("to", [k.value]) for k in node.keywords if k.arg == "device")


def places(root: ast.AST) -> bool:
    return any(method != "cpu" for method, _ in _moves(root))


def literal_devices(root: ast.AST) -> Iterator[str]:
    """The GPUs that it names outright."""
    for method, arguments in _moves(root):
        named = "cuda" if method == "cuda" else _literal(arguments)
        if device_named(named) and named != "cpu":
            yield named


def leaves_device(root: ast.AST) -> bool:
    return any("cpu" in (method, _literal(arguments)) for method, arguments in _moves(root))


def _literal(arguments: list[ast.expr]) -> str:
    match arguments:
        case [ast.Constant(str(text))] | [ast.Call(_, [ast.Constant(str(text))])]:
            return text
    return ""


def names_a_gpu(body: ast.AST) -> bool:
    texts = (node.value for node in ast.walk(body) if isinstance(node, ast.Constant))
    return any(literal_devices(body)) or any(str(text).startswith("cuda") for text in texts)


def tries_a_gpu(node: ast.AST) -> bool:
    """As in `try: torch.zeros(1).cuda(); device = "cuda"`, with the CPU in its `except`."""
    if not isinstance(node, ast.Try) or not names_a_gpu(ast.Module(node.body, [])):
        return False
    return any("'cpu'" in ast.unparse(handler) for handler in node.handlers)


def entries_of(node: ast.expr) -> list[tuple[ast.expr, ast.expr]]:
    """The keys and values of a dictionary that is written out, or nothing."""
    match node:
        case ast.Dict(keys, values) if all(keys):
            return list(zip(filter(None, keys), values, strict=True))
        case ast.Call(ast.Name("dict"), [], keywords) if all(each.arg for each in keywords):
            return [(ast.Constant(each.arg), each.value) for each in keywords]
    return []


def calls_in(root: ast.AST) -> list[ast.Call]:
    return [node for node in ast.walk(root) if isinstance(node, ast.Call)]


def names_in(root: ast.AST) -> set[str]:
    return {node.id for node in ast.walk(root) if isinstance(node, ast.Name)}
