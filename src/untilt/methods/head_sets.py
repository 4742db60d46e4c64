"""Grows a set of wholly ablated heads, one at a time."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from untilt.deferred import torch
from untilt.edits.changes import Affine, attached
from untilt.locators.effects import Experiment, loss_rises
from untilt.locators.parts import Part, all_parts
from untilt.locators.scan import promise
from untilt.methods.limits import Limits
from untilt.model.architecture import Z, point
from untilt.model.heads import Head
from untilt.model.model import Model
from untilt.progress import progress
from untilt.verify.guard import Guard

if TYPE_CHECKING:
    from torch import Tensor

MAX_REFUSED = 12
VERIFIED_EACH_ROUND = 6
# A head must take away this share of the original bias to be worth a place.
MIN_GAIN = 0.005
# Every head is charged this share of the guard's limit on top of its damage, so that free but useless ones lose.
FIXED_CHARGE = 0.05


def ablation(model: Model, shares: Mapping[Head, float], values: dict[str, Tensor]) -> list[Affine]:
    """Moves each head this share of the way to its value."""
    moved = torch.zeros(model.head_shape)
    for head, share in shares.items():
        moved[head] = share
    layers = {layer: point(layer, Z) for layer in sorted({head.layer for head in shares})}
    return [Affine(name, 1 - moved[layer], moved[layer] * values[name].cpu()) for layer, name in layers.items()]


@dataclass
class Search:
    """Heads stand in for one another, so each is chosen with the earlier ones already gone."""

    experiment: Experiment
    values: dict[str, Tensor]
    guard: Guard
    thrifty: bool
    """Whether to spend the guard's limit with care, and to stop when no head is worth it."""
    chosen: list[Head] = field(default_factory=list)
    tried: set[Part] = field(default_factory=set)
    damage: dict[Part, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._judge = Limits(self.experiment.model, self.guard).judge

    def grow(self, most: int) -> Iterator[tuple[Head, float]]:
        """Each head that is added, with the rise in perplexity of the set so far."""
        original = float(self.experiment.bias.level_of(self.experiment.exact([]))[0])
        with progress("Choosing heads", most) as advance:
            while len(self.chosen) < most:
                with attached(self.experiment.model, self._ablation(self.chosen)):
                    candidates = self._candidates(MIN_GAIN * original if self.thrifty else -math.inf)
                if step := self._first_allowed(candidates):
                    self.chosen.append(step[0])
                    advance(1)
                    yield step
                elif not candidates or (self.thrifty and len(self.tried) - len(self.chosen) >= MAX_REFUSED):
                    return

    def _candidates(self, min_gain: float) -> list[Part]:
        experiment, heads = self.experiment, all_parts(self.experiment.model.architecture, "head")
        estimates = dict(zip(heads, promise(experiment, experiment.screened()).tolist(), strict=True))
        leaders = sorted(estimates.keys() - self.tried, key=lambda part: (-estimates[part], part))[
            : 2 * VERIFIED_EACH_ROUND
        ]
        shortlist = self._by_merit({part: estimates[part] for part in leaders})[:VERIFIED_EACH_ROUND]
        levels = experiment.bias.level_of(experiment.exact([[part] for part in shortlist]))
        gains = dict(zip(shortlist, (levels[0] - levels[1:]).tolist(), strict=True))
        return self._by_merit({part: gain for part, gain in gains.items() if gain > min_gain})

    def _by_merit(self, gains: dict[Part, float]) -> list[Part]:
        limit = self.guard.max_perplexity_increase
        if not (self.thrifty and limit):
            return sorted(gains, key=lambda part: -gains[part])
        if new := [part for part in gains if part not in self.damage]:
            rises = loss_rises(
                self.experiment.model, self.guard, [[part] for part in new], self.experiment.substitution
            )
            # Half the mean square estimates the KL divergence, which keeps a lucky mean from hiding damage.
            self.damage |= zip(new, torch.maximum(rises.square().mean(-1) / 2, rises.mean(-1)).tolist(), strict=True)
        return sorted(gains, key=lambda part: -gains[part] / (self.damage[part] + FIXED_CHARGE * limit))

    def _first_allowed(self, candidates: Sequence[Part]) -> tuple[Head, float] | None:
        for part in candidates:
            self.tried.add(part)
            head = Head(part.layer, part.head or 0)
            if (verdict := self._judge(self._ablation([*self.chosen, head]))).allowed:
                return head, verdict.increase
        return None

    def _ablation(self, heads: Sequence[Head]) -> list[Affine]:
        return ablation(self.experiment.model, dict.fromkeys(heads, 1.0), self.values)
