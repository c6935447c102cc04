"""`Trials` and `Trial`: the result of a sweep in the notebook.

They can be sent to later jobs, so this module imports nothing else of ours.
"""

from __future__ import annotations

import html
import math
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import TYPE_CHECKING, Any, Literal, Protocol, overload

if TYPE_CHECKING:
    from pandas import DataFrame

_LOWER_IS_BETTER = re.compile(
    r"(?i)loss|err|cost|perplex|latency|regret|(\b|_)(r?msl?e|maeh?|s?mape|nll|ppl|[wc]er|fid)(\b|_)"
)
_HIGHER_IS_BETTER = re.compile(
    r"(?i)acc|score|reward|precision|recall|(\b|_)(f1|auc|auroc|r2|m?ap|m?iou|bleu|ndcg)(\b|_)"
)
_MOST_SHOWN = 30


class TrialLoader(Protocol):
    """Loads the variables of trials. Only the notebook has one."""

    def value(self, job: str) -> Any: ...

    def has_small_value(self, job: str) -> bool: ...

    def variable(self, job: str, name: str) -> Any: ...

    def pull(self, job: str, names: list[str]) -> None: ...

    def rerun_failed(self, sweep_id: str) -> list[Trial]: ...


class _NotebookBound:
    """A base for objects that have a loader in the notebook, and lose it when pickled."""

    _source: TrialLoader | None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_source": None}

    @property
    def _loader(self) -> TrialLoader:
        if not self._source:
            raise LookupError(
                "A trial's variables can be had only in the notebook. Assign what the job needs "
                "to a variable there, or run `%job pull` for the sweep again."
            )
        return self._source


@dataclass(eq=False)
class Trial(_NotebookBound):
    """One combination of parameters, and its outcome. `job` is None if it has not been started."""

    number: int
    params: dict[str, Any]
    status: str
    metrics: dict[str, float]
    job: str | None = None
    error: str | None = None
    seconds: float | None = None
    _source: TrialLoader | None = field(default=None, repr=False)
    _value: list[Any] = field(default_factory=list, repr=False)

    @property
    def value(self) -> Any:
        """The value of the cell's last expression, or None. It is loaded on first use."""
        if not self._value and self.job and self.status == "completed":
            self._value = [self._loader.value(self.job)]
        return self._value[0] if self._value else None

    def get(self, name: str) -> Any:
        """Load a copy of one of its variables. The notebook's are left as they are."""
        return self._loader.variable(self._ended_job(), name)

    def pull(self, *names: str) -> None:
        """Load its variables and files into the notebook, or only the variables that are named."""
        self._loader.pull(self._ended_job(), list(names))

    def _ended_job(self) -> str:
        if not self.job or self.status not in ("completed", "failed", "stopped"):
            raise LookupError(f"Trial {self.number} is {self.status}, and has no variables.")
        return self.job

    def _measure(self, metric: str | None) -> float | None:
        """The number that `best` compares, or None if the trial has none."""
        found = self.metrics.get(metric or "")
        if found is None:
            value = self.value
            found = value.get(metric) if isinstance(value, Mapping) else None
            found = value if metric in (None, "value") and found is None else found
        found = found.item() if getattr(found, "ndim", None) == 0 else found  # type: ignore[union-attr]
        return float(found) if isinstance(found, Real) and not math.isnan(found) else None


class Trials(_NotebookBound, Sequence[Trial]):
    """A sweep's trials, in the order of its grid."""

    def __init__(self, job: str, trials: list[Trial], source: TrialLoader | None = None) -> None:
        self.job = job
        self._trials = trials
        self._source = source
        for trial in trials:
            trial._source = source or trial._source

    @overload
    def __getitem__(self, at: int) -> Trial: ...
    @overload
    def __getitem__(self, at: slice) -> list[Trial]: ...
    def __getitem__(self, at: int | slice) -> Trial | list[Trial]:
        return self._trials[at]

    def __len__(self) -> int:
        return len(self._trials)

    def __iter__(self) -> Iterator[Trial]:
        return iter(self._trials)

    def __repr__(self) -> str:
        return f"<Sweep {self.job}: {len(self._completed)} of {len(self)} trials completed>"

    def _repr_html_(self) -> str:
        return as_html(repr(self)[1:-1], table_of(self._trials))

    @property
    def failed(self) -> list[Trial]:
        return [trial for trial in self if trial.status == "failed"]

    def best(self, metric: str | None = None, mode: Literal["min", "max"] | None = None) -> Trial:
        """The completed trial with the best last value of a metric.

        That is one that it reported, or a key of its `value`, or with None, `value` itself.
        Without `mode` the name decides: a loss or an error is to be low, and a score high.
        """
        if mode not in ("min", "max", None):
            raise ValueError(f'mode is "min" or "max", not {mode!r}.')
        is_reported = any(metric in trial.metrics for trial in self)
        trials = [t for t in self._completed if not is_reported or metric in t.metrics]
        measured = {t: measure for t in trials if (measure := t._measure(metric)) is not None}
        if not measured:
            known = ", ".join(dict.fromkeys(name for trial in self for name in trial.metrics))
            raise LookupError(
                f"No completed trial has a number for {metric or 'its value'}. "
                + (f"They reported: {known}." if known else "Call report(loss=...) in the cell.")
            )
        choose = min if (mode or _mode_of(metric or "value")) == "min" else max
        return choose(measured, key=measured.__getitem__)

    def to_frame(self) -> DataFrame:
        """A row for each trial. Values that are large are left out: `trial.value` loads one."""
        import pandas as pd

        source, completed = self._source, self._completed
        has_values = all(
            t._value or (source and source.has_small_value(t.job or "")) for t in completed
        )
        has_values = has_values and any(trial.value is not None for trial in completed)
        rows = []
        for trial in self:
            row = dict(trial.params)
            facts = {"status": trial.status, **({"value": trial.value} if has_values else {})}
            facts |= {"seconds": trial.seconds, "error": trial.error, "job": trial.job}
            for kind, columns in (("metric", trial.metrics), ("trial", facts)):
                row |= {f"{kind}_{k}" if k in row else k: v for k, v in columns.items()}
            rows.append(row)
        return pd.DataFrame(rows, index=pd.Index([t.number for t in self], name="trial"))

    def rerun_failed(self) -> None:
        """Run again the trials that did not complete, wait for them, and take their results."""
        self._trials = self._loader.rerun_failed(self.job)

    @property
    def _completed(self) -> list[Trial]:
        return [trial for trial in self if trial.status == "completed"]


def table_of(trials: Sequence[Trial], most: int = _MOST_SHOWN) -> list[list[str]]:
    """The rows of a table, with a heading. Of too many, running and failed trials are preferred."""
    urgency = {"running": 0, "starting": 0, "stopping": 0, "failed": 1, "completed": 2}
    chosen = sorted(trials, key=lambda trial: urgency.get(trial.status, 3))[:most]
    metrics = list(dict.fromkeys(name for trial in trials for name in trial.metrics))
    has_errors = any(trial.error for trial in chosen)
    rows = [["Trial", *trials[0].params, "Status", *metrics, "Job", *["Cause"] * has_errors]]
    for trial in sorted(chosen, key=lambda trial: trial.number):
        numbers = (
            f"{trial.metrics[name]:.6g}" if name in trial.metrics else "" for name in metrics
        )
        values = (_shortened(str(value), 40) for value in trial.params.values())
        cause = [_shortened(trial.error or "", 80)] * has_errors
        rows.append([str(trial.number), *values, trial.status, *numbers, trial.job or "", *cause])
    if more := len(trials) - len(chosen):
        rows.append([f"{more:,} more", *[""] * (len(rows[0]) - 1)])
    return rows


def as_html(caption: str, rows: list[list[str]]) -> str:
    def row(tag: str, cells: list[str]) -> str:
        return f"<tr>{''.join(f'<{tag}>{html.escape(cell)}</{tag}>' for cell in cells)}</tr>"

    body = "".join(row("td", cells) for cells in rows[1:])
    return (
        f'<div class="tex2jax_ignore"><p>{html.escape(caption)}</p><table style="margin-left: 0">'
        f"<thead>{row('th', rows[0])}</thead><tbody>{body}</tbody></table></div>"
    )


def _shortened(text: str, most: int) -> str:
    text = " ".join(text.split())
    return text if len(text) <= most else f"{text[: most - 1]}…"


def _mode_of(metric: str) -> str:
    """Guess "min" or "max" from a metric's name, and warn if that is unclear."""
    is_low, is_high = bool(_LOWER_IS_BETTER.search(metric)), bool(_HIGHER_IS_BETTER.search(metric))
    if is_low and re.search(r"(\b|_)neg_", metric):  # as scikit-learn's scorers are
        return "max"
    if is_low == is_high:
        warnings.warn(
            f'The highest {metric} is taken for the best. Give mode="min" or mode="max".',
            stacklevel=3,
        )
    return "min" if is_low and not is_high else "max"
