"""The steps that meet a request, and what the user must be told of them."""

from __future__ import annotations

import os
from collections import defaultdict
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path

from jupyterlab_jobs.blobs.returns import Step
from jupyterlab_jobs.blobs.trees import Kind
from jupyterlab_jobs.model.text.units import format_list

_MOST_NAMED = 5


class Case(Enum):
    CHANGED = (
        "These changed both here and in the job. Yours are untouched, and the job's are beside "
        "them: {}."
    )
    UNSEEN = (
        "The job wrote these without seeing what was here. Yours are untouched, and the job's are "
        "beside them: {}."
    )
    OPEN = (
        "A program here has these open, and would lose its writes if they were replaced. The "
        "job's are beside them: {}. To take the job's, close it and run {again}."
    )
    CUT_OFF = (
        "The job did not complete, and these may be cut off. Yours are untouched, and the job's "
        "shorter ones are beside them: {}. To take the job's, add --force to {again}."
    )
    KEPT = (
        "The job deleted these, but they are kept, since they changed here, are open, or hold "
        "files that it never saw: {}."
    )
    MOVED = "The job moved their folder without seeing these, so they have moved too: {}."
    UNLINKED = "These had other hard links, which keep the old content: {}."
    OUTSIDE = "What the job wrote outside its folder is in {}."
    DELETED = "The job deleted {}. {undo} takes that back."
    REPLACED = "The job did not complete, but replaced {}. {undo} takes that back."
    FORCED = "Your versions of these were replaced: {}. {undo} takes that back."


_IN_REVERSE = {
    Case.CHANGED: "You have changed these since, so the earlier versions are beside them: {}.",
    Case.UNSEEN: "Other files have these names now, so the earlier versions are beside them: {}.",
    Case.OPEN: "A program here has these open, so the earlier versions are beside them: {}.",
    Case.KEPT: "These stay, since they have changed, are open, or hold other files: {}.",
}


@dataclass
class Plan:
    steps: list[Step] = field(default_factory=list)
    settled: list[str] = field(default_factory=list)
    cases: dict[Case, list[Path]] = field(default_factory=lambda: defaultdict(list))
    errors: list[str] = field(default_factory=list)

    @property
    def written(self) -> list[Path]:
        kinds = (Kind.FILE, Kind.LINK)
        return [Path(s.path) for s in self.steps if s.after.kind in kinds or s.moved_from]

    @property
    def changed(self) -> list[Path]:
        """Without the folders that were made or removed."""
        empty = {Kind.FOLDER, Kind.DELETED}
        return [Path(s.path) for s in self.steps if {s.before.kind, s.after.kind} != empty]

    def fail(self, path: Path | str, cause: object) -> None:
        self.errors.append(f"Could not bring back {path}: {cause}")

    def keep_to_additions(self) -> None:
        """With one file missing, another that is replaced or deleted might be its only copy."""
        dropped: set[Path] = set()
        additions = []
        for step in self.steps:
            path = Path(step.path)
            if step.moved_from or step.before.kind is not Kind.DELETED or path.parent in dropped:
                dropped.add(path)
            else:
                additions.append(step)
        self.steps, self.settled = additions, [step.path for step in additions]
        for case in (Case.MOVED, Case.UNLINKED, Case.DELETED, Case.REPLACED, Case.FORCED):
            self.cases.pop(case, None)

    def notices(self, folder: Path, commands: dict[str, str] | None = None) -> list[str]:
        """`commands` are those that the words name. A reverse has none."""
        words = {case: case.value for case in Case} if commands else _IN_REVERSE
        return [
            text.format(
                format_list([os.path.relpath(path, folder) for path in sorted(paths)], _MOST_NAMED),
                **(commands or {}),
            )
            for case, text in words.items()
            if (paths := self.cases.get(case))
        ]
