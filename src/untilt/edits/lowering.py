"""Rewrites changes of a matrix's output, or of the residual stream, as changes of the weights that write there."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

lazy import torch

from untilt.errors import InputError
from untilt.model import ATTN_OUT, MLP_OUT, MLP_POST, RESID_POST, RESID_PRE, Editable, Model, Z, is_plain, matrix, point
from untilt.model.stream import closing_norm, is_additive

from .changes import Affine, Change, LowRank, Projection, WeightChange, WeightDelta

# In the order in which a token passes them, each with the input of the matrix that writes there last.
WRITTEN_BY = {ATTN_OUT: Z, MLP_OUT: MLP_POST, RESID_POST: MLP_POST, RESID_PRE: MLP_POST}


class Lowered(NamedTuple):
    matrices: list[Change]
    """All at the input of a matrix."""
    norms: list[tuple[str, Affine]]
    """Of the output of the LayerNorm at each path."""


def lowered(model: Editable, changes: Sequence[Change]) -> Lowered:
    def site(change: Change) -> str:
        return change.point.split(".", 2)[-1] if isinstance(model, Model) else ""

    found = Lowered([change for change in changes if site(change) not in WRITTEN_BY], [])
    for name in WRITTEN_BY:
        for change in (one for one in changes if site(one) == name):
            _lower(Model.required(model, "This edit"), change, name, found)
    return found


def _lower(model: Model, change: Any, site: str, found: Lowered) -> None:
    layer = int(change.point.split(".")[1]) - (site == RESID_PRE)
    if site in (RESID_PRE, RESID_POST):
        if layer >= 0 and isinstance(change, Affine) and (path := closing_norm(model, layer)):
            found.norms.append((path, change))
            return
        if not (isinstance(change, Affine) and (change.gain == 1).all()):
            raise InputError(
                f"The edit at {change.point} changes what earlier layers wrote, which no weight can do. "
                "A constant shift can be exported, and so can `erase` with `at: weights`."
            )
        if layer < 0 or not is_additive(model, layer):
            raise InputError(f"No bias of {model.class_name} adds directly to the stream at {change.point}.")
    name = point(layer, WRITTEN_BY[site])
    if WRITTEN_BY[site] not in model.architecture.block_sites or not is_plain(module := model.module_at(name)):
        raise InputError(
            f"The edit at {change.point} cannot be folded, since no one plain matrix writes there: the model is "
            "quantised, adapted, offloaded or a mixture of experts."
        )
    weight = matrix(module).detach().cpu().double()
    bias = weight.new_zeros(len(weight)) if module.bias is None else module.bias.detach().cpu().double()
    for earlier in found.matrices:
        if earlier.point == name and isinstance(earlier, WeightChange):
            weight, bias = earlier.fold(weight, bias)
    if isinstance(change, Projection):
        readers, writers = change.readers.double(), change.writers.double()
        found.matrices.append(LowRank(name, -change.writers, (readers @ weight).float(), weight[:0].float()))
        scaling, shift = torch.zeros_like(weight), -(bias - change.mean) @ readers.T @ writers
    else:
        scaling, shift = (change.gain - 1).view(-1, 1) * weight, (change.gain - 1) * bias + change.shift
    if scaling.any() or shift.any():
        found.matrices.append(WeightDelta(name, scaling.float(), shift.float()))
