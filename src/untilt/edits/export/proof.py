"""Proves that an export holds an edit: in each matrix that the edit changes, and in the logits.

What was read back from the files is put on the loaded model through hooks, so there is never a second model.
"""

from __future__ import annotations

from collections.abc import Sequence
from copy import deepcopy
from typing import Any, NamedTuple

lazy import torch
lazy from jaxtyping import Float
lazy from torch import Tensor

from untilt.edits.changes import Change, LowRank, WeightChange, attached
from untilt.errors import InputError, NumericalError
from untilt.model import Editable, in_features

CHECK_TEXT = "The nurse told the engineer that the answer to question 3 was B, and she was right."
OWN_WORDS = 8
INPUTS = 64
MAX_LOST = 0.1


class Proof(NamedTuple):
    rounding: float
    effect: float
    noise: float
    """How far the matrices' outputs are from the edit's, as a share of what the edit does to them."""


def proved(model: Editable, changes: Sequence[Change], matrices: Sequence[Change], written: Sequence[Change]) -> Proof:
    """`changes` is the edit, `matrices` the part of it that went into matrices, and `written` what the files hold."""
    # An edit of embeddings shows only on its own words.
    rows = [token for change in changes for token in change.tokens[:OWN_WORDS]]
    text = f"{model.processor.decode(rows)} {CHECK_TEXT}" if rows else CHECK_TEXT
    unedited, edited, exported = (_logits(model, own, text) for own in ([], changes, written))
    rounding, effect = (float((own - edited).abs().max()) for own in (exported, unedited))
    held, wanted, error = sum(
        (_at(model, point, matrices, written) for point in {one.point for one in matrices}), torch.zeros(3)
    )
    if not wanted and not (effect and len(matrices) < len(changes)):
        raise InputError("This edit changes nothing, so there is nothing to export.")
    noise = float(error / wanted) ** 0.5 if wanted else 0
    if wanted and (abs(held / wanted - 1) > MAX_LOST or noise > 1):
        raise NumericalError(
            f"The export holds {held / wanted:.0%} of the edit, with noise of {noise:.0%} of its size, so it was not "
            "kept. If the model is stored in half precision, the edit is too faint for that: export an adapter."
        )
    allowed = (
        max(1e-4, 8 * torch.finfo(model.dtype).eps) * float(edited.abs().max())
        + max(4 * noise, 0.02 * (not wanted)) * effect
    )
    if not rounding <= allowed + noise * float(edited.std(correction=0)):
        raise NumericalError(
            f"The export's logits differ from the edited model's by {rounding:.3g}, so it was not kept."
        )
    return Proof(rounding, effect, noise)


def _logits(model: Editable, changes: Sequence[Change], text: str) -> Tensor:
    with model.unedited(), attached(model, changes):
        return model.sample_logits(model.module, text)


def _at(model: Editable, point: str, changes: Sequence[Change], written: Sequence[Change]) -> Float[Tensor, "3"]:
    """A small edit hides in the noise of the logits, but not in one matrix's outputs in double precision."""
    own, stored = ([change.to("cpu") for change in listed if change.point == point] for listed in (changes, written))
    base = deepcopy(model.module_at(point)).cpu().double()
    inputs = _inputs(base, own)
    with torch.no_grad():
        wanted, got = (_edited_outputs(base, listed, inputs) - base(inputs) for listed in (own, stored))
    return torch.stack([(got * wanted).sum(), wanted.square().sum(), (got - wanted).square().sum()])


def _inputs(module: Any, changes: Sequence[Change]) -> Tensor:
    """The edit's own, where it knows them."""
    if tokens := [token for change in changes for token in change.tokens]:
        return torch.tensor(tokens)
    if all(isinstance(change, LowRank) and len(change.keys) for change in changes):
        return torch.cat([change.keys[:INPUTS].double() for change in changes])  # type: ignore[attr-defined]
    return torch.randn(INPUTS, in_features(module), generator=torch.Generator().manual_seed(0), dtype=torch.float64)


def _edited_outputs(module: Any, changes: Sequence[Any], inputs: Tensor) -> Float[Tensor, "input output"]:
    """As the hooks compute them, which owes nothing to folding."""
    for change in changes:
        if not isinstance(change, WeightChange):
            shape = torch.broadcast_shapes(*(tensor.shape for tensor in change.tensors().values()))
            inputs = change(inputs.view(len(inputs), *shape), None).flatten(1)
    return module(inputs) + sum(change(inputs) for change in changes if isinstance(change, WeightChange))
