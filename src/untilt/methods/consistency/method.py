"""Consistency: train a small edit until each variant of a case gets the answer that all give together."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Literal

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt
lazy import torch
lazy from jaxtyping import Float
lazy from torch import Tensor

from untilt.biases import ClassifierCases, Cued, TokenBias, Variants
from untilt.edits.changes import Affine, LowRank, attached
from untilt.errors import InputError
from untilt.methods.method import Cost, Fitted, Method, within_guard
from untilt.model import Model
from untilt.report.wording import counted
from untilt.verify.guard import Guard

from .cue_moments import cue_moments
from .gains import Gains
from .kl_penalty import KLPenalty
from .shifts import MAX_LAYERS, Shifts, cue_points
from .states import StateLoss
from .training import Loss, Trainer

# The lower layers build the attention sink, and large steps there can undo it for some texts. They join in only when
# the edit settles, with smaller steps. These are the shares of the layers that are frozen.
FROZEN = 0.4, 0.1
# At the full rate, settling cost SmolVLM 13 points of accuracy.
SETTLING_RATE = 4 / 9
# At the full rate, a language model's shifts cost three times the perplexity that the guard allows.
LEARNING_RATE, TEXT_SHIFT_RATE = 0.03, 0.015
# Variants of a case: for the teacher's mean, and in one step. New cases and cues teach more than further variants.
TEACHER_VARIANTS, STEP_VARIANTS = 8, 4
# A few cases are seen several times, with new cues each time, and many once.
CASES_SEEN, MAX_EPOCHS = 200, 8
CUE_TOKENS = 4096
# A passage and a reply, unedited, edited and backwards.
PENALTY_TOKENS = 900
# The penalty costs as much as two of the small steps of `shifts`.
STEPS_A_PENALTY = 4


class Consistency(Method):
    """Trains a small edit until a case's variants agree. It needs no labels, and exports as a plain checkpoint."""

    requires = (Variants, TokenBias | ClassifierCases)
    method: Literal["consistency"] = "consistency"
    trains: Literal["gains", "shifts"] | None = None
    """`gains` rescale the heads. `shifts` act on the tokens of a cue, and are the default where variants have one."""
    epochs: PositiveInt | None = None
    """Passes over the cases with the unedited model as the teacher. By default 2. For `shifts`, 1 to 8 to see 200."""
    settling_epochs: NonNegativeInt = 1
    """For `gains`: further passes, at a lower rate, with the edited model's own ensemble as the teacher."""
    questions_per_step: PositiveInt | None = None
    """Cases in a minibatch. By default 8, or for `shifts` 1."""
    learning_rate: PositiveFloat | None = None
    """Adam's, falling linearly to zero. By default 0.03, or for a language model's `shifts` 0.015."""
    temperature: PositiveFloat = 0.3
    """Below 1, the teacher is surer than the ensemble that it is made from. Scores are not sharpened."""
    first_layer: NonNegativeInt | None = None
    """The lowest layer that is edited. By default a causal model's second, or for `gains` 40% of the way up."""

    def check(self, model: Any, bias: Any) -> None:
        if self.trains == "shifts" and not isinstance(bias, Cued):
            raise InputError(f"`trains: shifts` needs variants that differ in a cue, and {bias.kind()} has none.")
        if isinstance(bias, TokenBias):
            model.architecture.check_layer(self.first_layer or 0)
        elif self.trains == "gains" or self.first_layer:
            raise InputError("`trains: gains` and `first_layer` are for language models.")

    def cost(self, bias: Any, tokens: float) -> Cost:
        if isinstance(bias, Cued) and self.trains != "gains":
            epochs = self._shift_epochs(bias)
            penalties = epochs * len(bias) / STEPS_A_PENALTY * PENALTY_TOKENS
            return Cost((1 + 1.7 * epochs) * tokens + penalties + 3 * CUE_TOKENS, 300, 3 * MAX_LAYERS)
        epochs, step = (self.epochs or 2) + self.settling_epochs, self.questions_per_step or 8
        penalties = epochs * len(bias) / step * PENALTY_TOKENS
        return Cost((1 + 1.75 * epochs) * tokens + penalties, step * tokens / len(bias))

    def _shift_epochs(self, cases: Any) -> int:
        return self.epochs or min(max(round(CASES_SEEN / len(cases)), 1), MAX_EPOCHS)

    def quick(self, model: Model, bias: Any) -> Method:
        return self.model_copy(update={"epochs": 1, "settling_epochs": 0, "questions_per_step": 4})

    def _fit(self, model: Any, bias: Any, guard: Guard, seed: int) -> Fitted:
        cases = bias.varying().hiding_labels()
        used = counted(len(cases), "example") + (" with their answers" if cases.is_supervised else " without labels")
        if isinstance(cases, Cued) and self.trains != "gains":
            changes: list[Any] = self._shifts(model, cases, guard, seed)
            summary = f"Shifted the tokens in which the variants differ, through {counted(len(changes), 'MLP')}"
        else:
            changes = self._gains(model, cases, KLPenalty(model, guard), seed)
            summary = f"Rescaled the channels of the heads from layer {model.architecture.n_layers - len(changes)} up"
        return within_guard(model, Fitted(changes, f"{summary}, on {used}."), guard)

    def _teacher(self, model: Any, cases: Any, seed: int) -> tuple[Tensor, float]:
        """Each case's target, and the unedited model's loss."""
        asked = cases.drawn(TEACHER_VARIANTS, seed) if isinstance(cases, Cued) else cases
        teacher = asked.target(table := asked.table(model, "Asking every variant"), self.temperature)
        return teacher, float(asked.disagreement(table, teacher).mean().clamp(min=1e-12))

    def _shifts(self, model: Any, cases: Any, guard: Guard, seed: int) -> list[LowRank]:
        teacher, unit = self._teacher(model, cases, seed)

        def loss(table: Tensor, indices: list[int]) -> Float[Tensor, "case"]:
            """In units of the unedited loss, a small bias is weighed against damage as a large one is."""
            return cases.disagreement(table, teacher[indices]) / unit

        few = cases.affordable(model, CUE_TOKENS, seed)
        shifts = Shifts(model, cue_moments(model, few, guard, cue_points(model, self.first_layer)))
        count = self._shift_epochs(cases)
        epochs = [cases.drawn(STEP_VARIANTS, seed + 1 + epoch) for epoch in range(count)]
        kept = cases.kept_queries(model)
        penalty = KLPenalty(model, guard, with_names=True, kept=kept) if isinstance(cases, TokenBias) else None
        states = StateLoss(model, cases.has_reference())
        trainer = Trainer(model, penalty, self.questions_per_step or 1, STEPS_A_PENALTY, states)
        trainer.train(shifts, epochs, loss, self.learning_rate or (TEXT_SHIFT_RATE if penalty else LEARNING_RATE), seed)
        return shifts.changes()

    def _gains(self, model: Model, cases: Any, penalty: KLPenalty, seed: int) -> list[Affine]:
        def taught(table: Tensor, indices: list[int]) -> Float[Tensor, "case"]:
            return cases.disagreement(table, cases.target(table) if teacher is None else teacher[indices])

        def settling(table: Tensor, indices: list[int]) -> Float[Tensor, "case"]:
            """Where the model cannot learn the teacher's answer, it wavers. Now its own ensemble teaches it."""
            if teacher is None or not is_free[indices].any():
                return taught(table, indices)
            own = cases.target(table.detach(), self.temperature).cpu()
            return cases.disagreement(table, torch.where(is_free[indices, None], own, teacher[indices, : own.shape[1]]))

        def trained(loss: Loss, frozen: float, count: int, rate: float, seed: int) -> list[Affine]:
            first = int(frozen * model.architecture.n_layers) if self.first_layer is None else self.first_layer
            epochs = [
                cases.drawn(STEP_VARIANTS, seed + at) if isinstance(cases, Cued) else cases for at in range(count)
            ]
            Trainer(model, penalty, self.questions_per_step or 8).train(
                gains := Gains(model, first), epochs, loss, rate, seed
            )
            return gains.changes()

        teacher = None if cases.is_supervised else self._teacher(model, cases, seed)[0]
        is_free, full_rate = torch.tensor(cases.may_teach_itself()), self.learning_rate or LEARNING_RATE
        changes = trained(taught, FROZEN[0], self.epochs or 2, full_rate, seed)
        if not self.settling_epochs:
            return changes
        with attached(model, changes):
            more = trained(settling, FROZEN[1], self.settling_epochs, SETTLING_RATE * full_rate, seed + 1)
        earlier = {change.point: change.gain for change in changes}
        return [replace(change, gain=earlier.get(change.point, 1) * change.gain) for change in more]
