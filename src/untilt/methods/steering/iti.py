"""Inference-Time Intervention (Li et al., 2023): steer the heads that best tell right answers from wrong ones."""

from __future__ import annotations

from typing import Literal

from einops import rearrange
from pydantic import Field
lazy import torch
lazy from jaxtyping import Bool, Float
lazy from torch import Tensor

from untilt.biases import Labels
from untilt.errors import InputError
from untilt.locators.rules import last_heads
from untilt.methods.method import Fitted
from untilt.model import Model, ModelSpec
from untilt.verify.guard import Guard

from .heads import Directions, HeadSteering
from .search import by_labels

# Some to fit the probes on, and one to rank them by.
MIN_LABELS = 4
# Newton's method is at the optimum by then. Batched over all heads, it is many times faster than a library's fits.
NEWTON_STEPS = 8


class ITI(HeadSteering):
    """The supervised baseline of the SteerFair paper."""

    requires = (Labels,)
    quick_settings = {"alpha": 1, "top_k": 30}
    method: Literal["iti"] = "iti"
    labels: int = Field(500, ge=MIN_LABELS)
    """How many labelled questions to use in all, those for validation included."""

    def check(self, model: ModelSpec, bias: Labels) -> None:
        super().check(model, bias)
        if (count := len(bias.labelled())) < MIN_LABELS:
            raise InputError(
                f"The method iti needs {MIN_LABELS} or more questions with answers, and has {count}. "
                "The methods consistency and steerfair need none."
            )

    def _fit(self, model: Model, bias: Labels, guard: Guard, seed: int) -> Fitted:
        labelled = bias.labelled().sample(self.labels, seed)
        rest, held = self._split(labelled, seed)
        heads, right = _answers(model, rest)
        direction = torch.nn.functional.normalize(
            heads[..., right, :].mean(-2) - heads[..., ~right, :].mean(-2), dim=-1
        )
        spread = (heads @ direction[..., None]).std(-2)
        held_heads, held_right = _answers(model, held)
        hits = ((_with_one(held_heads) @ logistic_probes(heads, right))[..., 0] > 0) == held_right
        directions = Directions(spread * direction, hits.float().mean(-1), keep_norm=False)
        attempt = self.over_grid(model, directions, held, by_labels(held), guard)
        return self._with_or_without_gate(model, labelled, guard, seed, attempt)


def logistic_probes(
    inputs: Float[Tensor, "*head sample d_head"], labels: Bool[Tensor, "sample"]
) -> Float[Tensor, "*head d_head+1 1"]:
    """One ridge logistic regression a head, all solved at once."""
    design = _with_one(inputs)
    weights = design.new_zeros(*design.shape[:-2], design.shape[-1], 1)
    for _ in range(NEWTON_STEPS):
        predicted = (design @ weights).sigmoid()
        gradient = design.mT @ (predicted - labels[:, None].float()) + weights
        hessian = design.mT @ (predicted * (1 - predicted) * design) + torch.eye(design.shape[-1])
        weights -= torch.linalg.solve(hessian, gradient)
    return weights


def _answers(model: Model, bias: Labels) -> tuple[Float[Tensor, "layer head sample d_head"], Bool[Tensor, "sample"]]:
    """The heads' outputs after each possible answer to each question, and which answers are right."""
    right, heads = zip(
        *((own, heads.cpu()) for own, heads in last_heads(model, bias.right_and_wrong(model), len(bias))), strict=True
    )
    return rearrange(torch.cat(heads), "sample layer head d -> layer head sample d"), torch.cat(right).bool()


def _with_one(inputs: Float[Tensor, "*sample feature"]) -> Float[Tensor, "*sample feature+1"]:
    return torch.nn.functional.pad(inputs, (0, 1), value=1.0)
