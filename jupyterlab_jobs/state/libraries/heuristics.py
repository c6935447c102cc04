"""Guesses which objects belong to a library, and which calls change one, by names and by source."""

from __future__ import annotations

import ast
import functools
import inspect
import re
import sys
import types
from collections.abc import Callable, Iterable, Iterator, MutableMapping, MutableSequence
from importlib import import_module
from typing import Any, NamedTuple

from jupyterlab_jobs.state.analysis.syntax import dotted_name, parse_quietly, root_of
from jupyterlab_jobs.state.introspection import SCALARS, attributes_of, is_importable

_REGISTERS = r"(?i).*register.*|install_.+|addfont"
_SETS = (
    r"(?i)_?set.*|add_?[a-z].+|(en|dis)able.*|(un)?patch.*|config.*|init_.+|initiali[sz]e|use_.+"
    r"|(de)?activate|field_size_limit|tzset|umask|captureWarnings|extension|output_notebook"
)
_UPDATES_OPTIONS = r"(?i).+\.(config|options|settings)\.update"
_MUTATORS = {"append", "extend", "insert", "update", "add", "remove", "setdefault", "pop", "clear"}
# What acts outside the process or only on this one, and what has an adapter of its own.
_EXCLUDED_OWNERS = re.compile(
    r"((os|posix)(?!\.umask)|builtins|atexit|signal|faulthandler|resource|threading|asyncio|pdb"
    r"|ipdb|warnings|random|IPython|ipywidgets|jupyterlab_jobs|matplotlib_inline|mlflow|wandb|ray"
    r"|nest_asyncio"
    r"|pyspark|dotenv|torch\.(cuda|distributed)|numpy\.random|pandas\.options|logging\.config"
    r"|sys(?!\.set_int_max_str_digits)|matplotlib\.(pyplot(?!\.(colormaps|register_cmap)))"
    r"|matplotlib\.(use|style|rc.*))(\..*)?"
)
_EXCLUDED_CALLS = (
    r"(?i).*(seed|device|memory_growth|login|download|upload|trace|password).*"
    r"|(fit|train|run|start|stop|main|log|save|write|show|plot|close|connect|mount|load)(_.*)?|init"
    r"|basicConfig|disable|(re)?set_option|set_printoptions|seterr|set_config|setcontext|set_floatx"
    r"|set_(grad_enabled|default_dtype|default_tensor_type|detect_anomaly|rng_state|global_policy)"
    r"|set_float32_matmul_precision|use_deterministic_algorithms"
)


class LibraryPath(NamedTuple):
    """Where a library keeps an object: a module, and the attributes that lead from it."""

    module: str
    qualname: str = ""

    def __str__(self) -> str:
        return ".".join(filter(None, self))

    def child(self, name: str) -> LibraryPath:
        return LibraryPath(self.module, f"{self.qualname}.{name}".lstrip("."))

    def get(self) -> Any:
        """The object. A step such as `get_registry()` is called."""
        found: Any = import_module(self.module)
        for step in filter(None, self.qualname.split(".")):
            found = getattr(found, step[:-2])() if step.endswith("()") else getattr(found, step)
        return found

    @property
    def name(self) -> str:
        return str(self).rpartition(".")[2]

    @property
    def package(self) -> str:
        return self.module.partition(".")[0]


def library_path_of(
    value: Any, imported: Iterable[str], is_own: Callable[[str], bool]
) -> LibraryPath | None:
    """Where a library keeps `value`, or None. An instance is looked for in `imported`."""
    cls = type(value)
    if issubclass(cls, types.ModuleType):
        name = str(attributes_of(value).get("__name__"))
        is_library = name in sys.modules and name != "__main__" and not is_own(name)
        return LibraryPath(name) if is_library else None
    if issubclass(cls, type | types.FunctionType) and is_importable(value):
        # The table of a generic function is hidden in it, even in a module of the user's.
        is_library = not is_own(value.__module__) or "registry" in attributes_of(value)
        return LibraryPath(value.__module__, value.__qualname__) if is_library else None
    if cls in (*SCALARS, object) or cls.__module__ == "__main__":
        return None
    for module in (cls.__module__, *imported):
        if module != "__main__" and not is_own(module):
            for name, member in list(attributes_of(sys.modules.get(module)).items()):
                if member is value and name != "_":
                    return LibraryPath(module, name)
    return None


def is_excluded(path: LibraryPath) -> bool:
    """Whether changes to it are never replayed."""
    return bool(_EXCLUDED_OWNERS.fullmatch(str(path)))


def ignores_assignments(owner: LibraryPath) -> bool:
    """Whether assignments to it stay in this process, or have an adapter."""
    return bool(re.match(r"(sys|jupyterlab_jobs|pandas\.options)\b|.*get_ipython", str(owner)))


def registers(path: LibraryPath) -> bool:
    """Whether its name says that it registers something."""
    return bool(re.fullmatch(_REGISTERS, path.name))


def is_on_container(path: LibraryPath) -> bool:
    """Whether it is a method that changes a library's list, dictionary or set."""
    owner, _, name = path.qualname.rpartition(".")
    if name in ("__setitem__", "__delitem__"):
        return True
    is_mutator = bool(owner) and name in _MUTATORS
    return is_mutator and isinstance(
        LibraryPath(path.module, owner).get(), MutableSequence | MutableMapping | set
    )


def may_work_on_argument(path: LibraryPath) -> bool:
    """Whether its source shows no change to a library, so it may change its argument."""
    function = _function_of(path.get())
    return not (function and _changed_packages(function))


def changes_library(path: LibraryPath, *, is_result_used: bool) -> bool:
    """Whether calling it changes a library, judging by its name or its source."""
    is_allowed = path.name == "disable" and path.module != "logging"
    if is_excluded(path) or (re.fullmatch(_EXCLUDED_CALLS, path.name) and not is_allowed):
        return False
    if isinstance(callee := path.get(), type):  # As `xarray.set_options`, which also suits `with`.
        return not is_result_used and is_named_as_change(path)
    if is_result_used:
        return registers(path) or path.name.startswith(("set_", "field_size_limit", "umask"))
    function = _function_of(callee)
    if is_named_as_change(path):
        return True
    return bool(function and _returns_nothing(function) and _changed_packages(function))


def is_named_as_change(path: LibraryPath) -> bool:
    is_named = re.fullmatch(_SETS, path.name) or re.fullmatch(_UPDATES_OPTIONS, str(path))
    return registers(path) or bool(is_named) or is_on_container(path)


def decorates_for_effect(path: LibraryPath) -> bool:
    """Whether it is a decorator that registers what it decorates."""
    is_found = registers(path) or _fills_registry(_function_of(path.get()), "self")
    return is_found and not is_excluded(path)


def registering_hook(cls: type, is_library: Callable[[Any], object]) -> tuple[Any, ...]:
    """The owner, path and arguments of a library's hook that registered the class, if any."""
    metaclass: type = type(cls)
    hook = _function_of(vars(metaclass).get("__init__")) if is_library(metaclass) else None
    calls = (node for node in _nodes(hook) if isinstance(node, ast.Call))
    if any(re.match("register|add_", getattr(call.func, "attr", "")) for call in calls):
        members = {name: value for name, value in vars(cls).items() if not name.startswith("__")}
        return metaclass, "__init__", (cls, cls.__name__, cls.__bases__, members)
    for base in filter(is_library, cls.__mro__[1:]):
        if _fills_registry(_function_of(vars(base).get("__init_subclass__")), "cls"):
            return base, "__init_subclass__.__func__", (cls,)
    return ()


def _fills_registry(function: types.FunctionType | None, owner: str) -> bool:
    """Whether it adds an item to a table of its module, or of its first parameter `owner`."""
    for node in _nodes(function):
        match node:
            case ast.Subscript(table, _, ast.Store()) | ast.Call(ast.Attribute(table, "append")):
                assert function
                root = root_of(table)
                is_global = (
                    root in function.__globals__ and root not in function.__code__.co_varnames
                )
                if is_global or (root == owner and "regist" in ast.unparse(table).lower()):
                    return True
    return False


def _nodes(function: types.FunctionType | None) -> list[ast.AST]:
    return list(ast.walk(ast.Module(_body(function), []))) if function else []


def packages_changed_by(path: LibraryPath) -> list[str]:
    """The packages that a call changes: its own, and any that it patches."""
    function = _function_of(path.get())
    named = [word for word in re.split(r"[._]", path.qualname) if word in sys.modules]
    others = {*named, *(_changed_packages(function) if function else ())}
    return [path.package, *sorted(others - {path.package, *sys.stdlib_module_names})]


def _function_of(callee: Any) -> types.FunctionType | None:
    function = getattr(callee, "__func__", callee)
    while type(function) is types.FunctionType and hasattr(function, "__wrapped__"):
        function = function.__wrapped__
    return function if type(function) is types.FunctionType else None


@functools.lru_cache(maxsize=1024)
def _body(function: types.FunctionType) -> list[ast.stmt]:
    """The statements of a function, parsed alone since a library's whole file may be long."""
    try:
        source = inspect.getsource(function)
    except (OSError, TypeError):
        return []
    node: Any = parse_quietly(f"if 1:\n{source}" if source[0].isspace() else source)
    while node.body and not isinstance(node, ast.FunctionDef):
        node = node.body[0] if hasattr(node.body[0], "body") else ast.Module([], [])
    return list(node.body)


def _returns_nothing(function: types.FunctionType) -> bool:
    """Whether it has no result. A function that has one may only be filling a cache."""
    pending: list[ast.AST] = list(_body(function))
    while pending:
        node = pending.pop()
        if isinstance(node, ast.Return) and node.value and ast.unparse(node.value) != "None":
            return False
        if not isinstance(node, ast.FunctionDef | ast.ClassDef):
            pending += ast.iter_child_nodes(node)
    return True


@functools.lru_cache(maxsize=1024)
def _changed_packages(function: types.FunctionType) -> frozenset[str]:
    """The packages whose globals or classes a function's own statements assign to."""
    nodes = _nodes(function)
    own = str(function.__globals__.get("__name__"))
    owners = {"cls": own}
    for node in nodes:
        if isinstance(node, ast.ImportFrom):
            owners |= {
                a.asname or a.name: own if node.level else str(node.module) for a in node.names
            }
        elif isinstance(node, ast.Import):
            owners |= {a.asname or a.name.partition(".")[0]: a.name for a in node.names}
    found = {own for node in nodes if isinstance(node, ast.Global)}
    for root in (root for node in nodes for root in _changed_roots(node)):
        if root in owners:
            found.add(owners[root])
        elif root in function.__globals__ and root not in function.__code__.co_varnames:
            value = function.__globals__[root]
            if isinstance(value, types.ModuleType):
                found.add(value.__name__)
            else:
                found.add(value.__module__ if isinstance(value, type) else own)
    return frozenset(module.partition(".")[0] for module in found) - {"os", "sys"}


def _changed_roots(node: ast.AST) -> Iterator[str]:
    """The variable that a node assigns into, or calls a mutating method of."""
    match node:
        case ast.Attribute(ctx=ast.Store()) | ast.Subscript(ctx=ast.Store()):
            yield root_of(node)
        case ast.Call(ast.Name("setattr"), [owner, *_]):
            yield root_of(owner)
        case ast.Call(ast.Attribute(owner, name)) if name in _MUTATORS and dotted_name(owner):
            yield root_of(owner)
