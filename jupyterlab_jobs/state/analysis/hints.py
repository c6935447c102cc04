"""Finds the variables, files and modules that code may use in ways other than by a plain name."""

from __future__ import annotations

import ast
import dis
import re
from dataclasses import dataclass, field
from functools import lru_cache
from types import CodeType

from jupyterlab_jobs.state.analysis.syntax import (
    dotted_name,
    imported_modules,
    names_in,
    parse_quietly,
)
from jupyterlab_jobs.state.analysis.user_code import body_of, with_nested

WORD = re.compile(r"[^\W\d]\w*")

_PLACEHOLDER = re.compile(r"\{[^{}]*\}|%(?:\(\w+\))?[-+ #0]*\d*(?:\.\d+)?[sdifgr]")
_NAME_PATTERN = re.compile(r"\**\w[\w*]*")
_CONVERSION = re.compile(r"%[-+ #0]*\d*(?:\.\d+)?[sdifgr]")
_FORMULA = re.compile(r"[\w)]\s*~\s*[\w(*]")
_QUERIED = re.compile(r"(?<!\w)@([\w*]+)")
_SQL = re.compile(r"(?is)\bselect\b.+\bfrom\b|^\s*(?:from|describe|summarize|(?:un)?pivot)\s")
_TABLES = re.compile(
    r"""(?i)\b(?:from|join|describe|summarize|(?:un)?pivot)\s+"""
    r"""("?[\w*]+"?(?:(?:\s+as)?(?:\s+\w+)?\s*,\s*"?[\w*]+"?)*)"""
)
_UNPICKLING = re.compile(
    r"(?i)((\w*pickle|pkl|dill|joblib|torch)\.)?loads?|shelve\.open"
    r"|(.*\.)?(read_pickle|Unpickler|load_from_checkpoint)"
)
_MAX_CODE_LENGTH = 10_000
_EVALUATING_CALLS = {"eval", "exec", "evaluate", "timeit", "repeat", "run", "runctx"}
_NAMESPACE_CALLS = {"globals", "locals", "vars", "dir"}
_NAMESPACE_ATTRIBUTES = {"f_globals", "f_locals", "user_ns", "__globals__"}
_SEARCHING_CALLS = {"unittest.main", "doctest.testmod"}
_COPYING_CALLS = {"list", "tuple", "set", "sorted", "dict", "filter", "map", "enumerate", "iter"}
_MAGIC_CALLS = {"run_line_magic", "run_cell_magic", "system", "getoutput"}
_GLOBAL_READS = {"LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS", "DELETE_GLOBAL"}


@dataclass
class Mentions:
    """The strings and module names in code or data, from which a job's files are found."""

    strings: set[str] = field(default_factory=set)
    modules: set[str] = field(default_factory=set)

    def update(self, other: Mentions) -> None:
        self.strings |= other.strings
        self.modules |= other.modules


@dataclass
class Hints:
    """What code suggests that it will use, besides the names that it plainly reads."""

    mentions: Mentions = field(default_factory=Mentions)
    reads: set[str] = field(default_factory=set)
    """Names that it looks up by a literal string, as in `globals()["x"]`."""
    words: set[str] = field(default_factory=set)
    """Names in code that it hands over as text, such as a formula. `*` stands for any part."""
    templates: set[str] = field(default_factory=set)
    """Patterns such as `fold_*` for f"fold_{i}". They count only if it `evaluates`."""
    chains: set[str] = field(default_factory=set)
    """Dotted names such as `xml.etree.ElementTree`, which may need a submodule."""
    evaluates: bool = False
    """Whether it looks variables up by names that are known only when it runs."""
    lists: bool = False
    """Whether it goes through the names of all variables."""
    unpickles: bool = False
    """Whether it loads a pickle, which may name any class of the notebook."""

    def update(self, other: Hints) -> None:
        self.mentions.update(other.mentions)
        self.reads |= other.reads
        self.words |= other.words
        self.templates |= other.templates
        self.chains |= other.chains
        self.evaluates |= other.evaluates
        self.lists |= other.lists
        self.unpickles |= other.unpickles

    def add_string(self, text: str) -> None:
        self.words |= names_in_embedded_code(text)
        self.mentions.strings.add(text)

    def add_template(self, glob: str) -> None:
        """Add a string with `*` in place of its computed parts."""
        if glob.strip("*"):
            self.add_string(glob)
            self.templates.update(word for word in _NAME_PATTERN.findall(glob) if "*" in word)

    def possible_names(self) -> set[str]:
        """Names, and patterns of names, that the code may look up as text."""
        if not self.evaluates:
            return set(self.words)
        texts = (_CONVERSION.sub(" ", text) for text in self.mentions.strings)
        found = {word for text in texts for word in WORD.findall(text)}
        return found | self.words | self.templates | ({"*"} if self.lists else set())


def names_in_embedded_code(text: str) -> set[str]:
    """The variables of a model formula or a pandas query, and the data frames that SQL selects."""
    if len(text) > _MAX_CODE_LENGTH:
        return set()
    parts = _QUERIED.findall(text) if "@" in text else []
    if "~" in text and _FORMULA.search(text):
        parts.append(text)
    if _SQL.search(text):
        parts += _TABLES.findall(text)
    return set(_NAME_PATTERN.findall(" ".join(parts))) | set(WORD.findall(" ".join(parts)))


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
        elif isinstance(node, ast.Attribute) and (chain := dotted_name(node)):
            hints.chains.add(chain)
        elif isinstance(node, ast.Call):
            _note_evaluation(node, hints)
            hints.unpickles |= _unpickles(node)
        for child in filter(_is_namespace, ast.iter_child_nodes(node)):
            _note_lookup(child, node, hints)
    hints.evaluates |= "__main__" in hints.mentions.modules
    return hints


def _as_glob(node: ast.AST) -> str:
    """The string that an expression builds, with `*` for each part that is not a literal."""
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


def _unpickles(call: ast.Call) -> bool:
    is_allowed = any(keyword.arg == "allow_pickle" for keyword in call.keywords)
    return is_allowed or bool(_UNPICKLING.fullmatch(dotted_name(call.func) or ""))


def _note_evaluation(call: ast.Call, hints: Hints) -> None:
    """Add what a call such as `eval(...)` or `globals().get(...)` may look up."""
    match call:
        case _ if dotted_name(call.func) in _SEARCHING_CALLS:
            hints.evaluates = hints.lists = True
        case ast.Call(ast.Name("eval" | "exec"), [ast.Constant(str(code)), *_]):
            tree = parse_quietly(code.strip())
            hints.update(hints_in(tree))
            hints.reads |= names_in(tree)
        case ast.Call(ast.Name("eval" | "exec")):
            hints.evaluates = True
        case ast.Call(ast.Attribute(owner, "get" | "pop"), [key, *_]) if _is_namespace(owner):
            if isinstance(key, ast.Constant):
                hints.reads.add(str(key.value))
            else:
                hints.evaluates = True
        case ast.Call(ast.Attribute(_, name), [code, *_]) if name in _EVALUATING_CALLS:
            text = _as_glob(code)
            if "*" not in text or isinstance(code, ast.Constant):
                hints.words |= names_in(parse_quietly(text.strip()))
            else:
                is_numexpr = dotted_name(call.func) in ("ne.evaluate", "numexpr.evaluate")
                hints.evaluates |= name == "eval" or is_numexpr or (text != "*" and name != "run")
                hints.words.update(WORD.findall(text) if "(" in text else ())


def _is_namespace(node: ast.AST) -> bool:
    """Whether an expression gives a namespace, as `globals()` does."""
    match node:
        case ast.Call(ast.Name(name), []):
            return name in _NAMESPACE_CALLS
        case ast.Attribute(_, name):
            return name in _NAMESPACE_ATTRIBUTES
        case ast.Subscript(
            ast.Attribute(_, "modules"), ast.Name("__name__") | ast.Constant("__main__")
        ):
            return True
    return False


def _note_lookup(namespace: ast.AST, user: ast.AST, hints: Hints) -> None:
    """Add what the parent node `user` does with a namespace. `in` needs no value."""
    is_names = isinstance(namespace, ast.Call) and dotted_name(namespace.func) == "dir"
    match user:
        case ast.Compare():
            pass
        case ast.Subscript(_, ast.Constant(str(name)), context):
            hints.reads.update([] if isinstance(context, ast.Store) else [name])
        case ast.Subscript(_, _, ast.Store()) | ast.Attribute(_, "update" | "get" | "pop"):
            pass
        case ast.Attribute(_, "items" | "values" | "copy") | ast.Assign() | ast.Dict():
            hints.lists = True
            hints.evaluates |= not is_names
        case ast.For() | ast.comprehension() | ast.Attribute(_, "keys"):
            hints.lists = True
        case ast.Call(ast.Name(name)) if name in _COPYING_CALLS:
            hints.lists = True
            hints.evaluates |= name == "dict"
        case _:
            hints.lists |= is_names
            hints.evaluates |= not is_names


@dataclass(frozen=True)
class CodeFacts:
    """The globals that a function reads and writes, and the hints in its source."""

    reads: tuple[str, ...]
    writes: tuple[str, ...]
    hints: Hints


def facts_about(code: CodeType) -> CodeFacts:
    """Analyse compiled code, using its source too where that is known."""
    return _facts_about(code, code.co_filename)  # Code objects compare equal across files.


@lru_cache(maxsize=4096)
def _facts_about(code: CodeType, filename: str) -> CodeFacts:
    nested = list(with_nested(code))
    steps = [step for each in nested for step in dis.get_instructions(each)]
    reads = dict.fromkeys(step.argval for step in steps if step.opname in _GLOBAL_READS)
    writes = dict.fromkeys(step.argval for step in steps if step.opname == "STORE_GLOBAL")
    definitions = body_of(code)
    hints = hints_in(ast.Module(definitions, []))
    if not definitions:
        for constant in (c for each in nested for c in each.co_consts if isinstance(c, str)):
            hints.add_string(constant)
        hints.mentions.modules.update(s.argval for s in steps if s.opname == "IMPORT_NAME")
        hints.evaluates |= not {"eval", "exec", "globals"}.isdisjoint(reads)
    names = {step.argval for step in steps if step.opcode in dis.hasname}
    hints.evaluates |= "get_ipython" in reads and not names.isdisjoint(_MAGIC_CALLS)
    return CodeFacts(tuple(reads), tuple(writes), hints)
