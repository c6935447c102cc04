"""Works out the values that names had when an earlier statement ran, only when they are needed."""

from __future__ import annotations

import ast
import builtins
import copy
import functools
import gc
import re
import sys
import types
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from jupyterlab_jobs.state.analysis.user_code import (
    attribute,
    body_of,
    functions_of,
    resolve,
    tree_of,
)
from jupyterlab_jobs.state.introspection import ABSENT
from jupyterlab_jobs.state.libraries.isolation import SideEffect, without_side_effects
from jupyterlab_jobs.state.session import PythonSession

# Calls that take long, use something up or give another value each time.
_UNREPEATABLE = (
    r"(?i)(partial_)?fit.*|train.*|.*download.*|from_pretrained|predict.*|optimize|minimize|run.*"
    r"|input|getpass|next|pop.*|read(lines?)?|send|exec.*|eval|rand.*|choice|sample|shuffle|normal"
    r"|uniform|now|time|uuid.*|append|extend|add|update|remove|insert|clear|sort|step|write.*|sleep"
    r"|save.*|to_(csv|parquet|sql)|get_ipython|connect|start|exit|quit"
)


class UnknownValueError(Exception):
    """A value cannot be had without repeating something that must be done only once."""


class LazyValue(NamedTuple):
    """A value that may have to be computed again."""

    get: Callable[[], Any]
    """Raises UnknownValueError."""
    peek: Callable[[], Any] = lambda: ABSENT
    """The value if no code need run for it, or else ABSENT. A `def` gives a `UserFunction`."""


def known(value: Any) -> LazyValue:
    return UNKNOWN if value is ABSENT else LazyValue(lambda: value, lambda: value)


def _raise_unknown() -> Any:
    raise UnknownValueError


UNKNOWN = LazyValue(_raise_unknown)


@dataclass
class UserFunction:
    """A function of the user's, to be scanned and not run. Its frame holds the defaults."""

    parameters: list[str]
    body: list[ast.stmt]
    frame: StaticFrame


class StaticFrame:
    """The variables as a statement saw them.

    A name that is not `bound` here has what `earlier` gives, or else its present value.
    """

    def __init__(
        self,
        session: PythonSession,
        namespace: dict[str, Any],
        modules: Collection[str],
        earlier: Callable[[str], LazyValue | None] = lambda _: None,
    ) -> None:
        self.namespace, self._session, self._modules = namespace, session, modules
        self._earlier = earlier
        self.bound: dict[str, LazyValue] = {}

    def copy(self) -> StaticFrame:
        clone = copy.copy(self)
        clone.bound = dict(self.bound)
        return clone

    def user_function(self, callee: Any) -> UserFunction | None:
        """`callee` with a new frame for a call of it, or None if it is not the user's."""
        if type(callee) is UserFunction:
            return UserFunction(callee.parameters, callee.body, callee.frame.copy())
        function = next(functions_of(callee, self._modules), None)
        if not function:
            return None
        code = function.__code__
        frame = StaticFrame(self._session, function.__globals__, self._modules)
        if frame.namespace is self.namespace:
            frame._earlier = self._earlier
        names = list(code.co_varnames[: code.co_argcount])
        defaults = dict(zip(reversed(names), reversed(function.__defaults__ or ()), strict=False))
        frame.bound = dict.fromkeys((*code.co_varnames, *code.co_cellvars), UNKNOWN)
        defaults |= function.__kwdefaults__ or {}
        frame.bound |= {name: known(value) for name, value in defaults.items()}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            frame.bound[name] = known(next(iter(gc.get_referents(cell)), ABSENT))
        return UserFunction(names, body_of(code), frame)

    def _lazy(self, name: str) -> LazyValue:
        present = self.namespace.get(name, vars(builtins).get(name, ABSENT))
        return self.bound.get(name) or self._earlier(name) or known(present)

    def peek(self, node: ast.AST) -> Any:
        """The value of a dotted name if no code need run for it, or else ABSENT."""
        if isinstance(node, ast.Name):
            return self._lazy(node.id).peek()
        if isinstance(node, ast.Attribute) and (owner := self.peek(node.value)) is not ABSENT:
            return attribute(owner, node.attr)
        return ABSENT

    def defer(self, node: ast.AST) -> LazyValue:
        """The value of a node in the frame as it is now, to be computed when asked for."""
        frozen = self.copy()
        get = functools.cache(lambda: frozen.evaluate(node))
        if not isinstance(node, ast.FunctionDef):
            return LazyValue(get, functools.partial(frozen.peek, node))
        names = [each.arg for each in (*node.args.posonlyargs, *node.args.args)]
        inner = frozen.copy()
        inner.bound |= {n.arg: UNKNOWN for n in ast.walk(node.args) if isinstance(n, ast.arg)}
        inner.bound |= zip(names[::-1], map(frozen.defer, node.args.defaults[::-1]), strict=False)
        return LazyValue(get, lambda: UserFunction(names, node.body, inner))

    def bind(self, node: ast.stmt) -> None:
        """Note what a statement binds."""
        match node:
            case ast.Assign(targets, value):
                for target in targets:
                    self.unpack(target, self.defer(value))
            case ast.AnnAssign(target, _, ast.expr() as value):
                self.unpack(target, self.defer(value))
            case ast.FunctionDef(name) | ast.ClassDef(name):
                self.bound[name] = self.defer(node)
            case ast.Import() | ast.ImportFrom():
                self.bound |= {name: known(value) for name, value in _imported(node)}
            case ast.Expr(ast.Call(ast.Attribute(ast.Name(name)))) if name in self.bound:
                if self.peek(ast.Name(name)) is ABSENT:  # Making it again would miss this call.
                    self.bound[name] = UNKNOWN
            case _:
                self.forget(node)

    def forget(self, root: ast.AST) -> None:
        """Mark all names that a node binds as unknown."""
        for node in ast.walk(root):
            if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
                self.bound[node.id] = UNKNOWN

    def unpack(self, target: ast.expr, value: LazyValue) -> None:
        """Bind the target of an assignment."""
        match target:
            case ast.Name(name):
                self.bound[name] = value
            case ast.Tuple(parts) | ast.List(parts):
                self.forget(target)
                for at, part in enumerate(parts if "*" not in ast.unparse(target) else ()):
                    whole = LazyValue(functools.partial(_item, value.get, at))
                    is_known = type(value.peek()) in (tuple, list) and at < len(value.peek())
                    self.unpack(part, known(value.peek()[at]) if is_known else whole)
            case ast.Attribute(ast.Name(name)) | ast.Subscript(ast.Name(name)):
                if name in self.bound and self.peek(ast.Name(name)) is ABSENT:
                    self.bound[name] = UNKNOWN

    def evaluate(self, node: Any) -> Any:
        """Run an expression, or a definition without decorators. Raises UnknownValueError."""
        if isinstance(node, ast.Name):
            return self._lazy(node.id).get()
        is_definition = isinstance(node, ast.stmt)
        if is_definition:
            node = copy.copy(node)
            node.decorator_list = []
        # A function reads a global when it is called, so only the locals are settled now.
        is_late = is_definition or isinstance(node, ast.Lambda)
        values = {
            name: self._lazy(name).get()
            for name in _free_names(node)
            if name in self.bound or (not is_late and self._earlier(name))
        }
        if not is_late and not self._is_repeatable(node, {**self.namespace, **values}):
            raise UnknownValueError
        result = node.name if is_definition else ast.unparse(node)
        made: dict[str, Any] = {}
        try:
            maker: Any = ast.parse(f"def make({', '.join(values)}): return ({result})")
            maker.body[0].body[:0] = [node] if is_definition else []
            exec(compile(maker, "<cell>", "exec", dont_inherit=True), self.namespace, made)
            with without_side_effects(self._session):
                return made["make"](**values)
        except (Exception, SideEffect) as error:
            raise UnknownValueError from error

    def _is_repeatable(self, root: ast.AST, namespace: dict[str, Any], depth: int = 3) -> bool:
        """Whether all calls in a node are cheap and safe to make again."""
        for call in (node for node in ast.walk(root) if isinstance(node, ast.Call)):
            name = getattr(call.func, "attr", None) or getattr(call.func, "id", "")
            callee = resolve(call.func, namespace)
            callee = attribute(callee, "__init__") if issubclass(type(callee), type) else callee
            if re.fullmatch(_UNREPEATABLE, str(name)) or not all(
                depth and self._is_simple(function, depth - 1)
                for function in functions_of(callee, self._modules)
            ):
                return False
        return True

    def _is_simple(self, function: types.FunctionType, depth: int) -> bool:
        """Whether a function of the user's has no loop, and assigns only to its own names."""
        body = tree_of(function)
        for node in ast.walk(body):
            is_stored = isinstance(getattr(node, "ctx", None), ast.Store)
            owner = getattr(getattr(node, "value", None), "id", None)
            if isinstance(node, ast.For | ast.While | ast.Global) or (
                is_stored and not isinstance(node, ast.Name | ast.Tuple) and owner != "self"
            ):
                return False
        return bool(body.body) and self._is_repeatable(body, function.__globals__, depth)


def _free_names(root: ast.AST) -> list[str]:
    nodes = list(ast.walk(root))
    names = [node for node in nodes if isinstance(node, ast.Name)]
    own = {node.arg for node in nodes if isinstance(node, ast.arg)} | {getattr(root, "name", "")}
    own |= {name.id for name in names if isinstance(name.ctx, ast.Store)}
    # In `lambda x, n=n: ...` the default is the outer name.
    defaults = getattr(getattr(root, "args", None), "defaults", ())
    own -= {each.id for each in defaults if isinstance(each, ast.Name)}
    return sorted({name.id for name in names} - own)


def _imported(node: ast.Import | ast.ImportFrom) -> Iterator[tuple[str, Any]]:
    for alias in node.names:
        if isinstance(node, ast.Import):
            module = alias.name if alias.asname else alias.name.partition(".")[0]
            yield alias.asname or module, sys.modules.get(module, ABSENT)
        else:
            source = None if node.level else sys.modules.get(node.module or "")
            yield alias.asname or alias.name, getattr(source, alias.name, ABSENT)


def _item(items: Callable[[], Any], at: int) -> Any:
    try:
        return items()[at]
    except (TypeError, LookupError) as error:
        raise UnknownValueError from error
