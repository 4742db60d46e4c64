"""What SteerFair and ITI share: shifting the top K heads by α, and the search over both."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from pydantic import Field, PositiveFloat, PositiveInt
lazy import torch
lazy from jaxtyping import Float
lazy from torch import Tensor

from untilt.biases import TokenBias
from untilt.edits.changes import Steer, attached, steer
from untilt.methods.limits import Limits
from untilt.methods.method import Fitted, Method, within_guard
from untilt.model import HeadName, Layout, Model, ModelSpec, Z, point
from untilt.model.runner import Batch, Replay, collate, each_batch
from untilt.verify.guard import Guard

# The SteerFair paper's grid.
ALPHAS, COUNTS = [0.1, 0.5, 1.0, 2.0, 5.0, 10.0, 15.0, 20.0, 25.0], [10, 30, 50, 100, 200, 500]


class Objective(NamedTuple):
    """What a search goes by, on held-out examples."""

    metric: str
    loss: Callable[[Tensor, Tensor], float]
    """From the unsteered table and a setting's. It is infinite for a setting that must not be chosen."""


@dataclass(frozen=True)
class Directions:
    """Where each head is pushed for α = 1, and how much each deserves to be."""

    shift: Float[Tensor, "layer head d_head"]
    head_scores: Float[Tensor, "layer head"]
    keep_norm: bool

    def shifts(self, alpha: float, count: int) -> Float[Tensor, "layer head d_head"]:
        rank = self.head_scores.flatten().argsort(descending=True, stable=True).argsort().view_as(self.head_scores)
        return alpha * self.shift * (rank < count)[..., None]

    def changes(self, alpha: float, count: int) -> list[Steer]:
        shifts = enumerate(self.shifts(alpha, count))
        return [Steer(point(layer, Z), shift, self.keep_norm) for layer, shift in shifts if shift.any()]


class Steering(Method):
    quick_settings: ClassVar[dict[str, Any]]
    """One setting that often helps, in place of the search."""
    alpha: PositiveFloat | Annotated[list[PositiveFloat], Field(min_length=1, max_length=32)] = ALPHAS
    """The strength, or a list of strengths to search."""
    top_k: PositiveInt | Literal["all"] | Annotated[list[PositiveInt], Field(min_length=1, max_length=32)] = COUNTS
    """How many heads to steer, or a list of counts to search. Counts are capped at the model's heads."""
    heads: list[HeadName] | None = Field(None, min_length=1)
    """Steer exactly these heads, written as `layer.head`, instead of the top K. In Python they are texts."""
    validation: PositiveInt = 200
    """The search holds out this many of the examples, but at most 30% of them."""

    def check(self, model: ModelSpec, bias: Any) -> None:
        model.architecture.check_kind(f"The method {self.method}", "causal")
        for head in self.heads or ():
            model.architecture.check_head(*head)

    def quick(self, model: Model, bias: TokenBias) -> Method:
        return self.model_copy(update=self.quick_settings)

    def _grid(self, model: ModelSpec) -> tuple[list[float], list[int]]:
        total = model.architecture.n_layers * model.architecture.n_heads
        counts = [len(set(self.heads))] if self.heads else [total] if self.top_k == "all" else _listed(self.top_k)
        return sorted(set(_listed(self.alpha))), sorted({min(count, total) for count in counts})

    def _searches(self, model: ModelSpec) -> bool:
        return any(len(values) > 1 for values in self._grid(model))

    def hold_out[Examples: TokenBias](
        self, model: Model, bias: Examples, seed: int
    ) -> tuple[Examples, Examples | None]:
        return bias.split(min(0.3, self.validation / len(bias)), seed) if self._searches(model) else (bias, None)

    def _choose(
        self, model: Model, directions: Directions, held: TokenBias | None, objective: Objective, guard: Guard
    ) -> Fitted:
        if self.heads:
            named = torch.zeros_like(directions.head_scores)
            named[tuple(torch.tensor(self.heads).T)] = 1
            directions = replace(directions, head_scores=named)
        alphas, counts = self._grid(model)
        if held is None:
            [alpha], [count] = alphas, counts
            return Fitted(directions.changes(alpha, count), f"Steered {count} heads with α = {alpha:g}.")
        grid = list(product(alphas, counts))
        unsteered, *tables = sweep(model, held, directions, grid)
        losses = {setting: objective.loss(unsteered, table) for setting, table in zip(grid, tables, strict=True)}
        baseline, metric = objective.loss(unsteered, unsteered), objective.metric
        helpful = sorted((setting for setting in grid if losses[setting] < baseline), key=losses.__getitem__)
        chosen, refused = _best_allowed(model, directions, helpful, guard)
        unedited, *shown = (held.figures(table)[metric] for table in (unsteered, *tables))
        values = [shown[column :: len(counts)] for column in range(len(counts))]
        search = {"metric": metric, "alpha": alphas, "top_k": counts, "values": values, "unedited": unedited}
        search |= {"chosen": None, "refused": refused}

        def fitted(alpha: float, count: int) -> Fitted:
            summary = (
                f"Steered {count} heads with α = {alpha:g}, chosen among {len(grid)} settings"
                f"{' within the guard' * bool(refused)}, by {metric} on {len(held)} held-out examples."
            )
            return Fitted(directions.changes(alpha, count), summary, {"search": search | {"chosen": (alpha, count)}})

        if refused:  # even the grid's gentlest α can be too much
            weakened = within_guard(model, fitted(*min(refused, key=lambda setting: setting[0])), guard)
            with attached(model, weakened.changes):
                loss = objective.loss(unsteered, held.table(model, "Trying a weaker setting"))
            if weakened.changes and loss < (losses[chosen] if chosen else baseline):
                return weakened
        if chosen is None:
            summary = f"No setting improved {metric} on held-out examples{' within the guard' * bool(refused)}"
            return Fitted([], f"{summary}, so no edit was made.", {"search": search})
        return fitted(*chosen)


def by_accuracy(held: TokenBias | None) -> Objective:
    return Objective("accuracy", lambda _, table: -held.figures(table)["accuracy"] if held else 0)


def sweep(
    model: Model, bias: TokenBias, directions: Directions, grid: Sequence[tuple[float, int]]
) -> Float[Tensor, "setting example line cell"]:
    """The unsteered table, and then one for each (α, K). Each prompt is run once, and its last token once a setting."""
    shifts = torch.stack([directions.shifts(*setting) for setting in grid]).to(model.device)

    def work(batch: Batch) -> Tensor:
        replay = Replay(model, batch, normalise=bias.needs_normalising(batch))
        return torch.cat([replay.clean[None], steered(replay, shifts, directions.keep_norm)])

    batches = each_batch(model, bias.queries(model), work, label=f"Trying {len(grid)} settings", total=len(bias))
    return collate((batch.indices, tables) for batch, tables in batches)


def steered(
    replay: Replay, shifts: Float[Tensor, "variant layer head d_head"], keep_norm: bool
) -> Float[Tensor, "variant example line cell"]:
    def hook(layer: int, heads: Tensor, layout: Layout) -> Tensor:
        shift = shifts[:, layer].to(heads.device)[layout.variant] * layout.answering[..., None, None]
        return steer(heads, shift, keep_norm)

    hooks = {point(layer, Z): partial(hook, layer) for layer in range(shifts.shape[1])}
    return replay.rerun(hooks, len(shifts), touched=replay.batch.layout.answering[None])


def _best_allowed(
    model: Model, directions: Directions, ranked: Sequence[tuple[float, int]], guard: Guard
) -> tuple[tuple[float, int] | None, list[tuple[float, int]]]:
    """The first setting that the guard allows, and those that it refused on the way."""
    limits, refused = Limits(model, guard), list[tuple[float, int]]()
    for alpha, count in ranked:
        hopeless = any(alpha >= weaker and count >= fewer for weaker, fewer in refused)
        if not hopeless and not limits.breach(directions.changes(alpha, count)):
            return (alpha, count), refused
        refused.append((alpha, count))
    return None, refused


def _listed(values: object) -> list:
    return values if isinstance(values, list) else [values]
