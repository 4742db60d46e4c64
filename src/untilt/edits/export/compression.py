"""An edit as a LoRA of a given rank: the nearest on the inputs that its matrices really get."""

from collections.abc import Sequence

lazy import torch
lazy from jaxtyping import Float
lazy from torch import Tensor

from untilt.curvature.moments import Cholesky
from untilt.curvature.taps import outer_sum
from untilt.edits.changes import LowRank
from untilt.model import Model, Query
from untilt.model.runner import Batch, activations, summed

from .factors import Factors

DAMPING = 0.01


def ordered(model: Model, found: dict[str, tuple[Factors, Tensor]], queries: Sequence[Query]) -> list[LowRank]:
    """Each matrix's change with its rows in the order of their effect on the queries, so that any first few are best.

    A constant becomes one more row, whose reader gives nearly one for every input.
    """

    def work(batch: Batch) -> dict[tuple[str, int], Tensor]:
        real, sums = batch.layout.position.flatten() >= 0, {("", 0): (batch.layout.position >= 0).sum().cpu()}
        for name, inputs in activations(model, batch, [*found]).items():
            own = inputs[real.to(inputs.device)].flatten(1).float()
            sums |= {(name, 1): own.sum(0).cpu(), (name, 2): outer_sum(own, own).cpu()}
        return sums

    with torch.no_grad():
        sums = summed(model, queries, work, label="Reading the matrices' inputs")
    return [
        _ordered(name, *factors, constant, sums[name, 1] / sums["", 0], sums.pop((name, 2)) / sums["", 0])
        for name, (factors, constant) in found.items()
    ]


def _ordered(
    name: str, down: Tensor, up: Tensor, constant: Tensor, mean: Tensor, second: Float[Tensor, "input input"]
) -> LowRank:
    down, up = down.float(), up.float()
    if constant.any():
        root = Cholesky.by_median(second, DAMPING)
        reader = root.unwhiten(root.whiten(mean[None]))
        down, up = torch.cat([down, reader / (reader @ mean)]), torch.cat([up, constant[None].float()])
    basis, mixing = torch.linalg.qr(up.T)
    rows = mixing @ down
    spread = rows @ second @ rows.T + DAMPING * second.diagonal().median() * rows @ rows.T
    axes = torch.linalg.eigh(spread.double()).eigenvectors.flip(-1).float()
    return LowRank(name, (basis @ axes).T.contiguous(), axes.T @ rows, rows[:0])


def truncated(changes: Sequence[LowRank], rank: int) -> list[LowRank]:
    return [LowRank(one.point, one.values[:rank], one.readers[:rank], one.keys) for one in changes]
