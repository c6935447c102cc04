"""Finds the user's modules and functions, their source, and what the names in it refer to."""

from __future__ import annotations

import ast
import linecache
import sys
import types
from collections.abc import Callable, Collection, Iterator
from functools import lru_cache
from typing import Any

from jupyterlab_jobs.state.analysis.syntax import parse_quietly
from jupyterlab_jobs.state.introspection import ABSENT, attributes_of, is_installed


def resolve(node: ast.AST, namespace: dict[str, Any]) -> Any:
    """What a name or a dotted name stands for now, or ABSENT. No property or `__getattr__` runs."""
    if isinstance(node, ast.Name):
        return namespace.get(node.id, vars(sys.modules["builtins"]).get(node.id, ABSENT))
    if isinstance(node, ast.Attribute) and (owner := resolve(node.value, namespace)) is not ABSENT:
        return attribute(owner, node.attr)
    return ABSENT


def attribute(owner: Any, name: str) -> Any:
    """An attribute as it is stored in an object or its classes, or ABSENT. No code runs."""
    classes = owner.__mro__ if issubclass(type(owner), type) else ()
    holders = map(attributes_of, (owner, *classes, *type(owner).__mro__))
    return next((held[name] for held in holders if name in held), ABSENT)


def is_users_module(name: str) -> bool:
    """Whether a module is the user's, judging only by where its file is."""
    return name != "__main__" and not is_installed(types.SimpleNamespace(__module__=name))


def imported_own_modules(is_own: Callable[[str], bool]) -> list[str]:
    """The user's imported modules, each after those that it imports."""
    names = list(sys.modules)
    packages = {name for name in names if "." not in name and is_own(name)}
    return [name for name in names if name.partition(".")[0] in packages]


def source_of(module: str) -> str:
    file = attributes_of(sys.modules.get(module)).get("__file__")
    return "".join(linecache.getlines(file)) if str(file).endswith(".py") else ""


@lru_cache(maxsize=256)
def statements_in(source: str) -> list[ast.stmt]:
    return parse_quietly(source).body


def functions_of(definition: Any, modules: Collection[str]) -> Iterator[types.FunctionType]:
    """A function, or the methods of a class, as far as they are defined in `modules`."""
    members = [definition]
    if issubclass(type(definition), type):
        bases = (base for base in definition.__mro__ if base.__module__ in modules)
        members = [member for base in bases for member in vars(base).values()]
    for member in members:
        wrapped = attributes_of(member).get("__wrapped__")
        if type(member) in (property, staticmethod, classmethod):
            wrapped = member.fget if type(member) is property else member.__func__
        for function in (member, wrapped):
            if type(function) is types.FunctionType and function.__module__ in modules:
                yield function


def body_of(code: types.CodeType) -> list[ast.stmt]:
    """The statements of a function, or none if its source is unknown."""
    source = "".join(linecache.getlines(code.co_filename))
    return _definitions_in(source).get(code.co_firstlineno, [])


def tree_of(function: types.FunctionType) -> ast.Module:
    """The statements of a function as one node."""
    return ast.Module(body_of(function.__code__), [])


@lru_cache(maxsize=256)
def _definitions_in(source: str) -> dict[int, list[ast.stmt]]:
    """The bodies of functions and lambdas, by their `co_firstlineno`."""
    found: dict[int, list[ast.stmt]] = {}
    for node in ast.walk(parse_quietly(source)):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            first = min(part.lineno for part in (node, *node.decorator_list))
            has_docstring = ast.get_docstring(node) is not None
            found.setdefault(first, []).extend(node.body[has_docstring:])
        elif isinstance(node, ast.Lambda):
            found.setdefault(node.lineno, []).append(ast.Expr(node.body))
    return found


def with_nested(code: types.CodeType) -> Iterator[types.CodeType]:
    """A code object and all those that are nested in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from with_nested(constant)
