"""Enters a call, an assignment or a decorator in the ledger, if it changed a library."""

from __future__ import annotations

import ast
import enum
import inspect
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import PurePath
from typing import Any

from jupyterlab_jobs.state.digests import attributes_of
from jupyterlab_jobs.state.hints import dotted_name
from jupyterlab_jobs.state.libraries import recognising
from jupyterlab_jobs.state.libraries.frames import Frame, UnknownError
from jupyterlab_jobs.state.libraries.ledger import Call, Ledger
from jupyterlab_jobs.state.libraries.recognising import Home
from jupyterlab_jobs.state.table import SCALARS
from jupyterlab_jobs.state.user_code import ABSENT

_SETTINGS = (*SCALARS, tuple, list, dict, set, PurePath, enum.Enum)
_PATCHERS = {"unittest.mock.patch", "unittest.mock.patch.object"}


class Recorder:
    def __init__(self, ledger: Ledger, home_of: Callable[[Any], Home | None]) -> None:
        self._ledger = ledger
        self.home_of = home_of
        self.found = 0
        self.is_dry = self.is_optional = self.is_unsure = False
        """Whether to count only, whether an error was caught, and whether it may not have run."""
        self.importer = ""
        self._seen: Counter[str] = Counter()

    @contextmanager
    def within(self, **settings: Any) -> Iterator[None]:
        before = {name: getattr(self, name) for name in settings}
        vars(self).update(settings)
        try:
            yield
        finally:
            vars(self).update(before)

    def start_statement(self) -> None:
        self._seen.clear()

    def locate(self, node: ast.AST, frame: Frame) -> Home | None:
        """The place in a library that a dotted name stands for."""
        if isinstance(node, ast.Attribute) and (owner := self.locate(node.value, frame)):
            return owner.child(node.attr)
        if isinstance(node, ast.Call) and not (node.args or node.keywords):
            getter = self.locate(node.func, frame)
            is_getter = getter and str(getter).rpartition(".")[2].startswith("get_")
            return getter._replace(path=f"{getter.path}()") if getter and is_getter else None
        value = frame.peek(node)
        is_held = isinstance(node, ast.Attribute) and not inspect.ismodule(frame.peek(node.value))
        return None if is_held else self.home_of(value)

    def call(self, node: ast.Call, frame: Frame, *, is_result_used: bool) -> None:
        home = self.locate(node.func, frame)
        if dotted_name(node.func) in ("setattr", "delattr") or str(home) in _PATCHERS:
            self._set_by_name(node, frame)
        elif home and _holds(recognising.changes_library, home, is_result_used=is_result_used):
            self._record(home, node, frame, node)

    def store(self, target: ast.Attribute | ast.Subscript, frame: Frame, node: ast.stmt) -> None:
        owner = self.locate(target.value, frame)
        if not owner or recognising.keeps_attributes(owner):
            return
        if isinstance(target, ast.Subscript) and recognising.is_carried_otherwise(owner):
            return
        is_deleted = isinstance(target.ctx, ast.Del)
        if isinstance(target, ast.Attribute) and not is_deleted:
            self.found += 1
            if not self.is_dry:
                self._ledger.attributes[owner.child(target.attr)] = None
        elif isinstance(target, ast.Attribute):
            arguments = [target.value, ast.Constant(target.attr)]
            self._record(Home("builtins", "delattr"), ast.Call(target, arguments, []), frame, node)
        else:
            present = ast.Subscript(target.value, target.slice, ast.Load())
            arguments = [target.slice] if is_deleted else [target.slice, present]
            if isinstance(target.slice, ast.Slice):  # The whole list, as it is now.
                whole: Any = ast.parse(f"slice(None), list({ast.unparse(target.value)})").body[0]
                arguments, is_deleted = whole.value.elts, False
            method = owner.child("__delitem__" if is_deleted else "__setitem__")
            self._record(method, ast.Call(target, arguments, []), frame, node)

    def definition(self, node: ast.FunctionDef | ast.ClassDef, frame: Frame) -> None:
        if isinstance(node, ast.ClassDef) and node.bases and not self.is_dry:
            self._subclass(node.name, frame.namespace.get(node.name))
        for decorator in node.decorator_list:
            call = decorator if isinstance(decorator, ast.Call) else None
            home = self.locate(call.func if call else decorator, frame)
            if home and _holds(recognising.decorates_for_effect, home):
                self._record(home, call or ast.Call(decorator, [], []), frame, node)
            elif not home or "patch" in home.path:
                # It may add the function to a class among its arguments or the annotations.
                parts = [*(call.args if call else ()), getattr(node, "args", ast.Pass())]
                self._note_owners([each for part in parts for each in ast.walk(part)], frame)
                routine = frame.routine(frame.peek(call.func if call else decorator))
                if routine:
                    inner = [each for part in routine.body for each in ast.walk(part)]
                    self._note_owners(inner, routine.frame)

    def _subclass(self, name: str, cls: Any) -> None:
        hook = recognising.registering_hook(cls, self.home_of) if inspect.isclass(cls) else ()
        if hook and (owner := self.home_of(hook[0])):
            call = Call(owner.child(hook[1]), hook[2], {}, f"class {name}", [owner.package])
            call.importer, call.is_optional = self.importer, True
            self._ledger.add(f"{call.home}({name})", call)

    def _note_owners(self, nodes: list[ast.AST], frame: Frame) -> None:
        for value in map(frame.peek, nodes):
            is_owner = inspect.ismodule(value) or issubclass(type(value), type)
            if is_owner and (home := self.home_of(value)) and home.module != "builtins":
                self.found += 1
                if not self.is_dry:
                    self._ledger.owners[home] = None

    def _set_by_name(self, node: ast.Call, frame: Frame) -> None:
        match node.args:
            case [ast.Constant(str(target)), *_]:  # as in mock.patch("module.name")
                module, _, path = target.partition(".")
                self._ledger.attributes[Home(module, path)] = None
            case [first, name, *_] if owner := self.locate(first, frame):
                self.found += 1
                if self.is_dry or recognising.keeps_attributes(owner):
                    return
                if dotted_name(node.func) == "delattr":
                    self._record(Home("builtins", "delattr"), node, frame, node)
                    return
                try:
                    self._ledger.attributes[owner.child(str(frame.evaluate(name)))] = None
                except UnknownError:
                    self._ledger.unknown[owner.child("setattr")] = _shown(node)
            case [ast.Name(name), *_] if name in frame.bound and frame.peek(node.args[0]) is ABSENT:
                self.found += self.is_dry  # It may be an item of a loop.

    def _record(self, home: Home, call: ast.Call, frame: Frame, node: ast.AST) -> None:
        self.found += 1
        if self.is_dry:
            return
        try:
            if not _is_for_library(home, call, frame):
                return
            if self.is_unsure:
                raise UnknownError
            arguments, keywords = _arguments(call, frame)
            decorated = [_defined(node, frame)] if hasattr(node, "decorator_list") else []
        except UnknownError:
            self._ledger.unknown[home] = _shown(node)
            return
        if decorated and call not in node.decorator_list:  # type: ignore[attr-defined]
            arguments, decorated = tuple(decorated), []
        owner = self.home_of(arguments[0]) if home.module == "builtins" else None
        packages = [owner.package] if owner else recognising.packages_changed_by(home)
        labels = map(_label, (*arguments, *keywords.items(), *decorated))
        key = f"{home}({', '.join(labels)})"
        made = Call(home, arguments, keywords, _shown(node), packages, decorated, self.importer)
        made.is_optional, made.is_guess = self.is_optional, not recognising.is_named_as_change(home)
        self._seen[key] += not _is_repeat(self._ledger.calls.get(f"{key} {self._seen[key]}"), made)
        self._ledger.add(f"{key} {max(self._seen[key], 1)}", made)


def _holds(test: Callable[..., bool], home: Home, **options: Any) -> bool:
    with suppress(AttributeError, ImportError):  # The statement failed on it too.
        return test(home, **options)
    return False


def _is_for_library(home: Home, call: ast.Call, frame: Frame) -> bool:
    """Unlike `nx.set_node_attributes(graph, ...)`, which changes the user's object."""
    if not call.args or recognising.registers(home) or recognising.is_on_container(home):
        return True
    first: Any = call.args[0]
    first = frame.evaluate(first.value if isinstance(first, ast.Starred) else first)
    is_code = inspect.isroutine(first) or inspect.isclass(first) or inspect.ismodule(first)
    return is_code or isinstance(first, _SETTINGS) or not recognising.may_work_on_argument(home)


def _arguments(call: ast.Call, frame: Frame) -> tuple[tuple[Any, ...], dict[str, Any]]:
    arguments: list[Any] = []
    keywords: dict[str, Any] = {}
    for each in call.args:
        is_many = isinstance(each, ast.Starred)
        arguments += frame.evaluate(each.value) if is_many else [frame.evaluate(each)]  # type: ignore[attr-defined]
    for keyword in call.keywords:
        value = frame.evaluate(keyword.value)
        keywords |= {keyword.arg: value} if keyword.arg else value
    return tuple(arguments), keywords


def _defined(node: Any, frame: Frame) -> Any:
    """The class itself if it still has its name, since its instances may travel too."""
    present: Any = frame.namespace.get(node.name)
    is_class = isinstance(node, ast.ClassDef) and isinstance(present, type)
    return present if is_class and present.__qualname__ == node.name else frame.evaluate(node)


def _label(value: Any) -> str:
    """Tells calls apart, and is the same after a restart."""
    if type(value) in SCALARS:
        return repr(value)[:200]
    if type(value) in (tuple, list):
        return f"[{', '.join(map(_label, value[:20]))}]"
    if inspect.isfunction(value):
        return f"{value.__name__}{list(map(_label, value.__annotations__.values()))}"
    name = attributes_of(value).get("name") or getattr(value, "__name__", None)
    return name if type(name) is str else type(value).__name__


def _is_repeat(earlier: Call | None, call: Call) -> bool:
    parts = (*call.arguments, *call.keywords.values(), *call.decorated)
    return bool(earlier) and all(type(part) in SCALARS for part in parts)


def _shown(node: ast.AST) -> str:
    text = " ".join(ast.unparse(node).split())
    return text if len(text) <= 120 else f"{text[:117]}..."
