"""Makes the hardware plan for a job's variables from the code that the notebook has run."""

from __future__ import annotations

import ast
import sys
from collections.abc import Callable, Collection

from jupyterlab_jobs.state.analysis import history
from jupyterlab_jobs.state.analysis.syntax import names_in, parse_expression, variable_of
from jupyterlab_jobs.state.analysis.user_code import imported_own_modules, source_of, statements_in
from jupyterlab_jobs.state.codec.digests import Digester
from jupyterlab_jobs.state.hardware import move
from jupyterlab_jobs.state.hardware.expressions import (
    BEST_DEVICE,
    best_device,
    device_named,
    evaluate,
    may_probe,
)
from jupyterlab_jobs.state.hardware.plan import (
    NOTEBOOK,
    DevicePlacement,
    HardwareAssumption,
    HardwareChoice,
    HardwarePlan,
)
from jupyterlab_jobs.state.hardware.tracer import HardwareTracer
from jupyterlab_jobs.state.introspection import ABSENT, is_subclass
from jupyterlab_jobs.state.session import PythonSession

# Models that take the best device as they are made, unless they are given one.
_SELF_PLACING = (
    "transformers.pipelines.base:Pipeline",
    "sentence_transformers:SentenceTransformer",
    "stable_baselines3.common.base_class:BaseAlgorithm",
    "fastai.learner:Learner",
    "fastai.data.core:DataLoaders",
)


class HardwarePlanner:
    """Traces the notebook and the user's modules, if any of them asks about the hardware."""

    def __init__(self, session: PythonSession, is_own: Callable[[str], bool]) -> None:
        self._session = session
        self._digester = Digester(session, {})
        self._runs = _first_and_last(history.runs(session))
        self._scopes: dict[str, HardwareTracer] = {}
        imported = history.modules_imported(session)
        modules = imported_own_modules(is_own) if any(map(is_own, imported)) else []
        sources = {module: source_of(module) for module in modules}
        if not any(map(may_probe, (*sources.values(), *(run.source for run in self._runs)))):
            return
        for module in modules:
            self._scopes[module] = HardwareTracer(module, vars(sys.modules[module]), self._scopes)
        self._scopes[NOTEBOOK] = HardwareTracer(NOTEBOOK, session.namespace, self._scopes)
        for module, source in sources.items():
            self._scopes[module].read(statements_in(source))
        for run in self._runs:
            self._scopes[NOTEBOOK].read(run.nodes, is_job=run.is_job)

    def plan(self, names: Collection[str], modules: Collection[str]) -> HardwarePlan:
        """The plan for these variables of the notebook, and for all of these modules."""
        plan = HardwarePlan()
        for scope in self._scopes.values():

            def is_wanted(name: str, scope: HardwareTracer = scope) -> bool:
                return name in names if scope.name == NOTEBOOK else scope.name in modules

            plan.placements += [each for n, each in scope.placements.items() if is_wanted(n)]
            plan.assumptions += [
                each for name, each in scope.assumptions.items() if is_wanted(name)
            ]
            plan.caches += [(scope.name, name) for name in scope.caches if is_wanted(name)]
            for target in scope.choices:
                if is_wanted(variable_of(target)):
                    self._add_choice(scope, target, plan)
        placed = {each.name for each in plan.placements if each.module == NOTEBOOK}
        for name in sorted(set(names) & self._session.namespace.keys() - placed):
            self._add_self_placing(name, plan)
        return plan

    def devices_of(self, names: Collection[str]) -> HardwarePlan:
        """The part of a plan that sets devices. Other answers that a job got are results."""
        scope = self._scopes.get(NOTEBOOK)
        plan = HardwarePlan(placements=self.plan(names, ()).placements)
        for target, expression in scope.choices.items() if scope else ():
            is_device = device_named(evaluate(target, self._session.namespace))
            if is_device and variable_of(target) in names:
                plan.choices.append(HardwareChoice(NOTEBOOK, target, expression))
        return plan

    def _add_choice(self, scope: HardwareTracer, target: str, plan: HardwarePlan) -> None:
        """Add a choice, or an assumption if its expression no longer gives its value."""
        expression = scope.choices[target]
        now, again = (evaluate(each, scope.namespace) for each in (target, expression))
        if now is again or self._digester.are_equal(now, again):
            plan.choices.append(HardwareChoice(scope.name, target, expression))
        elif scope.name == NOTEBOOK and target not in scope.set_by_jobs and now is not ABSENT:
            name = variable_of(target)
            plan.assumptions.append(
                scope.assumption_about(name, BEST_DEVICE, scope.statements[target])
            )

    def _add_self_placing(self, name: str, plan: HardwarePlan) -> None:
        """Add a model or a trainer that chose its device as it was made."""
        value = self._session.namespace[name]
        is_pretrained = is_subclass(type(value), "transformers.modeling_utils:PreTrainedModel")
        is_movable = is_pretrained or is_subclass(type(value), *_SELF_PLACING)
        fixed = move.fixed_device(value)
        if not (is_movable or fixed):
            return
        nodes = (node for run in self._runs for node in run.nodes)
        made = [node for node in nodes if name in history.read_statement(node).stores]
        text = ast.unparse(made[-1]) if made else f"{name} = ..."
        has_explicit_device = any(word in text for word in ("'cpu'", "cpu=True", "device=-1"))
        if has_explicit_device or (is_pretrained and "device_map='auto'" not in text):
            return
        if is_movable:
            here = device_named(best_device())
            plan.placements.append(DevicePlacement(NOTEBOOK, name, NOTEBOOK, BEST_DEVICE, here))
        else:
            plan.assumptions.append(
                HardwareAssumption(NOTEBOOK, name, text, BEST_DEVICE, repr(fixed))
            )


def needs_of(plan: HardwarePlan) -> tuple[set[str], set[str]]:
    """The notebook's names, and the modules, that the plan's expressions read."""
    expressions = [(each.module, each.expression) for each in plan.choices]
    expressions += [(each.module, each.expression) for each in plan.assumptions]
    expressions += [(each.scope, each.expression) for each in plan.placements]
    names, modules = set(), {module for module, _ in expressions} - {NOTEBOOK}
    for tree in (parse_expression(text) for module, text in expressions if module == NOTEBOOK):
        names |= names_in(tree)
        for node in ast.walk(tree):
            match node:
                case ast.Subscript(ast.Attribute(_, "modules"), ast.Constant(str(module))):
                    modules.add(module)
    return names, modules


def _first_and_last(runs: list[history.CellRun]) -> list[history.CellRun]:
    """Keep only the first and the last run of each cell."""
    first = {run.source: at for at, run in reversed(list(enumerate(runs)))}
    last = {run.source: at for at, run in enumerate(runs)}
    return [runs[at] for at in sorted({*first.values(), *last.values()})]
