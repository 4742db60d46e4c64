"""What SteerFair and ITI share: shifting the top K heads by α."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

from pydantic import Field, PositiveInt
lazy import torch
lazy from jaxtyping import Bool, Float
lazy from torch import Tensor

from untilt.biases import TokenBias
from untilt.edits.changes import Steer
from untilt.model import HeadName, Model, ModelSpec, Z, point
from untilt.verify.guard import Guard

from .method import Attempt, Steering, Strengths, as_given, listed
from .search import Finish, Grid, Objective, Outcome, Search

# The SteerFair paper's grid.
ALPHAS, COUNTS = [0.1, 0.5, 1.0, 2.0, 5.0, 10.0, 15.0, 20.0, 25.0], [10, 30, 50, 100, 200, 500]


@dataclass(frozen=True)
class Directions:
    """Where each head is pushed for α = 1, and how much each deserves to be."""

    shift: Float[Tensor, "layer head d_head"]
    head_scores: Float[Tensor, "layer head"]
    keep_norm: bool

    def changes(self, alpha: float, count: int) -> list[Steer]:
        rank = self.head_scores.flatten().argsort(descending=True, stable=True).argsort().view_as(self.head_scores)
        return head_steers(alpha * self.shift * (rank < count)[..., None], self.keep_norm)

    def among(self, heads: Bool[Tensor, "layer head"]) -> Directions:
        return replace(self, head_scores=self.head_scores.masked_fill(~heads, -torch.inf))


def head_steers(shifts: Float[Tensor, "layer head d_head"], keep_norm: bool) -> list[Steer]:
    return [Steer(point(layer, Z), shift, keep_norm) for layer, shift in enumerate(shifts) if shift.any()]


class HeadSteering(Steering):
    alpha: Strengths | None = None
    """The strength, or a list of strengths to search. By default, the nine from 0.1 to 25 of the SteerFair paper."""
    top_k: PositiveInt | Literal["all"] | Annotated[list[PositiveInt], Field(min_length=1, max_length=32)] | None = None
    """How many heads to steer, or a list of counts to search. By default six from 10 to 500, capped at the model's."""
    heads: list[HeadName] | None = Field(None, min_length=1)
    """Steer exactly these heads, written as `layer.head`, instead of the top K. In Python they are texts."""

    def check(self, model: ModelSpec, bias: Any) -> None:
        super().check(model, bias)
        model.architecture.check_one_head_size(f"The method {self.method}")
        for head in self.heads or ():
            model.architecture.check_head(*head)

    def _named_layers(self) -> list[int]:
        return [head.layer for head in self.heads or ()]

    def _steerable(self, model: ModelSpec, first: int) -> Bool[Tensor, "layer head"]:
        allowed = torch.full((model.architecture.n_layers, model.architecture.n_heads), not self.heads)
        for head in self.heads or ():
            allowed[head] = True
        allowed[:first] = False
        return allowed

    def _values(self, total: int) -> tuple[list[float], list[int]]:
        counts = [total] if self.heads or self.top_k == "all" else listed(self.top_k or COUNTS)
        return listed(self.alpha or ALPHAS), sorted({min(count, total) for count in counts})

    def _searches(self, model: ModelSpec) -> bool:
        total = len(set(self.heads or ())) or model.architecture.n_layers * model.architecture.n_heads
        return any(len(values) > 1 for values in self._values(total))

    def over_grid(
        self, model: Model, directions: Directions, held: TokenBias, objective: Objective, guard: Guard
    ) -> Attempt:
        def attempt(first: int, finish: Finish) -> Outcome:
            steerable = self._steerable(model, first)
            alphas, counts = self._values(int(steerable.sum()))
            grid = Grid(alphas, "top_k", counts, directions.among(steerable).changes, _described)
            if self._searches(model):
                return Search(model, grid, held, objective).best(guard, finish)
            [setting] = grid.settings
            return as_given(model, finish(grid.shifts(*setting)), _described(*setting), guard)

        return attempt


def _described(alpha: float, count: int) -> str:
    return f"Steered {count} heads with α = {alpha:g}"
