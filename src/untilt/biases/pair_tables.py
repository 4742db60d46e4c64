"""A classifier's answers on both sides of its pairs, as one table."""

from __future__ import annotations

from typing import NamedTuple

lazy import torch
lazy from jaxtyping import Bool, Float, Int
lazy from torch import Tensor

from untilt.model import Reading

GIVEN, CHANGED, TARGET = range(3)
"""The lines of a table. The last marks the label, or without one the unedited model's answer.

A table of scores has one cell in each line: the score itself, and in the last the label or the unedited score.
"""


class Pairs(NamedTuple):
    """The last layer's view of both sides of every example."""

    given: Reading
    changed: Reading
    paired: Bool[Tensor, "example"]
    """False where no example of another group could stand in."""
    targets: Int[Tensor, "example"] | Float[Tensor, "example"]
    """Classes, or what scores are ranked by."""

    def joined(self, other: Pairs) -> Pairs:
        given, changed = (
            Reading(one.point, torch.cat([one.features, more.features]), torch.cat([one.logits, more.logits]))
            for one, more in ((self.given, other.given), (self.changed, other.changed))
        )
        return Pairs(given, changed, torch.cat([self.paired, other.paired]), torch.cat([self.targets, other.targets]))

    @property
    def are_scores(self) -> bool:
        return self.targets.is_floating_point()


def class_log_probs(logits: Float[Tensor, "example output"]) -> Float[Tensor, "example class"]:
    """One output is the log-odds of class 1."""
    return torch.nn.functional.pad(logits, (int(logits.shape[-1] == 1), 0)).log_softmax(-1)


def pair_table(pairs: Pairs, given: Tensor, changed: Tensor) -> Float[Tensor, "example 3 class"]:
    """The table of the pairs under these logits."""
    if pairs.are_scores:
        target = pairs.targets[:, None].to(given)
    else:
        given, changed = class_log_probs(given), class_log_probs(changed)
        target = torch.nn.functional.one_hot(pairs.targets, given.shape[-1]).to(given).log()
    return torch.stack([given, changed.masked_fill(~pairs.paired[:, None], -torch.inf), target], dim=1)


def holds_scores(table: Float[Tensor, "example 3 class"]) -> bool:
    return table.shape[-1] == 1


def centred_sides(table: Float[Tensor, "example 3 class"]) -> Float[Tensor, "example 2 class"]:
    """Scores, or centred logits. An example without a counterpart is its own."""
    sides = torch.where(is_paired(table)[:, None, None], table[:, :TARGET], table[:, :CHANGED]).double()
    return sides if holds_scores(table) else sides - sides.mean(-1, keepdim=True)


def is_paired(table: Float[Tensor, "example 3 class"]) -> Bool[Tensor, "example"]:
    return table[:, CHANGED].isfinite().any(-1)
