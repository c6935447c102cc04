"""Which objects belong to a library, and which calls change one."""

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

from jupyterlab_jobs.state.digests import attributes_of
from jupyterlab_jobs.state.hints import dotted_name, parse_quietly
from jupyterlab_jobs.state.kinds.definitions import is_importable
from jupyterlab_jobs.state.table import SCALARS
from jupyterlab_jobs.state.user_code import root_of

_REGISTERS = r"(?i).*register.*|install_.+|addfont"
_SETS = (
    r"(?i)_?set.*|add_?[a-z].+|(en|dis)able.*|(un)?patch.*|config.*|init_.+|initiali[sz]e|use_.+"
    r"|(de)?activate|field_size_limit|tzset|umask|captureWarnings|extension|output_notebook"
)
_UPDATES_OPTIONS = r"(?i).+\.(config|options|settings)\.update"
_MUTATORS = {"append", "extend", "insert", "update", "add", "remove", "setdefault", "pop", "clear"}
# What works on the world or on this one process, and what has an adapter of its own.
_OTHER_OWNERS = (
    r"((os|posix)(?!\.umask)|builtins|atexit|signal|faulthandler|resource|threading|asyncio|pdb"
    r"|ipdb|warnings|random|IPython|ipywidgets|jupyterlab_jobs|matplotlib_inline|mlflow|wandb|ray"
    r"|nest_asyncio"
    r"|pyspark|dotenv|torch\.(cuda|distributed)|numpy\.random|pandas\.options|logging\.config"
    r"|sys(?!\.set_int_max_str_digits)|matplotlib\.(pyplot(?!\.(colormaps|register_cmap)))"
    r"|matplotlib\.(use|style|rc.*))(\..*)?"
)
_OTHER_CALLS = (
    r"(?i).*(seed|device|memory_growth|login|download|upload|trace|password).*"
    r"|(fit|train|run|start|stop|main|log|save|write|show|plot|close|connect|mount|load)(_.*)?|init"
    r"|basicConfig|disable|(re)?set_option|set_printoptions|seterr|set_config|setcontext|set_floatx"
    r"|set_(grad_enabled|default_dtype|default_tensor_type|detect_anomaly|rng_state|global_policy)"
    r"|set_float32_matmul_precision|use_deterministic_algorithms"
)


class Home(NamedTuple):
    """Where a library keeps an object: a module, and the attributes that lead from it."""

    module: str
    path: str = ""

    def __str__(self) -> str:
        return ".".join(filter(None, self))

    def child(self, name: str) -> Home:
        return Home(self.module, f"{self.path}.{name}".lstrip("."))

    def get(self) -> Any:
        """A step such as `get_registry()` is called."""
        found: Any = import_module(self.module)
        for step in filter(None, self.path.split(".")):
            found = getattr(found, step[:-2])() if step.endswith("()") else getattr(found, step)
        return found

    @property
    def package(self) -> str:
        return self.module.partition(".")[0]


def home_of(value: Any, imported: Iterable[str], is_own: Callable[[str], bool]) -> Home | None:
    """None for the user's own objects. An instance is looked for in the `imported` modules."""
    cls = type(value)
    if issubclass(cls, types.ModuleType):
        name = str(attributes_of(value).get("__name__"))
        is_library = name in sys.modules and name != "__main__" and not is_own(name)
        return Home(name) if is_library else None
    if issubclass(cls, type | types.FunctionType) and is_importable(value):
        # The table of a generic function is hidden in it, even in a module of the user's.
        is_library = not is_own(value.__module__) or "registry" in attributes_of(value)
        return Home(value.__module__, value.__qualname__) if is_library else None
    if cls in (*SCALARS, object) or cls.__module__ == "__main__":
        return None
    for module in (cls.__module__, *imported):
        if module != "__main__" and not is_own(module):
            for name, member in list(attributes_of(sys.modules.get(module)).items()):
                if member is value and name != "_":
                    return Home(module, name)
    return None


def is_carried_otherwise(home: Home) -> bool:
    return bool(re.fullmatch(_OTHER_OWNERS, str(home)))


def keeps_attributes(owner: Home) -> bool:
    """Whether what is assigned to it belongs to this process, or has an adapter."""
    return bool(re.match(r"(sys|jupyterlab_jobs|pandas\.options)\b|.*get_ipython", str(owner)))


def registers(home: Home) -> bool:
    return bool(re.fullmatch(_REGISTERS, str(home).rpartition(".")[2]))


def is_on_container(home: Home) -> bool:
    owner, _, name = home.path.rpartition(".")
    if name in ("__setitem__", "__delitem__"):
        return True
    is_mutator = bool(owner) and name in _MUTATORS
    return is_mutator and isinstance(
        Home(home.module, owner).get(), MutableSequence | MutableMapping | set
    )


def may_work_on_argument(home: Home) -> bool:
    """Whether only its name, and not its source, says that it changes the library."""
    function = _function_of(home.get())
    return not (function and _changed_packages(function))


def changes_library(home: Home, *, is_result_used: bool) -> bool:
    """By its name, or by what its own source does."""
    name = str(home).rpartition(".")[2]
    is_other = re.fullmatch(_OTHER_CALLS, name) and (name != "disable" or home.module == "logging")
    if is_other or is_carried_otherwise(home):
        return False
    if isinstance(callee := home.get(), type):  # As `xarray.set_options`, which also suits `with`.
        return not is_result_used and is_named_as_change(home)
    if is_result_used:
        return registers(home) or name.startswith(("set_", "field_size_limit", "umask"))
    function = _function_of(callee)
    if is_named_as_change(home):
        return True
    return bool(function and _returns_nothing(function) and _changed_packages(function))


def is_named_as_change(home: Home) -> bool:
    name = str(home).rpartition(".")[2]
    is_named = re.fullmatch(_SETS, name) or re.fullmatch(_UPDATES_OPTIONS, str(home))
    return registers(home) or bool(is_named) or is_on_container(home)


def decorates_for_effect(home: Home) -> bool:
    is_found = registers(home) or _fills_registry(_function_of(home.get()), "self")
    return is_found and not is_carried_otherwise(home)


def registering_hook(cls: type, is_library: Callable[[Any], object]) -> tuple[Any, ...]:
    """If a library noted the class as it was defined: the owner, path and arguments of its hook."""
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


def packages_changed_by(home: Home) -> list[str]:
    """Its own, and others that it patches, as `tqdm.pandas` does."""
    function = _function_of(home.get())
    named = [word for word in re.split(r"[._]", home.path) if word in sys.modules]
    others = {*named, *(_changed_packages(function) if function else ())}
    return [home.package, *sorted(others - {home.package, *sys.stdlib_module_names})]


def _function_of(callee: Any) -> types.FunctionType | None:
    function = getattr(callee, "__func__", callee)
    while type(function) is types.FunctionType and hasattr(function, "__wrapped__"):
        function = function.__wrapped__
    return function if type(function) is types.FunctionType else None


@functools.lru_cache(maxsize=1024)
def _body(function: types.FunctionType) -> list[ast.stmt]:
    """Parsed alone, since a library's whole file may be long."""
    try:
        source = inspect.getsource(function)
    except (OSError, TypeError):
        return []
    node: Any = parse_quietly(f"if 1:\n{source}" if source[0].isspace() else source)
    while node.body and not isinstance(node, ast.FunctionDef):
        node = node.body[0] if hasattr(node.body[0], "body") else ast.Module([], [])
    return list(node.body)


def _returns_nothing(function: types.FunctionType) -> bool:
    """One that returns something may only be filling a cache."""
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
    """Those whose globals or classes its own statements assign to."""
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
            is_module = isinstance(value, types.ModuleType)
            found.add(
                value.__name__
                if is_module
                else value.__module__
                if isinstance(value, type)
                else own
            )
    return frozenset(module.partition(".")[0] for module in found) - {"os", "sys"}


def _changed_roots(node: ast.AST) -> Iterator[str]:
    match node:
        case ast.Attribute(ctx=ast.Store()) | ast.Subscript(ctx=ast.Store()):
            yield root_of(node)
        case ast.Call(ast.Name("setattr"), [owner, *_]):
            yield root_of(owner)
        case ast.Call(ast.Attribute(owner, name)) if name in _MUTATORS and dotted_name(owner):
            yield root_of(owner)
