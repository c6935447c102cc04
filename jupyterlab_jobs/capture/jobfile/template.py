"""Fills in the `${VAR}`s of a job file's `cmd`, so that no value is ever read as shell code."""

from __future__ import annotations

import re
import shlex
from collections.abc import Mapping

from jupyterlab_jobs.model.errors import InputError, unknown
from jupyterlab_jobs.model.events import DATASPHERE_PROGRESS_FILE
from jupyterlab_jobs.model.spec import PROJECT_HOME, Template
from jupyterlab_jobs.secrets.placeholders import PLACEHOLDER

_PLAIN = re.compile(r"[\w@%+=:,./-]+")
_TOKEN = re.compile(r"(?s)\$\{(?P<name>[^}]*)\}|\$\(|\\(?!\$\{).|\\\$|.")
_SHELL_EXPANSION = re.compile(r"[#!]?(\w+)[:%#/=?+^,\[].*", re.DOTALL)
# After these the text is read a second time, or by other rules than those of quotes.
_REREAD = re.compile(r"<<(?!<)|`|\$'|\beval\s|\b(ba|da|k|z)?sh(\s+-\S+)*\s+-\w*c\s")
# People write `source` and `&>`, which a plain sh would misread.
_SHELL = (
    f'export JOB_PROGRESS_FILENAME="$PWD/{DATASPHERE_PROGRESS_FILE}"; '
    'command -v bash >/dev/null && exec bash --norc -c "$0"; exec sh -c "$0"'
)


def render_command(template: Template) -> list[str]:
    """Return the command that runs a job file's `cmd`."""
    script = render_script(template)
    if template.import_folders:
        folders = ":".join(f'"$PWD"/{shlex.quote(path)}' for path in template.import_folders)
        script = f'export PYTHONPATH={folders}"${{PYTHONPATH:+:$PYTHONPATH}}"; {script}'
    return ["sh", "-c", _SHELL, script]


def render_script(template: Template, *, for_display: bool = False) -> str:
    """Return `cmd` with its variables filled in.

    A value with special characters is put in a shell variable, whose content is never parsed.
    `for_display` writes each value in its place instead.
    """
    values = template.args | template.inputs | template.outputs | template.data
    script, opened = "", [""]
    assignments: list[str] = []
    for token in _TOKEN.finditer(template.cmd):
        name = token["name"]
        if name is None or opened[-1] == "#" or _is_shell_expansion(name, values):
            _track_nesting(opened, token[0], script)
            # Text copied from a web page has no-break spaces, which would join two words.
            script += " " if token[0] == "\xa0" and opened[-1] in ("", "(") else token[0]
        elif _PLAIN.fullmatch(values[name]) and not re.search(r"\$\w*\Z", script):
            script += values[name]
        elif for_display:
            script += values[name] if opened[-1] in ("'", '"') else shlex.quote(values[name])
        elif reread := _REREAD.search(script):
            raise InputError(
                f"${{{name}}} is {values[name]!r}, which might not stay text after "
                f"{reread[0].strip()!r}. Pass it in `env.vars`, or leave out the inner shell."
            )
        else:
            variable = f"_value{len(assignments) + 1}"
            assignments.append(f"{variable}={_quoted(values[name])}; ")
            form = {'"': "${%s}", "'": "'\"${%s}\"'"}.get(opened[-1], '"${%s}"')
            script += form % variable
    if opened[-1] in ("'", '"') and not _REREAD.search(script):
        raise InputError(f"A {opened[-1]} in the command is never closed. Add the other.")
    return "".join(assignments) + script


def _quoted(value: str) -> str:
    """Quote a value. A placeholder for an earlier job's secret becomes that secret's variable."""
    return re.sub(PLACEHOLDER, r"""'"$\1"'""", shlex.quote(value))


def _is_shell_expansion(name: str, values: Mapping[str, str]) -> bool:
    """Whether `${name}` is for the shell, like `${X:-1}`. Raise if it is an unknown variable."""
    if name in values:
        return False
    if (form := _SHELL_EXPANSION.fullmatch(name)) and form[1] not in values:
        return True
    if name == PROJECT_HOME:
        raise InputError(f"${{{name}}} needs `flags: [attach-project-disk]`.")
    remedy = f" For a variable of the environment, write ${name}." if name.isidentifier() else ""
    raise InputError(unknown("variable", f"${{{name}}}", (f"${{{v}}}" for v in values)) + remedy)


def _track_nesting(opened: list[str], token: str, before: str) -> None:
    """Update `opened`: the quotes, brackets and comment that are open, innermost last."""
    within = opened[-1]
    closing = {"(": ")", "#": "\n"}.get(within, within)
    if token == closing or (within == "'" and token == "\\'"):
        opened.pop()
    elif within in ("'", "#"):
        return
    elif token == "$(":
        opened.append("(")
    elif within != '"' and (token in "'\"(" or (token == "#" and not before[-1:].strip())):
        opened.append(token)
