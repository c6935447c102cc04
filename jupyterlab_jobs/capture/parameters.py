"""A notebook's parameters, by papermill's conventions: a tagged cell, and one injected after it."""

from __future__ import annotations

import ast
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field

from jupyterlab_jobs.capture.notebook_code import CodeCell, Notebook
from jupyterlab_jobs.model.errors import InputError, unknown

_INJECTED = "injected-parameters"
_WORDS = {"true": True, "false": False}


class Untyped(str):
    """A value from a command line. Its look, and the notebook's default, give it a type."""

    __slots__ = ()


@dataclass(frozen=True)
class Injection:
    source: str = ""
    after: int = 0  # the index of the tagged cell
    notices: list[str] = field(default_factory=list)


def inject(notebook: Notebook, parameters: Mapping[str, object]) -> Injection:
    """Refuses whatever the notebook would not see, since it would then run on its defaults."""
    if not parameters:
        return Injection()
    trees = {cell.index: _parsed(cell) for cell in notebook.cells if _INJECTED not in cell.tags}
    tagged = next((cell.index for cell in notebook.cells if "parameters" in cell.tags), -1)
    settable = {
        name for i, tree in trees.items() if i <= tagged for name in _names(tree, ast.Store)
    }
    lines, notices = ["# Parameters"], []
    for name, given in parameters.items():
        if name not in settable:
            raise InputError(_refusal(notebook, name, trees, settable))
        default = _default(name, [tree for index, tree in trees.items() if index <= tagged])
        value = _typed(name, given, default) if isinstance(given, Untyped) else given
        lines.append(f"{name} = {literal(name, value)}")
        if None not in (default, value) and _sort(default) is not _sort(value):
            notices.append(f"{name} is {value!r}, of another type than its default, {default!r}.")
        notices += _pitfalls(name, trees, tagged, parameters)
    return Injection("\n".join(lines), tagged, notices)


def as_argument(value: object) -> str:
    """What `--param` would take for it."""
    return value if isinstance(value, str) else repr(value)


def _refusal(notebook: Notebook, name: str, trees: dict[int, ast.Module], known: set[str]) -> str:
    anywhere = {each for tree in trees.values() for each in _names(tree, ast.Store)}
    if name not in anywhere:
        choices = sorted(known or anywhere)
        return f"{notebook.path} never sets {name}. {unknown('parameter', name, choices)}"
    remedy = (
        "Move it to the cell that is tagged `parameters`."
        if known
        else "Give the cell that sets it the tag `parameters`, in JupyterLab's property inspector."
    )
    return f"{notebook.path} would set {name} again, over the value that is given. {remedy}"


def _pitfalls(
    name: str, trees: dict[int, ast.Module], tagged: int, given: Mapping[str, object]
) -> list[str]:
    found = []
    for index, tree in trees.items():
        for statement in (s for s in tree.body if isinstance(s, ast.Assign | ast.AnnAssign)):
            sets, reads = _names(statement, ast.Store), _names(statement, ast.Load)
            if index > tagged and name in sets and name not in reads:
                found.append(f"Cell {index + 1} sets {name} again, over the value that is given.")
            elif index <= tagged and name in reads and (stale := sets - given.keys()):
                found.append(
                    f"{min(stale)} is computed from the default of {name}, before the given value "
                    "is set. Move it below the cell that is tagged `parameters`."
                )
    return found


def _typed(name: str, text: str, default: object) -> object:
    value: object = _WORDS.get(text.lower(), str(text))
    for parse in (ast.literal_eval, int, float):
        with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            value = parse(text)
            break
    if isinstance(default, str) and not isinstance(value, str | None):
        return str(text)  # so that 007 and 3.10 stay as typed
    if isinstance(default, bool) and isinstance(value, str):  # "no" would count as true
        raise InputError(f"{name} is True or False, not {text!r}.")
    return value


def literal(name: str, value: object) -> str:
    if isinstance(value, float) and str(value) in ("inf", "-inf", "nan"):
        return f"float({str(value)!r})"
    with suppress(ValueError, SyntaxError):
        if ast.literal_eval(repr(value)) == value:
            return repr(value)
    raise InputError(f"The parameter {name} must be a number, text, or a list or dict of those.")


def _default(name: str, trees: list[ast.Module]) -> object:
    """None if it is not written out."""
    default = None
    for statement in (statement for tree in trees for statement in tree.body):
        if isinstance(statement, ast.Assign | ast.AnnAssign) and statement.value:
            targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
            if name in map(ast.unparse, targets):
                with suppress(ValueError, TypeError):
                    default = ast.literal_eval(statement.value)
    return default


def _sort(value: object) -> type:
    return {int: float, tuple: list}.get(type(value), type(value))


def _names(tree: ast.AST, use: type[ast.expr_context]) -> set[str]:
    """Those of the notebook's own namespace, and not a function's."""
    if isinstance(tree, ast.Name):
        return {tree.id} if isinstance(tree.ctx, use) else set()
    if isinstance(tree, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.Lambda):
        return set()
    return {name for child in ast.iter_child_nodes(tree) for name in _names(child, use)}


def _parsed(cell: CodeCell) -> ast.Module:
    try:
        return ast.parse(cell.python)
    except (SyntaxError, ValueError):
        return ast.Module([], [])
