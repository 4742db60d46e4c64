"""Tries edits on held-out examples, and says which of two is the better."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

lazy from jaxtyping import Float
lazy from torch import Tensor

from untilt.biases import Bias, TokenBias
from untilt.edits.changes import Change, attached
from untilt.methods.method import Fitted
from untilt.report.wording import counted
from untilt.verify.bootstrap import resampled
from untilt.verify.guard import Guard
from untilt.verify.task import harm_to_task

# Enough to place a candidate in the picture. The one that is chosen then faces the whole guard.
QUICK_GUARD_TOKENS = 768


@dataclass(eq=False)
class Trial:
    label: str
    changes: Sequence[Change]
    summary: str
    left: Float[Tensor, "resample"]
    """How much bias is left, on the held-out examples and on each resample of them."""
    damage: float
    refusal: str | None

    def leads(self, other: Trial, errors: float) -> bool:
        """By more than so many standard errors of the paired difference."""
        gain = (other.left - self.left).nan_to_num()
        return bool(gain[0] > errors * gain[1:].std())

    def beats(self, other: Trial, errors: float) -> bool:
        return self.refusal is None and self.leads(other, errors)


@dataclass
class Trials:
    model: Any
    held: Bias
    guard: Guard
    tried: list[Trial] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._before = self.held.table(self.model, "Measuring held-out examples")
        self.unedited = Trial("no edit", [], "", self._left(self._before), self._damage(self._before)[0], None)

    def run(self, label: str, changes: Sequence[Change], summary: str, *, guarded: bool = False) -> Trial:
        """`guarded` says that the changes were fitted within the whole guard, which a quick look cannot overrule."""
        with attached(self.model, changes):
            table = self.held.table(self.model, f"Trying {label}")
            damage, allowed = self._damage(table)
        # Whatever the limits, an edit that loses the task is not the best one.
        harm = harm_to_task(self.held, self._before, table, self.guard.model_copy(update={"keep_task": True}))
        refusal = harm or (None if allowed or guarded else "past the guard")
        self.tried.append(Trial(label, changes, summary, self._left(table), damage, refusal))
        return self.tried[-1]

    def outcome(self, best: Trial, notes: list[str]) -> Fitted:
        reads_text, meaning = isinstance(self.held, TokenBias), self.held.remaining_meaning
        found = {
            "candidates": [
                {"label": one.label, "bias": float(one.left[0]), "damage": one.damage}
                | {"outcome": "chosen" if one is best else one.refusal or "tried"}
                for one in (self.unedited, *self.tried)
            ],
            "meaning": meaning,
            "limit": self.guard.max_perplexity_increase if reads_text else self.guard.max_accuracy_drop,
            "damage": "perplexity" if reads_text else "accuracy",
        }
        tried = f"{counted(len(self.tried), 'candidate')} on {len(self.held):,} held-out examples"
        moved = f"{meaning.capitalize()} went from {self.unedited.left[0]:.3g} to {best.left[0]:.3g}."
        said = f"Chose {best.label}, of {tried}. {moved} {best.summary}"
        if best is self.unedited:
            said = f"None of {tried} helped within the guard, so no edit was made."
        return Fitted(best.changes, " ".join([said, *notes]), found)

    def _left(self, table: Tensor) -> Float[Tensor, "resample"]:
        return resampled(lambda weights: {"left": self.held.remaining(table, weights)}, self.held.bootstrap_clusters())[
            "left"
        ]

    def _damage(self, table: Tensor) -> tuple[float, bool]:
        if not isinstance(self.held, TokenBias):
            outcome = self.guard.outcome(
                self.held.figures(self._before), self.held.figures(table), 100 / len(self.held)
            )
            return outcome["damage"], outcome["passed"]
        quick = self.guard.lifted().model_copy(update={"tokens": min(self.guard.tokens, QUICK_GUARD_TOKENS)})
        increase, limit = quick.judge(self.model).increase, self.guard.max_perplexity_increase
        # So little text can be off by as much as the limit itself.
        return increase, limit is None or increase <= 2 * limit
