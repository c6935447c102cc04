"""In the notebook: find what a job must choose again, and what it could not."""

from __future__ import annotations

import ast
import sys
from collections.abc import Callable, Collection
from typing import Any

from jupyterlab_jobs.state import history
from jupyterlab_jobs.state.digests import Digester
from jupyterlab_jobs.state.hardware import trainers
from jupyterlab_jobs.state.hardware.expressions import (
    BEST_DEVICE,
    best_device,
    device_named,
    evaluate,
    may_probe,
)
from jupyterlab_jobs.state.hardware.plans import NOTEBOOK, Choice, Doubt, Placement, Plan
from jupyterlab_jobs.state.hardware.syntax import names_in, parsed
from jupyterlab_jobs.state.hardware.tracing import Tracer
from jupyterlab_jobs.state.inputs import Input, write_needed
from jupyterlab_jobs.state.kinds.dispatch import is_subclass
from jupyterlab_jobs.state.user_code import ABSENT, own_modules, root_of, source_of, statements_in
from jupyterlab_jobs.state.variables import VariableWriter

# Models that take the best device as they are made, unless they are told one.
_SELF_PLACING = (
    "transformers.pipelines.base:Pipeline",
    "sentence_transformers:SentenceTransformer",
    "stable_baselines3.common.base_class:BaseAlgorithm",
    "fastai.learner:Learner",
    "fastai.data.core:DataLoaders",
)


class Planner:
    def __init__(self, shell: Any, is_own: Callable[[str], bool]) -> None:
        self._shell = shell
        self._digester = Digester(shell, shell.user_ns, {})
        self._runs = _first_and_last(history.runs(shell))
        self._scopes: dict[str, Tracer] = {}
        imported = {module for s in history.statements(shell) for module, _ in s.imports}
        modules = own_modules(is_own) if any(map(is_own, imported)) else []
        sources = {module: source_of(module) for module in modules}
        if not any(map(may_probe, (*sources.values(), *(run.source for run in self._runs)))):
            return
        for module in modules:
            self._scopes[module] = Tracer(module, vars(sys.modules[module]), self._scopes)
        self._scopes[NOTEBOOK] = Tracer(NOTEBOOK, shell.user_ns, self._scopes)
        for module, source in sources.items():
            self._scopes[module].read(statements_in(source))
        for run in self._runs:
            self._scopes[NOTEBOOK].read(run.nodes, is_job=run.is_job)

    def plan(self, names: Collection[str], modules: Collection[str]) -> Plan:
        """For those variables of the notebook, and all of those modules."""
        plan = Plan()
        for scope in self._scopes.values():

            def is_wanted(name: str, scope: Tracer = scope) -> bool:
                return name in names if scope.name == NOTEBOOK else scope.name in modules

            plan.placements += [each for n, each in scope.placements.items() if is_wanted(n)]
            plan.doubts += [each for name, each in scope.doubts.items() if is_wanted(name)]
            plan.caches += [(scope.name, name) for name in scope.caches if is_wanted(name)]
            for target in (each for each in scope.choices if is_wanted(root_of(parsed(each)))):
                self._add_choice(scope, target, plan)
        placed = {each.name for each in plan.placements if each.module == NOTEBOOK}
        for name in sorted(set(names) & self._shell.user_ns.keys() - placed):
            self._add_self_placing(name, plan)
        return plan

    def devices_of(self, names: Collection[str]) -> Plan:
        """The part of a plan that names devices. What else a job found out is its result."""
        scope = self._scopes.get(NOTEBOOK)
        plan = Plan(placements=self.plan(names, ()).placements)
        for target, expression in scope.choices.items() if scope else ():
            is_device = device_named(evaluate(target, self._shell.user_ns))
            if is_device and root_of(parsed(target)) in names:
                plan.choices.append(Choice(NOTEBOOK, target, expression))
        return plan

    def _add_choice(self, scope: Tracer, target: str, plan: Plan) -> None:
        """An expression that no longer gives the target's value reads something that changed."""
        expression = scope.choices[target]
        now, again = (evaluate(each, scope.namespace) for each in (target, expression))
        if now is again or self._digester.value(now) == self._digester.value(again):
            plan.choices.append(Choice(scope.name, target, expression))
        elif scope.name == NOTEBOOK and target not in scope.set_by_jobs and now is not ABSENT:
            name = root_of(parsed(target))
            plan.doubts.append(scope.doubt_about(name, BEST_DEVICE, scope.statements[target]))

    def _add_self_placing(self, name: str, plan: Plan) -> None:
        value = self._shell.user_ns[name]
        is_movable = any(is_subclass(type(value), kind) for kind in _SELF_PLACING)
        is_movable |= is_subclass(type(value), "transformers.modeling_utils:PreTrainedModel")
        fixed = trainers.fixed_device(value)
        if not (is_movable or fixed):
            return
        nodes = (node for run in self._runs for node in run.nodes)
        made = [node for node in nodes if name in history.read_statement(node).stores]
        text = ast.unparse(made[-1]) if made else f"{name} = ..."
        is_told = any(word in text for word in ("'cpu'", "cpu=True", "device=-1"))
        if is_subclass(type(value), "transformers.modeling_utils:PreTrainedModel"):
            is_told |= "device_map='auto'" not in text
        if not is_told and is_movable:
            here = device_named(best_device())
            plan.placements.append(Placement(NOTEBOOK, name, NOTEBOOK, BEST_DEVICE, here))
        elif not is_told:
            plan.doubts.append(Doubt(NOTEBOOK, name, text, BEST_DEVICE, repr(fixed)))


def write_plan(
    shell: Any, variables: VariableWriter, contents: Input, as_they_are: Collection[str]
) -> None:
    """Plan for all that is written, and write what the plan reads."""
    planner, size = Planner(shell, variables.writer.is_own), None
    while size != (size := (len(variables.wanted), len(contents.own_modules))):
        plan = contents.hardware = planner.plan(variables.needed(), contents.own_modules)
        kept = {*as_they_are, *["torch"] * ("torch.set_default_device" in variables.hints.chains)}
        plan.doubts = [d for d in plan.doubts if d.module != NOTEBOOK or d.name not in kept]
        if plan.choices or plan.placements or plan.doubts:
            names, modules = _needs_of(plan)
            for name in sorted(names):
                variables.want(name, "needed to choose the device again")
            variables.hints.mentions.modules |= modules
            write_needed(shell, variables, contents)


def _needs_of(plan: Plan) -> tuple[set[str], set[str]]:
    """The notebook's names, and the modules, that the plan's expressions read."""
    expressions = [(each.module, each.expression) for each in plan.choices]
    expressions += [(each.module, each.expression) for each in plan.doubts]
    expressions += [(each.scope, each.expression) for each in plan.placements]
    names, modules = set(), {module for module, _ in expressions} - {NOTEBOOK}
    for tree in (parsed(text) for module, text in expressions if module == NOTEBOOK):
        names |= names_in(tree)
        for node in ast.walk(tree):
            match node:
                case ast.Subscript(ast.Attribute(_, "modules"), ast.Constant(str(module))):
                    modules.add(module)
    return names, modules


def _first_and_last(runs: list[history.Run]) -> list[history.Run]:
    """Of each cell that was run many times."""
    first = {run.source: at for at, run in reversed(list(enumerate(runs)))}
    last = {run.source: at for at, run in enumerate(runs)}
    return [runs[at] for at in sorted({*first.values(), *last.values()})]
