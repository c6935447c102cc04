"""In the kernel: store what a cell needs."""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Iterable
from dataclasses import astuple, dataclass, field, replace
from types import ModuleType
from typing import TYPE_CHECKING, Any

from jupyterlab_jobs.blobs import BlobStore
from jupyterlab_jobs.model.results import Variable
from jupyterlab_jobs.state import history
from jupyterlab_jobs.state.hardware.checking import refuse_doubts
from jupyterlab_jobs.state.hardware.planning import write_plan
from jupyterlab_jobs.state.hints import Hints
from jupyterlab_jobs.state.inputs import Background, Input, write_needed
from jupyterlab_jobs.state.libraries.choosing import Relevance
from jupyterlab_jobs.state.process import generators
from jupyterlab_jobs.state.process.adapters import REGISTERED
from jupyterlab_jobs.state.process.imports import extended_packages
from jupyterlab_jobs.state.process.settings import Settings, write_adapters
from jupyterlab_jobs.state.process.shared import write_shared
from jupyterlab_jobs.state.process.turns import take_turns
from jupyterlab_jobs.state.reports import Mentions, Problem
from jupyterlab_jobs.state.table import Table, collector_paused
from jupyterlab_jobs.state.tracking import Tracker
from jupyterlab_jobs.state.variables import VariableWriter, definitions_first, is_output
from jupyterlab_jobs.state.writer import Writer

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell


@dataclass
class Sent:
    """A stored input. It keeps the objects that went, so that a result can update them."""

    ref: str
    fingerprint: str
    variables: list[Variable]
    problems: list[Problem]
    notices: list[str]
    settings: list[str]
    mentions: Mentions
    wanted: set[str]
    tracker: Tracker = field(repr=False)

    @collector_paused()
    def watch(self) -> None:
        """Needed if the notebook runs on before the result is applied, and only then."""
        self.tracker.watch()


@collector_paused()
def send(
    shell: InteractiveShell,
    store: BlobStore,
    *,
    reads: Collection[str],
    maybe: Collection[str] = (),
    writes: Collection[str] = (),
    hints: Hints | None = None,
    extra: Collection[str] = (),
    skip: Collection[str] = (),
    classes_apart: bool = False,
    takes_turn: bool = False,
    gpus: int | None = None,
    is_own_module: Callable[[ModuleType], bool],
) -> Sent:
    """`reads`, `maybe`, `writes` and `hints` are those of the cell. Absent names are ignored.

    A job that `takes_turn` draws other random numbers than earlier ones from the same state.
    Raises StateError if the job cannot be given what the notebook would have with its `gpus`.
    """
    namespace, notices = shell.user_ns, list[str]()
    writer = Writer(shell, namespace, store, Table(), is_own_module=is_own_module)
    variables = VariableWriter(shell, writer, follows=True, skip=skip, classes_apart=classes_apart)
    hints = hints or Hints()
    own = Mentions(set(hints.mentions.strings), set(filter(writer.is_own, hints.mentions.modules)))
    variables.hints.update(replace(hints, mentions=own))
    variables.hints.chains |= hints.mentions.modules  # as in `from config import KEY`
    for name in definitions_first([*reads, *extra], namespace):
        variables.want(name, "read by the cell" if name in reads else "asked for with --send")
    variables.run()

    contents = Input(future_flags=shell.compile.flags)
    settings = Settings(shell, writer.is_own, notices.append)
    contents.adapters = write_adapters(REGISTERED, variables, notices.append)
    write_needed(shell, variables, contents)
    write_plan(shell, variables, contents, as_they_are=extra)
    refuse_doubts(contents.hardware, gpus)
    # Libraries that the job may never import do not make it need their modules.
    needed = set(variables.hints.mentions.modules)
    values = settings.current()
    spelled = {*reads, *(part for chain in hints.chains for part in chain.split("."))}
    relevance = Relevance({*needed, *hints.mentions.modules, *_modules_of(writer)}, spelled)
    needed |= (further := relevance.further_modules(values))
    variables.hints.mentions.modules |= further
    contents.settings = settings.write(relevance.choose(values), variables, relevance.is_used)
    relevance.check(settings.libraries.ledger, settings.failures)
    settings.remember(values)
    mentions = variables.hints.mentions
    mentions.modules = {name for name in mentions.modules if name in needed or writer.is_own(name)}
    write_needed(shell, variables, contents)
    mentions.modules.update(contents.own_modules, contents.submodules)
    contents.attributes += write_shared(writer)
    writer.store_memory()

    certain = {*extra, *(name for name in reads if name not in maybe)}
    contents.certain, contents.guessed = sorted(certain), sorted(variables.guessed)
    contents.outputs = [name for name in variables.units if is_output(name, shell)]
    unneeded = variables.guessed | (set(writes) - certain)
    listing = list(map(variables.listing, variables.units))
    background = _background(shell, writer, reads)
    background.names = variables.all_names()
    if takes_turn:
        sent = {group.adapter for group in contents.settings}
        modules = [str(each.module) for each in generators.ADAPTERS if each.name in sent]
        background.turns = take_turns(shell, modules, writer.table.objects)
    return Sent(
        ref=writer.packer.close((contents, background), variables=list(map(astuple, listing))),
        fingerprint=writer.fingerprint(astuple(contents)),
        variables=listing,
        problems=[
            replace(problem, certain=name in certain)
            for name, problem in variables.problems.items()
            if name not in unneeded
        ],
        notices=list(dict.fromkeys(notices)),
        settings=list(dict.fromkeys(group.adapter for group in contents.settings)),
        mentions=mentions,
        wanted=variables.wanted | variables.hints.possible_names(),
        tracker=Tracker(shell, writer, contents, settings, {*writes, *variables.global_writes}),
    )


def _modules_of(writer: Writer) -> set[str]:
    """Arrays and frames travel in ways that mention no module."""
    return {str(cls.__module__) for cls in set(map(type, writer.table.objects))}


def _background(shell: Any, writer: Writer, reads: Iterable[str]) -> Background:
    for_effect = history.imports_for_effect(shell, reads)
    numbers = getattr(shell.compile, "_filename_map", {})
    return Background(
        statements={statement.digest for statement in history.statements(shell)},
        imports=[
            (package, module)
            for module in for_effect
            if not writer.is_own(module) and module.partition(".")[0] not in sys.stdlib_module_names
            for package in sorted(extended_packages(module))
        ],
        execution_count=history.position(shell) - 1,
        cell_numbers={
            key: numbers[filename]
            for key, filename in writer.cell_labels.items()
            if filename in numbers
        },
    )
