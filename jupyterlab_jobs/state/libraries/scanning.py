"""Goes through statements that have run, to those among them that changed a library.

It follows loops, conditions and the user's functions. It evaluates a condition or a loop's items
only after a first, dry pass has shown that such a statement depends on them.
"""

from __future__ import annotations

import ast
import itertools
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from jupyterlab_jobs.state.hints import dotted_name
from jupyterlab_jobs.state.libraries.frames import (
    UNKNOWN,
    Frame,
    Lazy,
    Routine,
    UnknownError,
    known,
)
from jupyterlab_jobs.state.libraries.recording import Recorder
from jupyterlab_jobs.state.user_code import ABSENT, attribute

_MOST_ROUNDS = 1000
_DEEPEST = 6
_JUMPS = (ast.Return, ast.Break, ast.Continue)


class Scanner:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._stack: list[Routine] = []
        self._idle: set[tuple[object, ...]] = set()

    def scan(self, node: ast.stmt, frame: Frame) -> ast.stmt | None:
        """Returns the `return`, `break` or `continue` by which it was left."""
        match node:
            case ast.If():
                return self._branch(node, frame)
            case ast.For() | ast.While():
                return self._loop(node, frame)
            case ast.Try(body, _, otherwise, final):
                with self._recorder.within(is_optional=True):
                    jump = self._block(body, frame)
                return self._block([*(() if jump else otherwise), *final], frame) or jump
            case ast.With(items, body):
                for item in items:
                    frame.forget(item)
                return self._block(body, frame)
            case ast.FunctionDef() | ast.ClassDef():
                self._recorder.definition(node, frame)
            case ast.Expr(ast.ListComp(element, [each])):
                test = ast.BoolOp(ast.And(), [ast.Constant(1), ast.Constant(1), *each.ifs])
                inner = ast.If(test, [ast.Expr(element)], [])
                self._loop(ast.For(each.target, each.iter, [inner], []), frame.copy())
            case _:
                self._simple(node, frame)
        frame.bind(node)
        return node if isinstance(node, _JUMPS) else None

    def _block(self, nodes: Iterable[ast.stmt], frame: Frame) -> ast.stmt | None:
        for node in nodes:
            if (jump := self.scan(node, frame)) and not self._recorder.is_dry:
                return jump
        return None

    def _matters(self, nodes: list[ast.stmt], frame: Frame) -> bool:
        before = self._recorder.found
        with self._recorder.within(is_dry=True):
            self._block(nodes, frame.copy())
        return self._recorder.found > before

    def _simple(self, node: ast.stmt, frame: Frame) -> None:
        for part in _in_order(node):
            if isinstance(part, ast.Call):
                is_whole = isinstance(node, ast.Expr) and part is node.value
                self._recorder.call(part, frame, is_result_used=not is_whole)
                self._enter(part, frame)
            elif isinstance(part, ast.Attribute | ast.Subscript) and type(part.ctx) is not ast.Load:
                self._recorder.store(part, frame, node)

    def _enter(self, call: ast.Call, frame: Frame) -> None:
        callee, given = frame.peek(call.func), list(map(frame.later, call.args))
        owner = frame.peek(call.func.value) if isinstance(call.func, ast.Attribute) else ABSENT
        if issubclass(type(callee), type):
            callee, given = attribute(callee, "__init__"), [UNKNOWN, *given]
        elif (
            type(callee) is classmethod
            or attribute(type(owner), getattr(call.func, "attr", "")) is callee
        ):
            given[:0] = [] if type(callee) is staticmethod else [known(owner)]
        routine = frame.routine(callee)
        if not routine or len(self._stack) > _DEEPEST:
            return
        arguments = dict(zip(routine.parameters, given, strict=False))
        arguments |= {each.arg: frame.later(each.value) for each in call.keywords if each.arg}
        routine.frame.bound |= arguments
        homes = (self._recorder.home_of(each.peek()) for each in arguments.values())
        key = (*routine.body[:1], *filter(None, homes))
        if key in self._idle or any(routine.body == each.body for each in self._stack):
            return
        self._stack.append(routine)
        if not self._matters(routine.body, routine.frame):
            self._idle.add(key)
        elif not self._recorder.is_dry:
            self._block(routine.body, routine.frame)
        self._stack.pop()

    def _branch(self, node: ast.If, frame: Frame) -> ast.stmt | None:
        both, jumps = [*node.body, *node.orelse], isinstance(node.body[-1], _JUMPS)
        if self._recorder.is_dry:
            return self._block(both, frame)
        if self._matters(both, frame) or jumps:
            if self._is_once_only(node, frame):
                is_done_first = jumps or not self._matters(node.body, frame)
                return self._block(node.orelse if is_done_first else node.body, frame)
            try:
                is_true = frame.evaluate(ast.UnaryOp(ast.Not(), node.test)) is False
            except UnknownError:
                with self._recorder.within(is_unsure=True):
                    self._block(both, frame)
            else:
                return self._block(node.body if is_true else node.orelse, frame)
        self._bind_lazily(node, frame)
        return None

    def _bind_lazily(self, node: ast.If, frame: Frame) -> None:
        """`if big: n = 8` gives `n` a value that is worked out if a later statement needs it."""
        choice, sides = frame.later(ast.UnaryOp(ast.Not(), node.test)), (frame.copy(), frame.copy())
        for side, block in zip(sides, (node.body, node.orelse), strict=True):
            for each in block:
                side.bind(each)

        def value_of(name: str) -> Any:
            return sides[choice.get()].evaluate(ast.Name(name))

        bound = {n for side in sides for n, v in side.bound.items() if v is not frame.bound.get(n)}
        frame.bound |= {name: Lazy(partial(value_of, name)) for name in bound}

    def _is_once_only(self, node: ast.If, frame: Frame) -> bool:
        """Whether it tests if the change was made already, and so now has another answer."""
        parts = list(ast.walk(node.test))
        scope = self._stack[-1].body if self._stack else []
        flags = {name for each in scope if isinstance(each, ast.Global) for name in each.names}
        flags |= {ast.unparse(t) for each in node.body for t in getattr(each, "targets", ())}
        searched = [
            part.args[0] if isinstance(part, ast.Call) else part.comparators[0]
            for part in parts
            if (isinstance(part, ast.Call) and dotted_name(part.func) in ("hasattr", "getattr"))
            or (isinstance(part, ast.Compare) and isinstance(part.ops[0], ast.In | ast.NotIn))
        ]
        homes = (self._recorder.locate(getattr(each, "func", each), frame) for each in searched)
        is_searched = any(home and home.package not in ("os", "sys") for home in homes)
        return is_searched or not flags.isdisjoint(map(dotted_name, parts))

    def _loop(self, node: ast.For | ast.While, frame: Frame) -> ast.stmt | None:
        vague = frame.copy()
        vague.forget(node)
        if isinstance(node, ast.For):
            for first in getattr(node.iter, "elts", ())[:1]:
                vague.unpack(node.target, frame.later(first))
        items = None
        if self._matters(node.body, vague) and not self._recorder.is_dry:
            items = _items(node.iter, frame) if isinstance(node, ast.For) else None
            if items is None:  # Once is enough for what does not depend on the round.
                frame.forget(node)
                self._block(node.body, frame)
        for item in items or ():
            frame.unpack(node.target, known(item))  # type: ignore[union-attr]
            if isinstance(jump := self._block(node.body, frame), ast.Return | ast.Break):
                return jump if isinstance(jump, ast.Return) else None
        if items is None:
            frame.forget(node)
        return None


def _items(node: ast.expr, frame: Frame) -> list[Any] | None:
    """Only of a plain collection, since going through anything else may do work or use it up."""
    with suppress(UnknownError, TypeError):
        items = frame.evaluate(node)
        is_fresh = type(items) in (zip, enumerate, reversed) and all(
            isinstance(each, ast.Constant) or _items(each, frame) is not None
            for each in getattr(node, "args", [ast.Name("")])
        )
        if is_fresh or (type(items).__module__ == "builtins" and iter(items) is not items):
            found = list(itertools.islice(items, _MOST_ROUNDS + 1))
            return found if len(found) <= _MOST_ROUNDS else None
    return None


def _in_order(node: ast.AST) -> Iterator[ast.AST]:
    """Its parts that are sure to be evaluated, the inner ones first."""
    is_lazy = ast.Lambda | ast.IfExp | ast.BoolOp | ast.ListComp | ast.DictComp | ast.GeneratorExp
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, is_lazy | ast.stmt):
            yield from _in_order(child)
    yield node
