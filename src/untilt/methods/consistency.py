"""Consistency: rescale the heads so that one pass gives the answer that all orders give together."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Literal

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from untilt.biases import option_metrics as figures
from untilt.biases.option_order import OptionOrder
from untilt.deferred import torch
from untilt.edits.changes import Affine
from untilt.methods.drift import Drift
from untilt.methods.method import Fitted, Method, within_guard
from untilt.methods.training import descend
from untilt.model.architecture import Z
from untilt.model.layout import Layout
from untilt.model.model import Model, Outline
from untilt.model.packing import Batch
from untilt.model.passes import log_probs
from untilt.verify.guard import Guard

if TYPE_CHECKING:
    from jaxtyping import Float
    from torch import Tensor

# The lower layers build the attention sink. Small changes there can undo it for some texts, and bring no gain.
SPARED_SHARE = 0.4
# So much of the probability on the answer tokens may be lost before it counts.
MASS_SLACK = 0.005


class Consistency(Method):
    """The recommended method for option order. It needs no labels, and exports as a plain checkpoint."""

    kinds = ("option_order",)

    method: Literal["consistency"] = "consistency"
    epochs: PositiveInt = 2
    """Passes over the questions."""
    questions_per_step: PositiveInt = 8
    learning_rate: PositiveFloat = 0.03
    temperature: PositiveFloat = 0.3
    """Below 1, the teacher is surer than the cyclic ensemble that it is made from."""
    first_layer: NonNegativeInt | None = None
    """The lowest layer that is edited. By default the lower 40% are left alone."""

    def check(self, model: Outline, bias: OptionOrder) -> None:
        model.architecture.check_layer(self.first_layer or 0)

    def _fit(self, model: Model, bias: OptionOrder, guard: Guard, seed: int) -> Fitted:
        questions = bias.movable().unlabelled()
        unedited = questions.table(model, "Asking in every order")
        teacher = (figures.ensemble(unedited) / self.temperature).softmax(-1)
        least_mass = unedited.clamp(min=figures.IMPOSSIBLE).logsumexp(-1) - MASS_SLACK
        first = int(SPARED_SHARE * model.architecture.n_layers) if self.first_layer is None else self.first_layer
        points = model.architecture.points(Z)[first:]
        layers, (heads, size) = len(points), model.head_shape[1:]
        per_head, per_channel = (
            torch.zeros(layers, heads, width, device=model.device, requires_grad=True) for width in (1, size)
        )

        def rescale(layer: int, activation: Tensor, _: Layout) -> Tensor:
            return activation * (1 + per_head[layer] + per_channel[layer]).to(activation.device)

        def loss(batch: Batch, indices: list[int]) -> Float[Tensor, "question"]:
            table = log_probs(model, batch)
            _, orders, options = table.shape
            target = teacher[indices, None, :options].to(table.device)
            misses = -(target * figures.among_options(table)).sum(-1)
            lost_mass = least_mass[indices, :orders].to(table.device) - table.clamp(min=figures.IMPOSSIBLE).logsumexp(
                -1
            )
            return figures.over_orders(misses + lost_mass.relu(), table)

        drift = Drift(model, guard)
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
            f"Rescaled the channels of the heads from layer {first} up, on {len(questions):,} questions without labels."
        )
        return within_guard(model, Fitted(changes, summary), guard)
