"""Tries a grid of strengths and places on held-out examples, and takes the best that the guard allows."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import product
from typing import Any, NamedTuple

lazy import torch
lazy from jaxtyping import Float
lazy from torch import Tensor

from untilt.biases import Labels, TokenBias
from untilt.edits.changes import Steer, attached, steer
from untilt.methods.limits import Limits
from untilt.methods.method import Fitted, within_guard
from untilt.model import Layout, Model
from untilt.model.runner import Batch, Replay, collate, each_batch
from untilt.verify.guard import Guard

type Setting = tuple[float, int]
"""A strength α, and a count of heads or a layer."""
type Finish = Callable[[Sequence[Steer]], list[Any]]
"""From a setting's shifts to the changes that will run."""


class Objective(NamedTuple):
    """What a search goes by, on held-out examples."""

    metric: str
    loss: Callable[[Tensor, Tensor], float]
    """From the unsteered table and a setting's. It is infinite for a setting that must not be chosen."""


def by_labels(held: Labels) -> Objective:
    return Objective(held.label_metric, lambda _, table: held.wrongness(table))


class Outcome(NamedTuple):
    fitted: Fitted
    loss: float
    """On held-out examples."""
    held_back: bool
    """Whether the guard refused something better."""


class Grid(NamedTuple):
    alphas: list[float]
    axis: str
    """`top_k` or `layer`."""
    places: list[int]
    shifts: Callable[[float, int], list[Steer]]
    described: Callable[[float, int], str]

    @property
    def settings(self) -> list[Setting]:
        return list(product(self.alphas, self.places))

    def includes(self, setting: Setting, other: Setting) -> bool:
        """Whether it does all that the other does, or more."""
        return setting[0] >= other[0] and (setting[1] >= other[1] if self.axis == "top_k" else setting[1] == other[1])


@dataclass
class Search:
    model: Model
    grid: Grid
    held: TokenBias
    objective: Objective
    everywhere: bool = False
    """Whether the shifts act on the prompt too."""

    @cached_property
    def tables(self) -> Float[Tensor, "1+setting example line cell"]:
        shifts = [self.grid.shifts(*setting) for setting in self.grid.settings]
        return sweep(self.model, self.held, shifts, everywhere=self.everywhere)

    def best(self, guard: Guard, finish: Finish) -> Outcome:
        grid, (metric, loss_of), (unsteered, *tables) = self.grid, self.objective, self.tables
        losses = {setting: loss_of(unsteered, table) for setting, table in zip(grid.settings, tables, strict=True)}
        baseline = loss_of(unsteered, unsteered)
        helpful = sorted((setting for setting in losses if losses[setting] < baseline), key=losses.__getitem__)
        chosen, refused = self._first_allowed(helpful, guard, finish)
        unedited, *shown = (self.held.figures(table)[metric] for table in self.tables)
        values = [shown[column :: len(grid.places)] for column in range(len(grid.places))]
        search: dict[str, Any] = {"metric": metric, "alpha": grid.alphas, grid.axis: grid.places, "values": values}
        search |= {"unedited": unedited, "chosen": None, "refused": refused}
        within = " within the guard" * bool(refused)

        def fitted(setting: Setting) -> Fitted:
            summary = (
                f"{grid.described(*setting)}, chosen among {len(losses)} settings{within}, "
                f"by {metric} on {len(self.held)} held-out examples."
            )
            return Fitted(finish(grid.shifts(*setting)), summary, {"search": search | {"chosen": setting}})

        if refused:  # even the grid's gentlest α can be too much
            weakened = within_guard(self.model, fitted(min(refused, key=lambda setting: setting[0])), guard)
            with attached(self.model, weakened.changes):
                loss = loss_of(unsteered, self.held.table(self.model, "Trying a weaker setting"))
            if weakened.changes and loss < (losses[chosen] if chosen else baseline):
                return Outcome(weakened, loss, True)
        if chosen is None:
            summary = f"No setting improved {metric} on held-out examples{within}, so no edit was made."
            return Outcome(Fitted([], summary, {"search": search}), math.inf, bool(refused))
        return Outcome(fitted(chosen), losses[chosen], bool(refused))

    def _first_allowed(
        self, ranked: Sequence[Setting], guard: Guard, finish: Finish
    ) -> tuple[Setting | None, list[Setting]]:
        """With those that the guard refused on the way."""
        limits, refused = Limits(self.model, guard), list[Setting]()
        for setting in ranked:
            hopeless = any(self.grid.includes(setting, other) for other in refused)
            if not hopeless and not limits.breach(finish(self.grid.shifts(*setting))):
                return setting, refused
            refused.append(setting)
        return None, refused


def sweep(
    model: Model, bias: TokenBias, settings: Sequence[Sequence[Steer]], *, everywhere: bool = False
) -> Float[Tensor, "1+setting example line cell"]:
    """The unsteered table, and then one for each setting. Each prompt is run once, and its answer once a setting."""
    shifts: dict[str, Tensor] = {}
    for number, steers in enumerate(settings):
        for one in steers:
            if one.point not in shifts:
                shifts[one.point] = torch.zeros(len(settings), *one.shift.shape, device=model.device)
            shifts[one.point][number] = one.shift
    keep_norm = any(one.keep_norm for steers in settings for one in steers)

    def work(batch: Batch) -> Tensor:
        replay = Replay(model, batch, normalise=bias.needs_normalising(batch), tails=not everywhere)
        return torch.cat([replay.clean[None], steered(replay, shifts, keep_norm, everywhere=everywhere)])

    label = f"Trying {len(settings)} settings"
    batches = each_batch(model, bias.queries(model), work, label=label, total=len(bias))
    return collate((batch.indices, tables) for batch, tables in batches)


def steered(
    replay: Replay,
    shifts: Mapping[str, Float[Tensor, "variant *head feature"]],
    keep_norm: bool,
    *,
    everywhere: bool = False,
) -> Float[Tensor, "variant example line cell"]:
    def hook(own: Tensor, activation: Tensor, layout: Layout) -> Tensor:
        acts = (layout.answering | everywhere)[(..., *[None] * (own.ndim - 1))]
        return steer(activation, own.to(activation.device)[layout.variant] * acts, keep_norm)

    hooks, variants = {name: partial(hook, own) for name, own in shifts.items()}, len(next(iter(shifts.values())))
    touched = None if everywhere else replay.batch.layout.answering[None]
    return replay.rerun(hooks, variants, touched=touched)
