"""What SteerFair and ITI share: shifting the top K heads by α, and the search over both."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import Field, PositiveFloat, PositiveInt

from untilt.biases.option_order import OptionOrder
from untilt.deferred import torch
from untilt.edits.changes import Steer, attached, steer
from untilt.methods.limits import Limits
from untilt.methods.method import Fitted, Method, within_guard
from untilt.model.architecture import Z, point
from untilt.model.heads import HeadName
from untilt.model.layout import Layout
from untilt.model.model import Model, Outline
from untilt.model.packing import Batch
from untilt.model.replay import Replay
from untilt.model.runner import collate, each_batch
from untilt.verify.guard import Guard

if TYPE_CHECKING:
    from jaxtyping import Float
    from torch import Tensor

Objective = Callable[["Tensor", "Tensor"], tuple[float, bool]]
"""From a setting's table and the unsteered one: how good the setting is, and whether it may be chosen."""


@dataclass(frozen=True)
class Directions:
    """Where each head is pushed for α = 1, and how much each deserves to be."""

    shift: Float[Tensor, "layer head d_head"]
    merit: Float[Tensor, "layer head"]
    keep_norm: bool

    def shifts(self, alpha: float, count: int) -> Float[Tensor, "layer head d_head"]:
        rank = self.merit.flatten().argsort(descending=True, stable=True).argsort().view_as(self.merit)
        return alpha * self.shift * (rank < count)[..., None]

    def changes(self, alpha: float, count: int) -> list[Steer]:
        shifts = enumerate(self.shifts(alpha, count))
        return [Steer(point(layer, Z), shift, self.keep_norm) for layer, shift in shifts if shift.any()]


class Steering(Method):
    kinds = ("option_order",)

    alpha: PositiveFloat | Annotated[list[PositiveFloat], Field(min_length=1, max_length=32)] = Field(
        [0.1, 0.5, 1, 2, 5, 10, 15, 20, 25], validate_default=True
    )
    """The strength, or a list of strengths to search."""
    top_k: PositiveInt | Literal["all"] | Annotated[list[PositiveInt], Field(min_length=1, max_length=32)] = [
        10,
        30,
        50,
        100,
        200,
        500,
    ]
    """How many heads to steer, or a list of counts to search. Counts are capped at the model's heads."""
    heads: list[HeadName] | None = Field(None, min_length=1)
    """Steer exactly these heads, written as `layer.head`, instead of the top K. In Python they are texts."""
    validation: PositiveInt = 200
    """The search holds out this many of the questions, but at most 30% of them."""

    def check(self, model: Outline, bias: OptionOrder) -> None:
        model.architecture.check_kind(f"The method {self.method}", "causal")
        for head in self.heads or ():
            model.architecture.check_head(*head)

    def _grid(self, model: Model) -> tuple[list[float], list[int]]:
        total = model.architecture.n_layers * model.architecture.n_heads
        counts = [len(set(self.heads))] if self.heads else [total] if self.top_k == "all" else _listed(self.top_k)
        return sorted(set(_listed(self.alpha))), sorted({min(count, total) for count in counts})

    def hold_out(self, model: Model, bias: OptionOrder, seed: int) -> tuple[OptionOrder, OptionOrder | None]:
        if all(len(values) == 1 for values in self._grid(model)):
            return bias, None
        return bias.split(min(0.3, self.validation / len(bias)), seed)

    def _choose(
        self,
        model: Model,
        directions: Directions,
        held: OptionOrder | None,
        objective: Objective,
        metric: str,
        guard: Guard,
    ) -> Fitted:
        if self.heads:
            named = torch.zeros_like(directions.merit).index_put(tuple(torch.tensor(self.heads).T), torch.tensor(1.0))
            directions = Directions(directions.shift, named, directions.keep_norm)
        alphas, counts = self._grid(model)
        if held is None:
            return Fitted(
                directions.changes(alphas[0], counts[0]), f"Steered {counts[0]} heads with α = {alphas[0]:g}."
            )
        grid = list(product(alphas, counts))
        unsteered, *tables = sweep(model, held, directions, grid)
        results = {setting: objective(table, unsteered) for setting, table in zip(grid, tables, strict=True)}
        baseline = objective(unsteered, unsteered)[0]
        helpful = [setting for setting, (value, eligible) in results.items() if eligible and value > baseline]
        chosen, refused = _best_allowed(
            model, directions, sorted(helpful, key=lambda setting: -results[setting][0]), guard
        )
        values = [[results[alpha, count][0] for alpha in alphas] for count in counts]
        search = {"metric": metric, "alpha": alphas, "top_k": counts, "values": values, "unedited": baseline}
        findings = {"search": search | {"chosen": chosen, "refused": refused}}
        if refused:
            # Even the grid's gentlest α can be too much, so the best of the gentlest refused settings is tried weaker.
            alpha, count = min(refused, key=lambda setting: setting[0])
            plain = f"Steered {count} heads with α = {alpha:g}, chosen by {metric} on {len(held)} held-out questions."
            weakened = within_guard(model, Fitted(directions.changes(alpha, count), plain, findings), guard)
            with attached(model, weakened.changes):
                value, eligible = objective(held.table(model, "Trying a weaker setting"), unsteered)
            if weakened.changes and eligible and value > (results[chosen][0] if chosen else baseline):
                findings["search"]["chosen"] = alpha, count
                return weakened
        if chosen is None:
            within = " within the guard" if refused else ""
            return Fitted(
                [], f"No setting raised {metric} on held-out questions{within}, so no edit was made.", findings
            )
        summary = (
            f"Steered {chosen[1]} heads with α = {chosen[0]:g}, the best of {len(grid)} settings"
            f"{' that the guard allows' if refused else ''}, by {metric} on {len(held)} held-out questions."
        )
        return Fitted(directions.changes(*chosen), summary, findings)


def sweep(
    model: Model, bias: OptionOrder, directions: Directions, grid: Sequence[tuple[float, int]]
) -> Float[Tensor, "setting example order option"]:
    """The unsteered table, and then one for each (α, K). Each prompt is run once, and its last token once a setting."""
    shifts = torch.stack([directions.shifts(*setting) for setting in grid]).to(model.device)

    def work(batch: Batch) -> Tensor:
        replay = Replay(model, batch, normalise=False)
        return torch.cat([replay.clean[None], steered(replay, shifts, directions.keep_norm)])

    batches = each_batch(model, bias.probes(model), work, label=f"Trying {len(grid)} settings", total=len(bias))
    return collate((batch.indices, tables) for batch, tables in batches)


def steered(
    replay: Replay, shifts: Float[Tensor, "variant layer head d_head"], keep_norm: bool
) -> Float[Tensor, "variant example order option"]:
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
