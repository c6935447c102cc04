"""YAML as people write it: any Unicode encoding, values kept as typed, errors with their line."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import yaml

from jupyterlab_jobs.model.errors import InputError, unknown
from jupyterlab_jobs.model.text import read_text

T = TypeVar("T")


@dataclass(frozen=True)
class Value:
    """A place in a YAML file. The reader says what type it expects, so `007` stays `007`."""

    path: Path
    node: yaml.Node

    def error(self, message: str) -> InputError:
        return InputError(f"{self.path}, line {self.node.start_mark.line + 1}: {message}")

    @property
    def is_list(self) -> bool:
        return isinstance(self.node, yaml.SequenceNode)

    def text(self) -> str:
        if not isinstance(self.node, yaml.ScalarNode) or not self.node.value.strip():
            raise self.error("Expected a single value here.")
        return str(self.node.value).strip()

    def parsed(self, parse: Callable[[str], T]) -> T:
        text = self.text()
        try:
            return parse(text)
        except InputError as error:
            raise self.error(str(error)) from None

    def whole_number(self, least: int) -> int:
        text = self.text()
        if not text.isdecimal() or int(text) < least:
            raise self.error(f"Expected a whole number from {least} up, not {text!r}.")
        return int(text)

    def items(self) -> list[Value]:
        """A list, or a lone value as a list of one."""
        if self.is_list:
            return [Value(self.path, node) for node in self.node.value]
        return [] if self._is_empty else [self]

    def mapping(self, allowed: Collection[str] | None = None) -> dict[str, Value]:
        if self._is_empty:
            return {}
        if not isinstance(self.node, yaml.MappingNode):
            raise self.error("Expected `key: value` pairs here.")
        merged: dict[str, Value] = {}
        found: dict[str, Value] = {}
        for key_node, value_node in self.node.value:
            key, value = Value(self.path, key_node), Value(self.path, value_node)
            name = key.text()
            if name == "<<":
                for source in reversed(value.items()):
                    merged |= source.mapping(allowed)
            elif name in found:
                raise key.error(f"The key {name!r} is given twice. Keep one.")
            elif allowed is not None and name not in allowed:
                raise key.error(unknown("key", name, allowed))
            else:
                found[name] = value
        return merged | found

    @property
    def _is_empty(self) -> bool:
        return self.node.tag == "tag:yaml.org,2002:null"


def read_yaml(path: Path) -> Value | None:
    """None if the file holds nothing."""
    try:
        # Text copied from a web page has no-break spaces, which YAML takes for part of a key.
        text = re.sub(
            r"(?m)(^|:|- )[ \xa0]+", lambda found: found[0].replace("\xa0", " "), read_text(path)
        )
        node = yaml.compose(text, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        remedy = " Indent with spaces, not tabs." if r"'\t'" in str(error.problem) else ""
        raise InputError(
            f"{path}{line}: This is not valid YAML: {error.problem}.{remedy}"
        ) from None
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not valid YAML: {error}") from None
    return Value(path, node) if node else None
