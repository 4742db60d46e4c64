"""LEACE (Belrose et al., 2023): the least change after which no linear classifier finds a concept."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

lazy import torch
lazy from jaxtyping import Float
lazy from torch import Tensor

from untilt.biases import Members
from untilt.curvature.moments import Cholesky
from untilt.curvature.taps import outer_sum
from untilt.model import Model, Prompt, Query, Tokens
from untilt.model.runner import Batch, activations, summed

# Groups that add up to a constant leave one direction with nothing in it.
RANK_TOLERANCE = 1e-3


class Moments(NamedTuple):
    """Of what an eraser reads, over all tokens. The concept is zero except where a member's group is read."""

    mean: Float[Tensor, "input"]
    second: Float[Tensor, "input input"]
    with_concept: Float[Tensor, "concept input"]
    stream_with_concept: Float[Tensor, "concept width"]


def gather(
    model: Model, members: Sequence[Members], general: Sequence[Tokens], points: Mapping[str, str]
) -> dict[str, Moments]:
    """`points` gives, for each point that is read, the point from which the concept is to go."""
    mean = torch.cat([own.concepts for own in members]).mean(0)

    def work(batch: Batch) -> dict[Any, Tensor]:
        concepts = torch.zeros(batch.tokens.numel(), len(mean))
        for index, slots in zip(batch.indices, batch.slots, strict=True):
            if index < len(members):
                concepts.index_add_(0, torch.tensor(members[index].read_slots(slots)), members[index].concepts - mean)
        real = (batch.layout.position.flatten() >= 0).nonzero()[:, 0].tolist()
        found, sums = activations(model, batch, [*points, *points.values()], real), dict[Any, Any]()
        for name, written in points.items():
            inputs, stream = found[name].float(), found[written].float()
            own = concepts[real].T.to(inputs.device)
            parts = inputs.sum(0), outer_sum(inputs, inputs), own @ inputs, own @ stream
            sums |= {(name, field): part for field, part in zip(Moments._fields, parts, strict=True)}
        return sums | {"tokens": torch.tensor(len(real))}

    queries = [own.query for own in members] + [Query((Prompt(window, 0),)) for window in general]
    totals = summed(model, queries, work, label="Finding the concept", apart="examples")
    count = float(totals["tokens"])
    return {name: Moments(*(totals[name, field].div_(count) for field in Moments._fields)) for name in points}


def leace(
    moments: Moments, damping: float, *, centred: bool
) -> tuple[Float[Tensor, "rank input"], Float[Tensor, "rank width"]]:
    """Readers and writers, such that the stream less `inputs @ readers.T @ writers` has no covariance with the concept.

    Of all such terms it has the least mean square. Where the inputs are the stream itself, it is the paper's eraser.
    """
    second = moments.second.double() - centred * torch.outer(moments.mean.double(), moments.mean.double())
    root = Cholesky.by_median(second, damping)
    mixing, sizes, axes = _leading(root.whiten(moments.with_concept))
    return root.unwhiten(axes).float(), ((mixing / sizes).T @ moments.stream_with_concept.double()).float()


def directions(moments: Moments) -> Float[Tensor, "rank width"]:
    """An orthonormal basis of the differences between the groups' means."""
    return _leading(moments.stream_with_concept)[2]


def _leading(rows: Float[Tensor, "concept feature"]) -> tuple[Tensor, Tensor, Tensor]:
    mixing, sizes, axes = torch.linalg.svd(rows, full_matrices=False)
    rank = int((sizes > RANK_TOLERANCE * sizes[0]).sum())
    return mixing[:, :rank], sizes[:rank], axes[:rank]
