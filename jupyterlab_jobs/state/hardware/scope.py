"""Tells which expressions depend on the hardware, given the choices found so far."""

from __future__ import annotations

import ast
import types
from collections.abc import Iterator, Mapping
from typing import Any

from jupyterlab_jobs.state.analysis.syntax import names_in, parse_expression, root_of, variable_of
from jupyterlab_jobs.state.analysis.user_code import body_of, functions_of, resolve, tree_of
from jupyterlab_jobs.state.hardware.expressions import (
    BEST_DEVICE,
    callees_in,
    device_named,
    evaluate,
    is_harmless,
    is_probe,
    names_a_gpu,
    tries_a_gpu,
)
from jupyterlab_jobs.state.hardware.plan import HardwareAssumption
from jupyterlab_jobs.state.introspection import ABSENT


class HardwareScope:
    """The globals of the notebook or of one module. `scopes` holds it and all the others."""

    def __init__(
        self, name: str, namespace: dict[str, Any], scopes: Mapping[str, HardwareScope]
    ) -> None:
        self.name, self.namespace, self._scopes = name, namespace, scopes
        self.choices: dict[str, str] = {}
        """The expression of each target that depends on it, such as `config.device`."""
        self.assumptions: dict[str, HardwareAssumption] = {}
        self._callees: dict[types.FunctionType, list[types.FunctionType]] = {}
        self._reads_cache: dict[tuple[object, ...], bool] = {}

    def _hardware_expressions(
        self, node: ast.AST, keyword: str = ""
    ) -> Iterator[tuple[str, ast.expr]]:
        """A node's largest harmless parts that depend on the hardware.

        Each comes with the keyword under which it is passed, if any.
        """
        for child in ast.iter_child_nodes(node):
            if isinstance(child, ast.keyword):
                yield from self._hardware_expressions(child, child.arg or "")
            elif isinstance(child, ast.expr) and self._is_hardware_expression(child, node):
                yield keyword, child
            else:
                yield from self._hardware_expressions(child)

    def _is_hardware_expression(self, node: ast.expr, parent: ast.AST) -> bool:
        is_callee = isinstance(parent, ast.Call) and node is parent.func
        return (
            not is_callee
            and self._depends(node)
            and self._is_harmless(node)
            and evaluate(ast.unparse(node), self.namespace) is not ABSENT
            and not isinstance(node, ast.Dict | ast.List | ast.Tuple | ast.Starred)
        )

    def _devices_within(self, node: ast.AST) -> Iterator[tuple[HardwareScope, str]]:
        """The devices that a node gets indirectly: in settings, or by a function."""
        for target in [t for t in self.choices if variable_of(t) in names_in(node) - {t}]:
            is_whole = target not in ast.unparse(node) and self._is_passed(target, node)
            if is_whole and device_named(evaluate(target, self.namespace)):
                yield self, target
        for function in self._functions(node):
            scope, body = self._scope_of(function), tree_of(function)
            own = set(function.__code__.co_varnames)
            answers = scope._hardware_expressions(body) if scope._depends(body) else ()
            parts = [p for _, p in answers if own.isdisjoint(names_in(p))]
            devices = [
                text
                for text in map(ast.unparse, parts)
                if device_named(evaluate(text, scope.namespace))
            ]
            is_tried = any(map(tries_a_gpu, ast.walk(body)))
            if devices or is_tried or (scope._depends(body) and names_a_gpu(body)):
                yield scope, devices[0] if devices else BEST_DEVICE

    def _fields_of(self, name: str) -> Iterator[tuple[str, str]]:
        """The attributes that a class sets by the hardware, each with its expression."""
        cls = self._value_of(name)
        if not issubclass(type(cls), type):
            return
        scope = self._scopes.get(cls.__module__, self)
        for owner, _, field in [each.rpartition(".") for each in scope.choices]:
            if owner == cls.__qualname__:
                yield field, self._from_scope(scope, f"{owner}.{field}")
        for function in functions_of(vars(cls).get("__init__"), self._scopes):
            for node in body_of(function.__code__):
                match node:
                    case ast.Assign([ast.Attribute(ast.Name("self"), field)], value):
                        is_closed = names_in(value).isdisjoint(function.__code__.co_varnames)
                        if is_closed and scope._depends(value) and scope._is_harmless(value):
                            yield field, self._from_scope(scope, ast.unparse(value))

    def _from_scope(self, scope: HardwareScope, expression: str) -> str:
        """Rewrite an expression of another scope so that it can be evaluated in this."""
        if scope is self or expression == BEST_DEVICE:
            return expression
        return f"eval({expression!r}, vars(__import__('sys').modules[{scope.name!r}]))"

    def _is_passed(self, target: str, node: ast.AST) -> bool:
        """Whether a node uses the whole object that holds `target`, not just a part."""
        owners = {
            id(n.value) for n in ast.walk(node) if isinstance(n, ast.Attribute | ast.Subscript)
        }
        root = variable_of(target)
        return any(getattr(n, "id", None) == root and id(n) not in owners for n in ast.walk(node))

    def _depends(self, root: ast.AST) -> bool:
        """Whether a node depends on the hardware, itself or by a function that it calls."""
        return any(map(self._reads_hardware, ast.walk(root))) or any(
            self._scope_of(each)._function_reads_hardware(each) for each in self._functions(root)
        )

    def _function_reads_hardware(self, function: types.FunctionType) -> bool:
        key = (function, *self.choices)
        if key not in self._reads_cache:
            nodes = (node for part in body_of(function.__code__) for node in ast.walk(part))
            own = function.__code__.co_varnames
            self._reads_cache[key] = any(
                self._reads_hardware(n) and root_of(n) not in own for n in nodes
            )
        return self._reads_cache[key]

    def _reads_hardware(self, node: ast.AST) -> bool:
        """Whether a node is a probe, or reads a target that was chosen by one."""
        if is_probe(node, self.namespace):
            return True
        if not isinstance(node, ast.Name | ast.Attribute | ast.Subscript):
            return False
        root = root_of(node)
        is_module = issubclass(type(self.namespace.get(root)), types.ModuleType)
        if not is_module and not any(target.startswith(root) for target in self.choices):
            return False
        scope, target = self._owner_of(ast.unparse(node))
        return not isinstance(node.ctx, ast.Store) and target in scope.choices

    def _owner_of(self, target: str) -> tuple[HardwareScope, str]:
        """For `config.DEVICE`, the scope of that module and `DEVICE`."""
        root, _, rest = target.partition(".")
        module = self.namespace.get(root)
        is_module = rest and issubclass(type(module), types.ModuleType)
        scope = self._scopes.get(module.__name__) if is_module else None  # type: ignore[union-attr]
        return scope._owner_of(rest) if scope else (self, target)

    def _functions(self, root: ast.AST) -> list[types.FunctionType]:
        """The user's functions that a node may call, directly or not."""
        found = self._called_in(root, self.namespace)
        for function in found:  # The list grows during the loop.
            if function not in self._callees:
                body = tree_of(function)
                self._callees[function] = self._called_in(body, function.__globals__)
            found += [each for each in self._callees[function] if each not in found]
        return found

    def _called_in(self, root: ast.AST, namespace: dict[str, Any]) -> list[types.FunctionType]:
        callees = callees_in(root, namespace)
        return list(dict.fromkeys(f for each in callees for f in functions_of(each, self._scopes)))

    def _value_of(self, target: str) -> Any:
        return resolve(parse_expression(target), self.namespace)

    def _bodies(self, root: ast.AST) -> list[ast.AST]:
        return [tree_of(each) for each in self._functions(root)]

    def _scope_of(self, function: types.FunctionType) -> HardwareScope:
        return self._scopes[function.__module__]

    def _is_harmless(self, node: ast.AST) -> bool:
        return is_harmless(node, self.namespace, self._scopes)

    def _is_library(self, name: str) -> bool:
        value = self.namespace.get(name)
        return issubclass(type(value), types.ModuleType) and value.__name__ not in self._scopes  # type: ignore[union-attr]
