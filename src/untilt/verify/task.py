"""The task guard: whether the model still does what it did, on the examples of the bias itself."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import cached_property, partial
from itertools import chain
from typing import Any, Literal, NamedTuple

lazy import torch
lazy from torch import Tensor

from untilt.biases import Bias, Control, TokenBias
from untilt.biases.criteria import CRITERIA, Criterion
from untilt.model import Snapshot

from .bootstrap import interval, resampled
from .guard import Guard, Part

Status = Literal["passed", "failed", "unclear", "not shown", "not checked"]
# Methods use only this share of each limit, so that their edits pass on unseen examples too.
SHARE_FOR_METHODS = 0.75
TASK_TOKENS = 3000


class Check(NamedTuple):
    name: str
    criterion: Criterion
    value: float | None
    status: Status
    """`unclear` is past the limit by an amount that chance could explain."""

    def to_json(self) -> dict[str, Any]:
        criterion = self.criterion
        bound = "at most" if criterion.side > 0 else "at least"
        return {
            "name": self.name,
            "meaning": criterion.meaning,
            "failure": criterion.failure,
            "value": self.value,
            "limit": criterion.limit,
            "shown": "" if self.value is None else criterion.form.format(self.value),
            "allowed": criterion.form and f"{bound} {criterion.form.format(criterion.limit)}",
            "status": self.status,
        }


def task_checks(bias: Bias, before: Tensor, after: Tensor, guard: Guard, share: float = 1) -> list[Check]:
    """From the bias's tables before and after an edit."""
    return _checks(bias, partial(bias.task, before, after), bias.bootstrap_clusters(), guard, share)


def _checks(
    bias: Bias, figures: Callable[[Tensor], dict[str, Tensor]], clusters: Sequence[Hashable], guard: Guard, share: float
) -> list[Check]:
    found, draws = [], None
    for name, [value] in figures(torch.ones(1, len(clusters), dtype=torch.float64)).items():
        criterion = bias.criteria[name]
        if criterion.is_accuracy:
            if guard.max_accuracy_drop is None:
                continue
            criterion = criterion._replace(limit=-guard.max_accuracy_drop)
        side, status = criterion.side, "passed"
        if not value.isfinite():
            status = "not checked"
        elif not criterion.is_harm:
            status = "passed" if value >= criterion.limit else "not shown"
        elif side * (value - criterion.harmless) > share * abs(criterion.limit - criterion.harmless) + 1e-9:
            draws = draws or resampled(figures, clusters)
            status = "failed" if (side * (interval(draws[name]) - criterion.harmless) > 0).all() else "unclear"
        found.append(Check(name, criterion, float(value) if value.isfinite() else None, status))  # type: ignore[arg-type]
    return found


def controls_of(bias: Bias, table: Tensor, guard: Guard, part: Part) -> list[Control]:
    return bias.controls(table, guard.openings(part)) if isinstance(bias, TokenBias) else []


def control_checks(control: Control, before: Tensor, after: Tensor, guard: Guard, share: float = 1) -> list[Check]:
    return _checks(control.prompts, partial(control.figures, before, after), range(len(before)), guard, share)


def harm_to_task(bias: Bias, before: Tensor, after: Tensor, guard: Guard) -> str | None:
    """Why a method must not choose the edit that gave `after`, if it must not."""
    # One pair that is answered differently is no evidence against an edit.
    if not guard.outcome(bias.figures(before), bias.figures(after), slack=100 / len(bias))["passed"]:
        return CRITERIA["accuracy"].failure
    return _failure(task_checks(bias, before, after, guard, SHARE_FOR_METHODS)) if guard.keep_task else None


def _failure(checks: Sequence[Check]) -> str | None:
    return next((check.criterion.failure for check in checks if check.status == "failed"), None)


class Task:
    """Some of the fit examples, with what the model made of them when the fit began. Nothing runs until it is asked."""

    def __init__(self, model: Any, bias: Bias, guard: Guard, seed: int) -> None:
        self._start, self._whole, self._guard, self._seed = Snapshot(model), bias, guard, seed
        self.allowed: list[Any] = []
        """The latest changes that passed the whole guard, which need not be judged again."""

    @cached_property
    def _baseline(self) -> tuple[Bias, Tensor, list[tuple[Control, Tensor]]]:
        with self._start.restored() as model:
            bias = self._whole.hiding_labels().affordable(model, TASK_TOKENS, self._seed)
            controls = controls_of(bias, table := bias.table(model), self._guard, "tune")
            return bias, table, [(control, control.prompts.table(model)) for control in controls]

    def harm(self, guard: Guard) -> str | None:
        """What the model has lost, as it is edited now."""
        model = self._start.model
        if not guard.keep_task and (isinstance(self._whole, TokenBias) or guard.max_accuracy_drop is None):
            return None
        bias, before, controls = self._baseline
        if harm := harm_to_task(bias, before, bias.table(model), guard):
            return harm
        checks = (
            control_checks(one, then, one.prompts.table(model), guard, SHARE_FOR_METHODS) for one, then in controls
        )
        return _failure([*chain.from_iterable(checks)])
