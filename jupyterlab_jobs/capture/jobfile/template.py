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
_SHELLS_OWN = re.compile(r"[#!]?(\w+)[:%#/=?+^,\[].*", re.DOTALL)
# After these the text is read a second time, or by other rules than those of quotes.
_REREAD = re.compile(r"<<(?!<)|`|\$'|\beval\s|\b(ba|da|k|z)?sh(\s+-\S+)*\s+-\w*c\s")
# People write `source` and `&>`, which a plain sh would misread.
_SHELL = (
    f'export JOB_PROGRESS_FILENAME="$PWD/{DATASPHERE_PROGRESS_FILE}"; '
    'command -v bash >/dev/null && exec bash --norc -c "$0"; exec sh -c "$0"'
)


def command_of(template: Template) -> list[str]:
    script = script_of(template)
    if template.import_folders:
        folders = ":".join(f'"$PWD"/{shlex.quote(path)}' for path in template.import_folders)
        script = f'export PYTHONPATH={folders}"${{PYTHONPATH:+:$PYTHONPATH}}"; {script}'
    return ["sh", "-c", _SHELL, script]


def script_of(template: Template, *, to_read: bool = False) -> str:
    """A value with special characters goes by way of a shell variable, which is never parsed.

    `to_read` puts each value in its place, for a preview.
    """
    values = template.args | template.inputs | template.outputs | template.data
    script, opened = "", [""]
    held: list[str] = []
    for token in _TOKEN.finditer(template.cmd):
        name = token["name"]
        if name is None or opened[-1] == "#" or _is_the_shells(name, values):
            _track(opened, token[0], script)
            # Text copied from a web page has no-break spaces, which would join two words.
            script += " " if token[0] == "\xa0" and opened[-1] in ("", "(") else token[0]
        elif _PLAIN.fullmatch(values[name]) and not re.search(r"\$\w*\Z", script):
            script += values[name]
        elif to_read:
            script += values[name] if opened[-1] in ("'", '"') else shlex.quote(values[name])
        elif reread := _REREAD.search(script):
            raise InputError(
                f"${{{name}}} is {values[name]!r}, which might not stay text after "
                f"{reread[0].strip()!r}. Pass it in `env.vars`, or leave out the inner shell."
            )
        else:
            variable = f"_value{len(held) + 1}"
            held.append(f"{variable}={_quoted(values[name])}; ")
            form = {'"': "${%s}", "'": "'\"${%s}\"'"}.get(opened[-1], '"${%s}"')
            script += form % variable
    if opened[-1] in ("'", '"') and not _REREAD.search(script):
        raise InputError(f"A {opened[-1]} in the command is never closed. Add the other.")
    return "".join(held) + script


def _quoted(value: str) -> str:
    """An earlier job's secret, of which only the name is known here, is read from its variable."""
    return re.sub(PLACEHOLDER, r"""'"$\1"'""", shlex.quote(value))


def _is_the_shells(name: str, values: Mapping[str, str]) -> bool:
    """Such as `${X:-1}`. Raises for what is neither the shell's nor the file's."""
    if name in values:
        return False
    if (form := _SHELLS_OWN.fullmatch(name)) and form[1] not in values:
        return True
    if name == PROJECT_HOME:
        raise InputError(f"${{{name}}} needs `flags: [attach-project-disk]`.")
    remedy = f" For a variable of the environment, write ${name}." if name.isidentifier() else ""
    raise InputError(unknown("variable", f"${{{name}}}", (f"${{{v}}}" for v in values)) + remedy)


def _track(opened: list[str], token: str, before: str) -> None:
    """Keeps the quotes, brackets and comment that are open, innermost last."""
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
