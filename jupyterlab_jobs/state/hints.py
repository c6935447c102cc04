"""What a piece of code suggests about the variables, files and modules it will use."""

from __future__ import annotations

import ast
import dis
import linecache
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from types import CodeType

from jupyterlab_jobs.state.reports import Mentions

WORD = re.compile(r"[^\W\d]\w*")

_PLACEHOLDER = re.compile(r"\{[^{}]*\}|%(?:\(\w+\))?[-+ #0]*\d*(?:\.\d+)?[sdifgr]")
_NAME_PATTERN = re.compile(r"\**\w[\w*]*")
# A model formula, a pandas query, or SQL that may select from a data frame.
_EMBEDDED_CODE = re.compile(r"[\w)]\s*~\s*[\w(]|(?<!\w)@\w|(?is:\bselect\b.+\bfrom\b)")
_EVALUATING_CALLS = {"eval", "exec", "query", "evaluate", "timeit", "repeat", "run", "runctx"}
_NAMESPACE_CALLS = {"globals", "locals", "vars", "dir"}
_NAMESPACE_ATTRIBUTES = {"f_globals", "f_locals", "user_ns", "__globals__"}
_MAGIC_CALLS = {"run_line_magic", "run_cell_magic", "system", "getoutput"}
_GLOBAL_READS = {"LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS", "DELETE_GLOBAL"}


@dataclass
class Hints:
    mentions: Mentions = field(default_factory=Mentions)
    words: set[str] = field(default_factory=set)
    """Words in strings. `*` stands for the open part of a template such as f"fold_{i}"."""
    chains: set[str] = field(default_factory=set)
    """Dotted names such as `xml.etree.ElementTree`, which may need a submodule."""
    evaluates: bool = False
    """Whether the code may look variables up by a name held in a string."""

    def update(self, other: Hints) -> None:
        self.mentions.update(other.mentions)
        self.words |= other.words
        self.chains |= other.chains
        self.evaluates |= other.evaluates

    def add_string(self, text: str) -> None:
        self.words.update(WORD.findall(text))
        self.evaluates |= len(text) < 10_000 and bool(_EMBEDDED_CODE.search(text))
        self.mentions.strings.add(text)

    def add_template(self, glob: str) -> None:
        if glob.strip("*"):
            self.mentions.strings.add(glob)
            self.words.update(word for word in _NAME_PATTERN.findall(glob) if "*" in word)


def hints_in(tree: ast.AST) -> Hints:
    hints = Hints()
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            hints.add_string(node.value)
            if _PLACEHOLDER.search(node.value):
                hints.add_template(_PLACEHOLDER.sub("*", node.value))
        elif isinstance(node, ast.JoinedStr | ast.BinOp):
            hints.add_template(re.sub(r"\*+", "*", _as_glob(node)))
        elif isinstance(node, ast.Import | ast.ImportFrom):
            hints.mentions.modules.update(imported_modules(node))
        elif isinstance(node, ast.Attribute):
            hints.evaluates |= node.attr in _NAMESPACE_ATTRIBUTES
            if chain := dotted_name(node):
                hints.chains.add(chain)
        elif isinstance(node, ast.Call):
            hints.evaluates |= _evaluates(node)
    return hints


def imported_modules(node: ast.Import | ast.ImportFrom) -> list[str]:
    """Every module the statement may import: in `from a import b`, b may be one."""
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    if node.level or not node.module:
        return []
    return [node.module, *(f"{node.module}.{a.name}" for a in node.names if a.name != "*")]


def dotted_name(node: ast.AST) -> str | None:
    if isinstance(node, ast.Name):
        return node.id
    if isinstance(node, ast.Attribute) and (owner := dotted_name(node.value)):
        return f"{owner}.{node.attr}"
    return None


def _as_glob(node: ast.AST) -> str:
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        return node.value
    if isinstance(node, ast.JoinedStr):
        return "".join(map(_as_glob, node.values))
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add):
        return _as_glob(node.left) + _as_glob(node.right)
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Div):
        left, right = _as_glob(node.left), _as_glob(node.right)
        return right if left == "*" else f"{left}/{right}"
    return "*"


def _evaluates(call: ast.Call) -> bool:
    if isinstance(call.func, ast.Name):
        name = call.func.id
        return name in {"eval", "exec"} or (name in _NAMESPACE_CALLS and not call.args)
    if not isinstance(call.func, ast.Attribute) or not call.args:
        return False
    if call.func.attr in {"eval", "query"}:
        return True
    takes_text = _as_glob(call.args[0]) != "*"
    return takes_text and call.func.attr in _EVALUATING_CALLS


@dataclass(frozen=True)
class CodeFacts:
    reads: tuple[str, ...]
    writes: tuple[str, ...]
    hints: Hints


def facts_about(code: CodeType) -> CodeFacts:
    """The globals that compiled code uses, with the hints of its source where that is known."""
    return _facts_about(code, code.co_filename)


@lru_cache(maxsize=4096)
def _facts_about(code: CodeType, filename: str) -> CodeFacts:
    nested = list(_with_nested(code))
    steps = [step for each in nested for step in dis.get_instructions(each)]
    reads = dict.fromkeys(step.argval for step in steps if step.opname in _GLOBAL_READS)
    writes = dict.fromkeys(step.argval for step in steps if step.opname == "STORE_GLOBAL")
    definitions = _definitions_in("".join(linecache.getlines(filename))).get(code.co_firstlineno)
    hints = hints_in(ast.Module(list(definitions or ()), []))
    if not definitions:
        for constant in (c for each in nested for c in each.co_consts if isinstance(c, str)):
            hints.add_string(constant)
        hints.mentions.modules.update(s.argval for s in steps if s.opname == "IMPORT_NAME")
        hints.evaluates |= not {"eval", "exec", "globals"}.isdisjoint(reads)
    hints.evaluates |= "get_ipython" in reads and any(
        s.argval in _MAGIC_CALLS for s in _named(steps)
    )
    return CodeFacts(tuple(reads), tuple(writes), hints)


def _named(steps: Iterable[dis.Instruction]) -> Iterator[dis.Instruction]:
    return (step for step in steps if step.opcode in dis.hasname)


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)


@lru_cache(maxsize=256)
def _definitions_in(source: str) -> dict[int, list[ast.stmt]]:
    """Functions and lambdas by the line that their code object calls its first."""
    found: dict[int, list[ast.stmt]] = {}
    for node in ast.walk(parse_quietly(source)):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            first = min(part.lineno for part in (node, *node.decorator_list))
            has_docstring = ast.get_docstring(node) is not None
            found.setdefault(first, []).extend(node.body[has_docstring:])
        elif isinstance(node, ast.Lambda):
            found.setdefault(node.lineno, []).append(ast.Expr(node.body))
    return found


def parse_quietly(source: str) -> ast.Module:
    """The syntax tree of code that has already been run once, or an empty one."""
    import warnings

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            return ast.parse(source)
        except (SyntaxError, ValueError, RecursionError):
            return ast.Module([], [])
