"""A matrix's changes as the two factors of an adapter."""

from collections.abc import Sequence
from typing import Any

lazy import torch
lazy from jaxtyping import Float
lazy from torch import Tensor

from untilt.edits.changes import Change, LowRank, RowDelta, WeightDelta
from untilt.edits.folding import check_foldable, folded
from untilt.edits.lowering import Lowered
from untilt.errors import InputError
from untilt.model import Editable, matrix

type Factors = tuple[Float[Tensor, "rank input"], Float[Tensor, "rank output"]]


def by_matrix(model: Editable, edit: Lowered) -> dict[str, tuple[Factors, Float[Tensor, "output"]]]:
    """Exact factors for each hook point, and the constant that they leave."""
    if edit.norms:
        raise InputError("This edit changes a LayerNorm, which an adapter cannot. Export a checkpoint.")
    changes = edit.matrices
    check_foldable(model, changes, [f"{model.site(change.point).path}.bias" for change in changes])
    return {
        point: _factors(model.module_at(point), [change for change in changes if change.point == point])
        for point in dict.fromkeys(change.point for change in changes)
    }


def without_constants(model: Editable, edit: Lowered) -> dict[str, Factors]:
    found = by_matrix(model, edit)
    for point in (point for point, (_, constant) in found.items() if constant.any()):
        raise InputError(
            f"The edit adds a constant at {point}, and servers take no adapter with a bias. `edit export` on a run "
            "can approximate it. Or export a checkpoint, or ablate with `replacement: zero`."
        )
    return {point: (down.float(), up.float()) for point, ((down, up), _) in found.items()}


def as_change(model: Editable, point: str, down: Tensor, up: Tensor) -> Change:
    if isinstance(model.module_at(point), torch.nn.Embedding):
        return RowDelta(point, rows := up.any(0).nonzero()[:, 0], up[:, rows].T @ down)
    return LowRank(point, up, down, down[:0])


def _factors(module: Any, changes: Sequence[Change]) -> tuple[Factors, Tensor]:
    weight = matrix(module).detach().cpu()
    shifts = [change.bias for change in changes if isinstance(change, WeightDelta) and not change.weight.any()]
    if (own := [factors for change in changes if (factors := change.lora())]) and len(own + shifts) == len(changes):
        down, up = map(torch.cat, zip(*own, strict=True))
        if len(down) <= min(weight.shape):
            return (down, up), sum(shifts, up.new_zeros(up.shape[1]))
    edited, constant = folded(changes, weight.double(), torch.zeros(len(weight), dtype=torch.float64))
    delta = edited - weight.double()
    # An ablation changes a few columns, and an edit of embeddings a few rows. A dense change keeps its full rank.
    rows, columns = (delta.any(axis).nonzero()[:, 0] if delta.any() else torch.zeros(1).long() for axis in (1, 0))
    if len(columns) < len(rows):
        return (torch.nn.functional.one_hot(columns, delta.shape[1]), delta[:, columns].T), constant
    return (delta[rows], torch.nn.functional.one_hot(rows, len(delta))), constant
