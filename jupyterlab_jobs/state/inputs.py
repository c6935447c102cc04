"""A job's input: how it is written in the notebook, and loaded wherever it is needed."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from jupyterlab_jobs.blobs import BlobStore
from jupyterlab_jobs.state.diagnosis import unloadable
from jupyterlab_jobs.state.hardware.plans import Plan
from jupyterlab_jobs.state.parcel import Unpacker
from jupyterlab_jobs.state.process import own_modules, withheld
from jupyterlab_jobs.state.process.imports import import_along, output_muted, submodules_named
from jupyterlab_jobs.state.process.own_modules import Attribute, Place
from jupyterlab_jobs.state.process.settings import Group
from jupyterlab_jobs.state.process.turns import Turns
from jupyterlab_jobs.state.process.withheld import Withheld
from jupyterlab_jobs.state.reader import Reader
from jupyterlab_jobs.state.reports import Problem
from jupyterlab_jobs.state.secrecy import holds_secret
from jupyterlab_jobs.state.table import Table
from jupyterlab_jobs.state.unsent import Unsent
from jupyterlab_jobs.state.variables import VariableWriter


@dataclass
class Input:
    """What the units of an input mean."""

    variables: dict[str, int] = field(default_factory=dict)
    attributes: list[Attribute] = field(default_factory=list)
    own_modules: list[str] = field(default_factory=list)
    submodules: list[str] = field(default_factory=list)
    settings: list[Group] = field(default_factory=list)
    adapters: list[int] = field(default_factory=list)
    outputs: list[str] = field(default_factory=list)
    """Which of the variables are the shell's record of earlier results, such as `_`."""
    future_flags: int = 0
    certain: list[str] = field(default_factory=list)
    guessed: list[str] = field(default_factory=list)
    withheld: list[Withheld] = field(default_factory=list)
    hardware: Plan = field(default_factory=Plan)


@dataclass
class Background:
    """What is known of the notebook's past. It does not make one job differ from another."""

    statements: set[str] = field(default_factory=set)
    imports: list[tuple[str, str]] = field(default_factory=list)
    execution_count: int = 1
    cell_numbers: dict[str, int] = field(default_factory=dict)
    names: dict[str, Unsent | None] = field(default_factory=dict)
    """The notebook's variables in their order, with a note on each that was not sent."""
    turns: Turns = field(default_factory=dict)


def with_defaults(stored: Any) -> Any:
    """A stored dataclass, with the fields that the release which stored it did not have."""
    return type(stored)(**vars(stored))


def write_needed(shell: Any, variables: VariableWriter, contents: Input) -> None:
    """Write the wanted variables and the own modules that they reach, until nothing is missing."""

    def write(values: dict[Place, Any]) -> None:
        def on_failure(place: Place, problem: str) -> None:
            contents.withheld.append(
                withheld.as_unpicklable(place, values[place], problem, contents.own_modules)
            )

        contents.attributes += own_modules.write_attributes(
            values, variables, refill=True, on_failure=on_failure
        )

    secrets: dict[Place, Any] = {}
    while True:
        variables.run()
        modules = own_modules.reached(variables, set(contents.own_modules))
        contents.own_modules += modules
        for module in modules:
            own_modules.note_code_of(module, variables)
        values = own_modules.attributes_in(modules)
        secrets |= {at: values.pop(at) for at in list(values) if holds_secret(at.name, values[at])}
        read = withheld.names_read(variables.hints, contents.own_modules) if secrets else ()
        values |= {at: secrets.pop(at) for at in list(secrets) if at.name in read}
        if not modules and not values:
            break
        write(values)
    contents.withheld += [withheld.as_secret(place, value) for place, value in secrets.items()]
    contents.variables = variables.units
    contents.submodules = sorted(submodules_named(variables.hints.chains, shell.user_ns))


class InputLoader:
    def __init__(
        self,
        shell: Any,
        namespace: dict[str, Any],
        store: BlobStore,
        ref: str,
        *,
        relocate: Callable[[str], str] = str,
        source_folder: Path | None = None,
    ) -> None:
        unpacker = Unpacker(store, ref)
        self.contents: Input
        self.background: Background
        self.contents, self.background = map(with_defaults, unpacker.contents)
        self.table = Table()
        self.reader = Reader(
            shell, namespace, unpacker, self.table, relocate=relocate, source_folder=source_folder
        )
        self._namespace = namespace

    def load_all(self) -> list[Problem]:
        """Bind each variable as it loads, since loading the next may run code that reads it."""
        problems = []
        import_along((name.partition(".")[0], name) for name in self.contents.submodules)
        with output_muted():
            for name, unit in self.contents.variables.items():
                try:
                    self._namespace[name] = self.reader.load(unit)
                except Exception as error:
                    problems.append(unloadable(name, error))
            for attribute in self.contents.attributes:
                try:
                    own_modules.restore(attribute, self.reader)
                except Exception as error:
                    problems.append(unloadable(str(attribute.place), error))
        return problems
