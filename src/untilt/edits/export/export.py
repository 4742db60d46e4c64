"""Writes an edited model as an ordinary checkpoint or adapter, and proves that it is the edited model."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from untilt.edits.changes import Change, changes_on
from untilt.edits.folding import check_foldable, fold, foldable, with_biases
from untilt.edits.lowering import Lowered
from untilt.errors import InputError, suggest
from untilt.model import Editable, quiet_transformers
from untilt.writing import check_writable, is_vacant, staged_weights

from .peft import write_adapter
from .proof import Proof

SHARD_SIZE = "5GB"
Format = Literal["hf", "peft"]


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


def write_checkpoint(model: Editable, edit: Lowered, folder: Path) -> Any:
    """Gives the model as it loads from `folder`."""
    config, added = with_biases(model, edit.matrices)
    check_foldable(model, edit.matrices, added)
    state = model.module.state_dict() | added
    fold(model, edit, state)
    model.module.save_pretrained(folder, state_dict=state, max_shard_size=SHARD_SIZE)
    if config is not None:
        config.update({"architectures": model.module.config.architectures, "dtype": model.module.dtype})
        config.save_pretrained(folder)
    return type(model.module).from_pretrained(folder, dtype=model.module.dtype)


WRITERS = {"hf": write_checkpoint, "peft": write_adapter}


def export(model: Editable, changes: Sequence[Change], folder: Path, card: str, format: Format = "hf") -> Exported:
    if format not in WRITERS:
        raise InputError(f"There is no format '{format}'. {suggest(format, WRITERS)}")
    if not hasattr(model.module, "save_pretrained"):
        raise InputError(
            "Only a transformers model has a checkpoint. Save `state_dict()` inside `edit.applied(model)`."
        )
    if changes_on(model):
        raise InputError(
            "Export outside `applied`, or what is applied would be saved too. To export two edits, add them."
        )
    check_destination(folder)
    edit = foldable(model, changes)
    proof = Proof(model, changes, edit)
    with staged_weights(folder) as unfinished, quiet_transformers():
        reloaded = WRITERS[format](model, edit, unfinished)
        _write_processor(model, unfinished, folder)
        if card:
            (unfinished / "README.md").write_text(card, encoding="utf-8")
        rounding = proof.check(reloaded)
    return Exported(folder, rounding, proof.effect)


def _write_processor(model: Editable, unfinished: Path, folder: Path) -> None:
    try:
        model.processor.save_pretrained(unfinished)
    except Exception as error:  # tokenizers reports a full disk as a bare Exception
        raise OSError(f"Cannot write the tokenizer into {folder}: {error}") from error
