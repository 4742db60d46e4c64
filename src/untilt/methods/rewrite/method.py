"""`rewrite`: new facts that hold when the model speaks."""

from __future__ import annotations

from typing import Literal

from pydantic import NonNegativeFloat, NonNegativeInt

from untilt.biases import Answers, Subjects
from untilt.edits.changes import attached
from untilt.methods.limits import Limits
from untilt.methods.method import STRENGTHS, Fitted, within_guard
from untilt.methods.rank_one.memit import Memit
from untilt.methods.rank_one.requests import openings
from untilt.methods.rank_one.values import Descent
from untilt.model import Model
from untilt.report.wording import counted
from untilt.verify.guard import Guard

from .correction import corrected_points, corrections

SHARE_FOR_VALUES = 0.75


class Rewrite(Memit):
    """Gives each subject its facts in every setting, and then corrects the tokens that the model still gets wrong."""

    towards_an_answer = Descent(steps=12, learning_rate=0.4, decay=0.35, turns=4, asides=1.5)
    requires = (Answers,)
    varies = True
    method: Literal["rewrite"] = "rewrite"  # type: ignore[assignment]
    preset: None = None
    """There is no published form."""
    general_weight: NonNegativeFloat = 100
    """How many tokens of general text one subject is weighed against. With 0, each is met exactly."""
    corrections: NonNegativeInt = 3
    """Rounds in which late layers are corrected, until every token of every target leads. With 0 there are none."""

    def _later_points(self, model: Model) -> list[str]:
        return corrected_points(model) if self.corrections else []

    def _finished(self, model: Model, bias: Subjects, fitted: Fitted, guard: Guard, seed: int) -> Fitted:
        if not self.corrections:
            return fitted
        # Weakened now, the values can still be made up for. Afterwards the answers would be lost.
        limit = guard.max_perplexity_increase
        fitted = within_guard(
            model, fitted, guard.model_copy(update={"max_perplexity_increase": limit and SHARE_FOR_VALUES * limit})
        )
        forms = bias.contexts(model, range(len(bias)), openings(guard, 1, seed))
        with attached(model, fitted.changes):
            changes, count = corrections(
                model,
                bias.with_examples(form for _, form, _ in forms),
                bias,
                guard,
                self.statistics_tokens,
                self.corrections,
            )
        limits = Limits(model, guard)
        for strength in STRENGTHS if changes else ():
            if limits.breach(both := [*fitted.changes, *(change.scaled(strength) for change in changes)]) is None:
                said = f" Late layers were corrected for {counted(count, 'token')} of the targets"
                said += f", at the {strength:.0%} that the guard allows." if strength < 1 else "."
                return fitted._replace(changes=both, summary=fitted.summary + said)
        return fitted._replace(summary=fitted.summary + " The guard allowed no corrections." * bool(changes))
