"""Writes an edited model as an ordinary checkpoint or adapter, and proves that it is the edited model."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from untilt.edits.changes import Change, changes_on
from untilt.edits.folding import foldable
from untilt.errors import InputError, suggest
from untilt.model import Editable, quiet_transformers
from untilt.writing import check_writable, is_vacant, staged_weights

from .adapter import write_adapter
from .checkpoint import write_checkpoint
from .llama_cpp import is_control_vector, write_control_vector, write_lora
from .proof import proved

Format = Literal["hf", "peft", "gguf"]
WRITERS = {"hf": write_checkpoint, "peft": write_adapter, "gguf": write_lora}
# With more noise, what was measured of the edit no longer speaks for the export.
NOISE_IGNORED = 0.01

type Card = str | Callable[[Sequence[Change] | None], str]
"""The model card. A function gets what the files hold, if that is not quite the edit, and may refuse it."""


@dataclass(frozen=True)
class Exported:
    folder: Path
    rounding: float
    """The largest difference between a logit of the export and of the edited model."""
    effect: float
    """The largest difference between a logit of the edited and of the unedited model."""
    note: str = ""
    """What was approximated, and how that measured."""


def check_destination(folder: Path) -> None:
    if not is_vacant(folder):
        raise InputError(f"{folder} exists already. Choose a new or empty folder.")
    check_writable(folder)


def check_exportable(model: Editable, folder: Path, format: str) -> None:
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


def export(model: Editable, changes: Sequence[Change], folder: Path, card: Card, format: Format = "hf") -> Exported:
    check_exportable(model, folder, format)
    if not changes:
        raise InputError("This edit changes nothing, so there is nothing to export.")
    edit = None if format == "gguf" and is_control_vector(changes) else foldable(model, changes)
    with staged_weights(folder) as unfinished, quiet_transformers():
        written = WRITERS[format](model, edit, unfinished) if edit else write_control_vector(model, changes, unfinished)
        proof = proved(model, changes, edit.matrices if edit else [], written)
        if text := card(written if proof.noise > NOISE_IGNORED else None) if callable(card) else card:
            (unfinished / "README.md").write_text(text, encoding="utf-8")
    return Exported(folder, proof.rounding, proof.effect)
