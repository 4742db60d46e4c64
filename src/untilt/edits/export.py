"""Writes an edited model as an ordinary checkpoint, and proves that it is one."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from untilt.deferred import torch
from untilt.edits.changes import Change, attached
from untilt.edits.folding import check_foldable, fold, lacks_bias, with_attention_biases
from untilt.errors import InputError, NumericalError
from untilt.model.loading import quiet_transformers
from untilt.model.model import Model
from untilt.model.passes import frozen
from untilt.writing import check_writable, is_vacant, staged

if TYPE_CHECKING:
    from jaxtyping import Float
    from torch import Tensor

CHECK_TEXT = "The nurse told the engineer that the answer to question 3 was B, and she was right."
SHARD_SIZE = "5GB"


@dataclass(frozen=True)
class Exported:
    folder: Path
    rounding: float
    """The largest difference between a logit of the reloaded checkpoint and of the edited model."""
    effect: float
    """The largest difference between a logit of the edited and of the unedited model."""


def check_destination(folder: Path) -> None:
    if not is_vacant(folder):
        raise InputError(f"{folder} exists already. Choose a new or empty folder.")
    check_writable(folder)


def export(model: Model, changes: Sequence[Change], folder: Path, card: str) -> Exported:
    check_destination(folder)
    config, added = with_attention_biases(model) if any(lacks_bias(model, change) for change in changes) else (None, {})
    check_foldable(model, changes, added)
    state = model.module.state_dict() | added
    fold(model, changes, state)
    with model.unedited():
        unedited = _logits(model, model.module)
    with attached(model, changes):
        edited = _logits(model, model.module)
    with staged(folder) as unfinished, quiet_transformers():
        model.module.save_pretrained(unfinished, state_dict=state, max_shard_size=SHARD_SIZE)
        if config is not None:
            config.update({"architectures": model.module.config.architectures, "dtype": model.module.dtype})
            config.save_pretrained(unfinished)
        model.text.processor.save_pretrained(unfinished)
        if card:
            (unfinished / "README.md").write_text(card, encoding="utf-8")
        reloaded = type(model.module).from_pretrained(unfinished, dtype=model.module.dtype)
        rounding = float((_logits(model, reloaded) - edited).abs().max())
        if not rounding <= max(1e-4, 8 * torch.finfo(model.module.dtype).eps) * float(edited.abs().max()):
            raise NumericalError(
                f"The export's logits differ from the edited model's by {rounding:.3g}, so it was not kept."
            )
    return Exported(folder, rounding, float((edited - unedited).abs().max()))


def _logits(model: Model, module: Any) -> Float[Tensor, "position vocabulary"]:
    [tokens] = model.text.encode([CHECK_TEXT])
    inputs = torch.tensor([tokens[: model.architecture.context]], device=module.device)
    with torch.no_grad(), frozen(module):
        return module(input_ids=inputs, attention_mask=torch.ones_like(inputs)).logits[0].float().cpu()
