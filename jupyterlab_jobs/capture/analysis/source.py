"""Reads a script or a module, without running it, for what it imports and the strings in it."""

from __future__ import annotations

import ast
import re
import shlex
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any


@dataclass
class CodeReferences:
    """The modules that some code imports, and the strings in it that may be paths."""

    imports: set[str] = field(default_factory=set)
    strings: set[str] = field(default_factory=set)
    uses_own_path: bool = False  # It reads `__file__`, so its paths may be relative to that.


def read_source(path: Path) -> CodeReferences:
    """Read a Python or shell file. One that cannot be read or parsed refers to nothing."""
    try:
        status = path.stat()
        return _read(path, status.st_mtime_ns, status.st_size)
    except OSError:
        return CodeReferences()


def split_shell(text: str) -> list[str]:
    """Split shell code into words and operators, or at spaces if a quote is unmatched."""
    lexer = shlex.shlex(text, posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    try:
        return list(lexer)
    except ValueError:
        return text.split()


def shell_words(text: str) -> set[str]:
    """Return a command's words that may be paths, also within `--data=a.csv` or `$DIR/a.csv`."""
    words = set(split_shell(text))
    words |= {word.partition("=")[2] for word in words}
    return {re.sub(r"\$\w+|\$\{\w+\}", "*", word) for word in words if word}


def shell_imports(script: str) -> set[str]:
    """Return the modules that a shell script has Python load, with -m or in inline code."""
    imports = set(re.findall(r"(?:python\S*|torchrun|\*|%?run)\s(?:.*?\s)?-m\s+([\w.]+)", script))
    for word in (*shell_words(script), *map(str.strip, script.splitlines())):
        imports |= read_code(word).imports if "import " in word else set()
    return imports


def is_edited_since_import(module: ModuleType, process_start: float) -> bool:
    """Whether a function that the module holds differs from the one in its file now."""
    try:
        file = vars(module)["__file__"]
        if not file.endswith(".py") or Path(file).stat().st_ctime < process_start:
            return False
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            code = compile(Path(file).read_bytes(), file, "exec", dont_inherit=True)
    except (LookupError, TypeError, AttributeError, OSError, ValueError):
        return False
    except SyntaxError:
        return True
    on_disk = {_code_signature(inner) for inner in _all_code(code)}
    held = list(vars(module).values())
    classes = [value for value in held if issubclass(type(value), type)]
    held += [member for each in classes for member in vars(each).values()]
    return any(
        type(value) is FunctionType
        and value.__code__.co_filename == file
        and _code_signature(value.__code__) not in on_disk
        for value in held
    )


@lru_cache(maxsize=20_000)
def _read(path: Path, *_version: int) -> CodeReferences:
    data = path.read_bytes()
    if path.suffix != ".py":
        script = data.decode(errors="replace")
        return CodeReferences(shell_imports(script), shell_words(script))
    return read_code(data)


def read_code(code: str | bytes) -> CodeReferences:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse(code)
    except (SyntaxError, ValueError, RecursionError):
        return CodeReferences()
    source = CodeReferences()
    for node in ast.walk(tree):
        if isinstance(node, ast.Name):
            source.uses_own_path |= node.id == "__file__"
        elif isinstance(node, ast.Import):
            source.imports.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            source.imports.add(node.module)
        elif isinstance(node, ast.JoinedStr):
            parts = (str(p.value) if isinstance(p, ast.Constant) else "*" for p in node.values)
            source.strings.add(re.sub(r"\*+", "*", "".join(parts)))
        elif isinstance(node, ast.Constant) and isinstance(v := node.value, str) and "\n" not in v:
            source.strings.update((v, re.sub(r"\{[^{}]*\}|%\d*[sd]", "*", v)))
    return source


def _all_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _all_code(inner)


def _code_signature(value: Any) -> Any:
    """Return what identifies a code object, wherever in its file it stands."""
    if isinstance(value, CodeType):
        constants = tuple(map(_code_signature, value.co_consts))
        return value.co_name, value.co_code, value.co_names, constants
    return value if isinstance(value, frozenset) else repr(value)
