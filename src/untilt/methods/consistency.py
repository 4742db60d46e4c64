"""Consistency: rescale the heads so that one pass gives the answer that all orders give together."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Literal, NamedTuple

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from untilt.biases import option_metrics as figures
from untilt.biases.option_order import OptionOrder
from untilt.deferred import torch
from untilt.edits.changes import Affine, attached
from untilt.methods.drift import Drift
from untilt.methods.method import Fitted, Method, within_guard
from untilt.methods.training import descend
from untilt.model.architecture import Z
from untilt.model.layout import Layout
from untilt.model.model import Model, Outline
from untilt.model.passes import log_probs
from untilt.report.wording import counted
from untilt.verify.guard import Guard

if TYPE_CHECKING:
    from jaxtyping import Float
    from torch import Tensor

# The lower layers build the attention sink, and large steps there can undo it for some texts. They join in only when
# the edit settles, with smaller steps. These are the shares of the layers that are spared.
SPARED_AT_FIRST, SPARED_IN_SETTLING = 0.4, 0.1
# So much of the probability on the answer tokens may be lost before it counts.
MASS_SLACK = 0.005
SETTLING_RATE = 4 / 9


class _Phase(NamedTuple):
    epochs: int
    rate: float
    spared: float
    seed: int


class Consistency(Method):
    """The recommended method for option order. It needs no labels, and exports as a plain checkpoint."""

    kinds = ("option_order",)

    method: Literal["consistency"] = "consistency"
    epochs: PositiveInt = 2
    """Passes over the questions with the unedited model's ensemble as the teacher."""
    settling_epochs: NonNegativeInt = 1
    """Further passes, at a lower rate, with the edited model's own ensemble as the teacher."""
    questions_per_step: PositiveInt = 8
    """Each is asked in all its orders."""
    learning_rate: PositiveFloat = 0.03
    """Adam's, falling linearly to zero."""
    temperature: PositiveFloat = 0.3
    """Below 1, the teacher is surer than the cyclic ensemble that it is made from."""
    first_layer: NonNegativeInt | None = None
    """The lowest layer that is edited. By default it is 40% of the way up at first, and 10% in settling."""

    def check(self, model: Outline, bias: OptionOrder) -> None:
        model.architecture.check_layer(self.first_layer or 0)

    def _fit(self, model: Model, bias: OptionOrder, guard: Guard, seed: int) -> Fitted:
        questions = bias.movable().unlabelled()
        unedited = questions.table(model, "Asking in every order")
        teacher = self._sharpened(unedited)
        least_mass = _log_mass(unedited) - MASS_SLACK

        def loss(table: Tensor, indices: list[int]) -> Float[Tensor, "question"]:
            lost_mass = least_mass[indices, : table.shape[1]].to(table.device) - _log_mass(table)
            return _misses(table, teacher[indices]) + figures.over_orders(lost_mass.relu(), table)

        taught = self._train(
            model, questions, loss, guard, _Phase(self.epochs, self.learning_rate, SPARED_AT_FIRST, seed)
        )
        changes = self._settle(model, questions, taught, teacher, guard, seed) if self.settling_epochs else taught
        first, used = model.architecture.n_layers - len(changes), counted(len(questions), "question")
        summary = f"Rescaled the channels of the heads from layer {first} up, on {used} without labels."
        return within_guard(model, Fitted(changes, summary), guard)

    def _settle(
        self, model: Model, questions: OptionOrder, taught: list[Affine], teacher: Tensor, guard: Guard, seed: int
    ) -> list[Affine]:
        """Where the model cannot learn the teacher's answer, it wavers. Now its own current ensemble teaches it."""
        # Left to itself, a model could drift towards always saying "yes". No letter can be that consistent.
        anchored = torch.tensor([question.style == "yes_no" for question in questions.examples])

        def loss(table: Tensor, indices: list[int]) -> Float[Tensor, "question"]:
            own = self._sharpened(table.detach()).cpu()
            return _misses(table, torch.where(anchored[indices, None], teacher[indices, : own.shape[1]], own))

        with attached(model, taught):
            phase = _Phase(self.settling_epochs, SETTLING_RATE * self.learning_rate, SPARED_IN_SETTLING, seed + 1)
            settled = self._train(model, questions, loss, guard, phase)
        earlier = {change.point: change.gain for change in taught}
        return [replace(change, gain=earlier.get(change.point, 1) * change.gain) for change in settled]

    def _train(
        self,
        model: Model,
        questions: OptionOrder,
        loss: Callable[[Tensor, list[int]], Tensor],
        guard: Guard,
        phase: _Phase,
    ) -> list[Affine]:
        first = int(phase.spared * model.architecture.n_layers) if self.first_layer is None else self.first_layer
        points, (_, heads, size) = model.architecture.points(Z)[first:], model.head_shape
        per_head, per_channel = (
            torch.zeros(len(points), heads, width, device=model.device, requires_grad=True) for width in (1, size)
        )

        def rescale(layer: int, activation: Tensor, _: Layout) -> Tensor:
            return activation * (1 + per_head[layer] + per_channel[layer]).to(activation.device)

        with model.hooked({name: partial(rescale, layer) for layer, name in enumerate(points)}):
            descend(
                model,
                [per_head, per_channel],
                lambda indices: list(questions.select(indices).probes(model)),
                lambda batch, indices: loss(log_probs(model, batch), indices),
                Drift(model, guard),
                count=len(questions),
                per_step=self.questions_per_step,
                epochs=phase.epochs,
                learning_rate=phase.rate,
                seed=phase.seed,
            )
        gains = 1 + per_head.detach() + per_channel.detach()
        return [Affine(name, gain, torch.zeros_like(gain)) for name, gain in zip(points, gains, strict=True)]

    def _sharpened(self, table: Float[Tensor, "question order option"]) -> Float[Tensor, "question option"]:
        return (figures.ensemble(table) / self.temperature).softmax(-1)


def _misses(table: Float[Tensor, "question order option"], target: Float[Tensor, "question option"]) -> Tensor:
    """The cross-entropy of each order's answer against the target."""
    wanted = target[:, None, : table.shape[-1]].to(table.device)
    return figures.over_orders(-(wanted * figures.among_options(table)).sum(-1), table)


def _log_mass(table: Float[Tensor, "question order option"]) -> Float[Tensor, "question order"]:
    return table.clamp(min=figures.IMPOSSIBLE).logsumexp(-1)
