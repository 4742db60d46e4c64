"""Consistency: rescale the heads so that each variant of a case gets the answer that all give together."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Literal

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from untilt.biases import TokenBias, Variants
from untilt.deferred import Float, Tensor, torch
from untilt.edits.changes import attached
from untilt.methods.method import Fitted, Method, within_guard
from untilt.model import Model, ModelSpec
from untilt.report.wording import counted
from untilt.verify.guard import Guard

from .kl_penalty import KLPenalty
from .training import Trainer

# The lower layers build the attention sink, and large steps there can undo it for some texts. They join in only when
# the edit settles, with smaller steps. These are the shares of the layers that are frozen.
FROZEN = 0.4, 0.1
# At the full rate, settling cost SmolVLM 13 points of accuracy.
SETTLING_RATE = 4 / 9


class Consistency(Method):
    """Rescales the heads until a case's variants agree. It needs no labels, and exports as a plain checkpoint."""

    requires = (TokenBias, Variants)
    method: Literal["consistency"] = "consistency"
    epochs: PositiveInt = 2
    """Passes over the cases with the unedited model's ensemble as the teacher."""
    settling_epochs: NonNegativeInt = 1
    """Further passes, at a lower rate, with the edited model's own ensemble as the teacher."""
    questions_per_step: PositiveInt = 8
    """Cases in a minibatch. Each is asked in all its variants."""
    learning_rate: PositiveFloat = 0.03
    """Adam's, falling linearly to zero."""
    temperature: PositiveFloat = 0.3
    """Below 1, the teacher is surer than the ensemble that it is made from. Scores are not sharpened."""
    first_layer: NonNegativeInt | None = None
    """The lowest layer that is edited. By default it is 40% of the way up at first, and 10% in settling."""

    def check(self, model: ModelSpec, bias: TokenBias) -> None:
        model.architecture.check_layer(self.first_layer or 0)

    def quick(self, model: Model, bias: Any) -> Method:
        return self.model_copy(update={"epochs": 1, "settling_epochs": 0, "questions_per_step": 4})

    def _fit(self, model: Model, bias: Any, guard: Guard, seed: int) -> Fitted:
        cases, layers = bias.varying().hiding_labels(), model.architecture.n_layers
        trainer = Trainer(model, cases, KLPenalty(model, guard), self.questions_per_step)
        is_free = torch.tensor(cases.may_teach_itself())
        teacher = cases.target(cases.table(model, "Asking every variant"), self.temperature)

        def taught(table: Tensor, indices: list[int]) -> Float[Tensor, "case"]:
            return cases.disagreement(table, teacher[indices])

        def settling(table: Tensor, indices: list[int]) -> Float[Tensor, "case"]:
            """Where the model cannot learn the teacher's answer, it wavers. Now its own ensemble teaches it."""
            target = teacher[indices]
            if is_free[indices].any():
                own = cases.target(table.detach(), self.temperature).cpu()
                target = torch.where(is_free[indices, None], own, target[:, : own.shape[1]])
            return cases.disagreement(table, target)

        first, later = (int(share * layers) if self.first_layer is None else self.first_layer for share in FROZEN)
        changes = trainer.gains(taught, first, self.epochs, self.learning_rate, seed)
        if self.settling_epochs:
            with attached(model, changes):
                more = trainer.gains(
                    settling, later, self.settling_epochs, SETTLING_RATE * self.learning_rate, seed + 1
                )
            earlier = {change.point: change.gain for change in changes}
            changes = [replace(change, gain=earlier.get(change.point, 1) * change.gain) for change in more]
        used = counted(len(cases), "example")
        summary = f"Rescaled the channels of the heads from layer {layers - len(changes)} up, on {used} without labels."
        return within_guard(model, Fitted(changes, summary), guard)
