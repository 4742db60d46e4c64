"""Consistency: rescale the heads so that one pass gives the answer that all orders give together."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Literal

from pydantic import PositiveFloat, PositiveInt

from untilt.biases import option_metrics as figures
from untilt.biases.option_order import OptionOrder
from untilt.deferred import torch
from untilt.edits.changes import Affine
from untilt.methods.drift import Drift
from untilt.methods.method import Fitted, Method, within_guard
from untilt.methods.training import descend
from untilt.model.architecture import Z
from untilt.model.layout import Layout
from untilt.model.model import Model
from untilt.model.packing import Batch
from untilt.model.passes import log_probs
from untilt.verify.guard import Guard

if TYPE_CHECKING:
    from jaxtyping import Float
    from torch import Tensor


class Consistency(Method):
    """The recommended method for option order. It needs no labels, and exports as a plain checkpoint."""

    kinds = ("option_order",)

    method: Literal["consistency"] = "consistency"
    epochs: PositiveInt = 2
    """Passes over the questions."""
    questions_per_step: PositiveInt = 8
    learning_rate: PositiveFloat = 0.02
    temperature: PositiveFloat = 0.3
    """Below 1, the teacher is surer than the cyclic ensemble that it is made from."""

    def _fit(self, model: Model, bias: OptionOrder, guard: Guard, seed: int) -> Fitted:
        questions = bias.movable().unlabelled()
        teacher = (figures.ensemble(questions.table(model, "Asking in every order")) / self.temperature).softmax(-1)
        layers, heads, size = model.head_shape
        per_head, per_channel = (
            torch.zeros(layers, heads, width, device=model.device, requires_grad=True) for width in (1, size)
        )

        def rescale(layer: int, activation: Tensor, _: Layout) -> Tensor:
            return activation * (1 + per_head[layer] + per_channel[layer]).to(activation.device)

        def loss(batch: Batch, indices: list[int]) -> Float[Tensor, "question"]:
            # Normalised over the vocabulary, so that the model keeps answering with an option.
            table = log_probs(model, batch)
            target = teacher[indices, None, : table.shape[-1]].to(table.device)
            return figures.over_orders(-(target * table.clamp(min=figures.IMPOSSIBLE)).sum(-1), table)

        points, drift = model.architecture.points(Z), Drift(model, guard)
        with model.hooked({name: partial(rescale, layer) for layer, name in enumerate(points)}):
            descend(
                model,
                [per_head, per_channel],
                lambda indices: list(questions.select(indices).probes(model)),
                loss,
                drift,
                count=len(questions),
                per_step=self.questions_per_step,
                epochs=self.epochs,
                learning_rate=self.learning_rate,
                seed=seed,
            )
        gains = 1 + per_head.detach() + per_channel.detach()
        changes = [Affine(name, gain, torch.zeros_like(gain)) for name, gain in zip(points, gains, strict=True)]
        summary = (
            f"Rescaled the channels of all {layers * heads} heads, on {len(questions):,} questions without labels."
        )
        return within_guard(model, Fitted(changes, summary), guard)
