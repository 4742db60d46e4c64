"""Inference-Time Intervention (Li et al., 2023): steer the heads that best tell right answers from wrong ones."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Literal

from einops import rearrange
from pydantic import Field

from untilt.biases import option_metrics as figures
from untilt.biases.option_order import OptionOrder
from untilt.biases.option_orders import cyclic_orders
from untilt.deferred import torch
from untilt.errors import InputError
from untilt.locators.rules import last_heads
from untilt.methods.method import Fitted
from untilt.methods.steering import Directions, Steering
from untilt.model.model import Model, Outline
from untilt.verify.guard import Guard

if TYPE_CHECKING:
    from jaxtyping import Bool, Float
    from torch import Tensor

MIN_LABELS = 4
NEWTON_STEPS = 8


class ITI(Steering):
    """The supervised baseline of the SteerFair paper."""

    method: Literal["iti"] = "iti"
    labels: int = Field(500, ge=MIN_LABELS)
    """How many labelled questions to use in all, those for validation included."""

    def check(self, model: Outline, bias: OptionOrder) -> None:
        super().check(model, bias)
        if (count := len(_labelled(bias))) < MIN_LABELS:
            raise InputError(
                f"The method iti needs {MIN_LABELS} or more questions with answers, and has {count}. "
                "The methods consistency and steerfair need none."
            )

    def _fit(self, model: Model, bias: OptionOrder, guard: Guard, seed: int) -> Fitted:
        labelled = _labelled(bias).sample(self.labels, seed)
        rest, held = labelled.split(min(0.3, self.validation / len(labelled)), seed)
        heads, right = _answers(model, rest)
        direction = torch.nn.functional.normalize(
            heads[..., right, :].mean(-2) - heads[..., ~right, :].mean(-2), dim=-1
        )
        spread = (heads @ direction[..., None]).std(-2)
        held_heads, held_right = _answers(model, held)
        hits = ((_with_one(held_heads) @ logistic_probes(heads, right))[..., 0] > 0) == held_right
        # Most answers are wrong ones. Balanced accuracy keeps a probe that always says so from looking good.
        merit = (hits[..., held_right].float().mean(-1) + hits[..., ~held_right].float().mean(-1)) / 2
        searched = held if any(len(values) > 1 for values in self._grid(model)) else None
        directions = Directions(spread * direction, merit, keep_norm=False)
        return self._choose(model, directions, searched, partial(_accuracy, held), "accuracy", guard)


def logistic_probes(
    inputs: Float[Tensor, "*head sample d_head"], labels: Bool[Tensor, "sample"]
) -> Float[Tensor, "*head d_head+1 1"]:
    """One ridge logistic regression a head, with both classes weighing the same, all solved at once."""
    design = _with_one(inputs)
    importance = torch.where(labels, 0.5 / labels.float().mean(), 0.5 / (~labels).float().mean())[:, None]
    weights = design.new_zeros(*design.shape[:-2], design.shape[-1], 1)
    for _ in range(NEWTON_STEPS):
        predicted = (design @ weights).sigmoid()
        gradient = design.mT @ (importance * (predicted - labels[:, None].float())) + weights
        hessian = design.mT @ (importance * predicted * (1 - predicted) * design) + torch.eye(design.shape[-1])
        weights -= torch.linalg.solve(hessian, gradient)
    return weights


def _answers(
    model: Model, bias: OptionOrder
) -> tuple[Float[Tensor, "layer head sample d_head"], Bool[Tensor, "sample"]]:
    """The heads' outputs after each possible answer to each question, and which answers are right."""
    probes = (
        bias.format(model, question).answered(
            question, [(cyclic_orders(question)[0], at) for at in range(len(question.options))]
        )
        for question in bias.examples
    )
    outputs, right = [], []
    for batch, heads in last_heads(model, probes, "Reading answers", len(bias)):
        outputs.append(heads.cpu())
        for question in (bias.examples[index] for index in batch.indices):
            right += [option == question.answer for option in range(len(question.options))]
    return rearrange(torch.cat(outputs), "sample layer head d -> layer head sample d"), torch.tensor(right)


def _with_one(inputs: Float[Tensor, "*sample feature"]) -> Float[Tensor, "*sample feature+1"]:
    return torch.nn.functional.pad(inputs, (0, 1), value=1.0)


def _labelled(bias: OptionOrder) -> OptionOrder:
    return bias.with_examples(question for question in bias.examples if question.answer is not None)


def _accuracy(held: OptionOrder, table: Float[Tensor, "question order option"], _: Tensor) -> tuple[float, bool]:
    return float(figures.accuracy(held.examples, table, torch.ones(1, len(table)))), True
