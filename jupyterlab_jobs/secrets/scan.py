"""Finds the secrets that are written out in a job's command, code or parameters."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from itertools import pairwise

from jupyterlab_jobs.model.spec import JobSpec
from jupyterlab_jobs.secrets.patterns import (
    is_example,
    is_secret_argument,
    may_hold_secret,
    secret_settings_in,
    secrets_in,
)
from jupyterlab_jobs.secrets.placeholders import MASK, secrets_pattern

_WORD = r"""(?:"[^"\n]*"|'[^'\n]*'|[^\s;&|'"])+"""
# Programs that take a password where no name says so. Each is matched against the words so far.
_PASSWORD_ARGUMENTS = (
    r"\bcurl .*(?:-u|--user)[ =][^\s:]*:(.+)",
    r"\b(?:mysql|mariadb)\w* (?:.* )?-p(\S+)",
    r"\b(?:sshpass|(?:docker|podman) login(?: .*)?) -p (.+)",
    r"\bwandb login (?:--relogin )?(\w+)",
)
_UNAMBIGUOUS_LENGTH = 12
_VALUE_OF = "VALUEOF{}X"


def secrets_in_spec(spec: JobSpec) -> Iterator[str]:
    index, template = spec.software.index, spec.template
    urls = (package.url for package in spec.software.packages)
    for text in (*spec.software.pip, index.url, *index.extra_urls, *urls, spec.name, spec.desc):
        yield from secrets_in(text or "")
    variables = {name: [value] for name, value in (template.args if template else {}).items()}
    variables |= spec.sweep.values if spec.sweep else {}
    # The expression also holds the values that were not drawn, and the whole of long ones.
    for given in spec.sweep.given if spec.sweep else ():
        name, _, expression = (part.strip() for part in given.partition("="))
        listed = re.findall(
            r"""(?<![\w\])]\[)(?<![\w\])]\()(['"])(.*?)\1(?=\s*[,\])])""", expression
        )
        variables[name] = [*variables.get(name, ()), *(text for _, text in listed)]
    for name, values in variables.items():
        for value in values:
            yield from secrets_in_argument(name, value)
    if spec.cell:
        yield from secrets_in_cell(spec.cell.source)
    elif not (spec.notebook_arguments or spec.serves):  # Their commands are our own text.
        command = [template.cmd] if template else spec.command or []
        yield from _secrets_in_template(command, variables)


def secrets_in_argument(name: str, value: str) -> Iterator[str]:
    if is_secret_argument(name, value):
        yield value
    else:
        yield from _secrets_in_code(value)


def secrets_in_cell(source: str) -> Iterator[str]:
    if not (may_hold_secret(source) or re.search(r"[!%]", source)):
        return
    yield from _secrets_in_code(source)
    is_script = re.match(r"\s*%%(bash|sh|script)\b", source)
    for line in (
        [source] if is_script else re.findall(r"(?m)^(?:[\w, \t]*=)?[ \t]*[!%](.*)", source)
    ):
        yield from _secrets_in_script(re.sub(r"^(?:set_)?env (\w+) ", r"\1=", line))


@lru_cache(maxsize=256)
def mask_cell(source: str) -> str:
    """Mask the secrets in an earlier cell, which is sent only to show its functions' source."""
    if not (found := set(secrets_in_cell(source))):
        return source
    # Line by line, so that the lines keep their numbers. A short secret may be code elsewhere.
    pieces = {piece.strip() for secret in found for piece in secret.splitlines()} - {""}
    long = {piece for piece in pieces if len(piece) >= _UNAMBIGUOUS_LENGTH}
    lines = []
    for line in source.splitlines(keepends=True):
        pattern = secrets_pattern(pieces if may_hold_secret(line) or "!" in line else long)
        lines.append(re.sub(pattern, MASK, line) if pattern else line)
    return "".join(lines)


def _secrets_in_code(text: str) -> Iterator[str]:
    yield from secrets_in(text)
    found = secret_settings_in(text, quoted_only=True)
    yield from (value for value in found if not is_example(value))


def _secrets_in_template(command: list[str], variables: Mapping[str, list[str]]) -> Iterator[str]:
    """Yield a command's secrets. In `--token ${T}` or `--token {t}`, that is the variable."""
    marks = {name: _VALUE_OF.format(number) for number, name in enumerate(variables)}
    for name, mark in marks.items():
        command = [re.sub(rf"\$?\{{{re.escape(name)}\}}", mark, word) for word in command]
    for found in _secrets_in_command(command):
        filled = [name for name, mark in marks.items() if mark in found]
        yield from (value for name in filled for value in variables[name])
        if not filled:
            yield found


def _secrets_in_command(words: list[str]) -> Iterator[str]:
    yield from _secrets_in_words(words)
    for word in words:
        yield from _secrets_in_code(word)
        if " " in word:  # It may be a script, as after `sh -c`.
            yield from _secrets_in_script(word)


def _secrets_in_script(script: str) -> Iterator[str]:
    for line in script.replace("\\\n", " ").splitlines():
        written = re.findall(_WORD, line)
        words = list(map(_unquoted, written))
        for found in _secrets_in_words(words):
            # With quotes or escapes inside it, the script does not hold it as the program gets it.
            holders = (raw for raw, word in zip(written, words, strict=True) if found in word)
            yield from [found] if found in line else (found, *holders)
        for word in words:
            if " " in word and word != line:
                yield from _secrets_in_script(word)


def _secrets_in_words(words: list[str]) -> Iterator[str]:
    for before, word in pairwise(["", *words]):
        if re.fullmatch(r"--?[\w.-]+", before) and is_secret_argument(before, word):
            yield from [] if word.startswith("-") else [word]
        # `--name=value`, `name=value`, or an HTTP header. Brackets after a name would be code.
        setting = re.fullmatch(r"(?:--[\w-]+=)??\+*([\w.-]+)(?:=|: )(?![\w.]+[(\[])(\S+)", word)
        if setting := setting or re.fullmatch(r"(--[\w.-]+)=(.+)", word):
            yield from secrets_in_argument(*setting.groups())
    if re.search(r"curl|mysql|mariadb|sshpass|login", " ".join(words)):
        for end, word in enumerate(words, 1):
            for form in () if " " in word else _PASSWORD_ARGUMENTS:
                found = re.search(rf"{form}\Z", " ".join(words[:end]))
                if found and word.endswith(found[1]) and is_secret_argument("password", found[1]):
                    yield found[1]


def _unquoted(word: str) -> str:
    with suppress(ValueError):
        return "".join(shlex.split(word))
    return word
