"""An edit that was made earlier, as a step of a recipe."""

from __future__ import annotations

from typing import Any, Literal

from pydantic import Field

from untilt.edits.edit import Edit
from untilt.edits.origin import Origin
from untilt.verify.guard import Guard

from .method import Fitted, Method


class Saved(Method):
    """Applies a saved edit as it is, to test it on other data or to build on it. Nothing is fitted."""

    fits_anything = False

    method: Literal["saved"] = "saved"
    path: str = Field(min_length=1)
    """A run folder, or what `Edit.save` wrote."""
    strength: float = 1
    """What the edit is scaled by."""
    any_weights: bool = False
    """Whether to accept an edit that was fitted on other weights of the same shape."""

    def check(self, model: Any, bias: Any) -> None:
        Edit.load(self.path)

    def _fit(self, model: Any, bias: Any, guard: Guard, seed: int) -> Fitted:
        edit = Edit.load(self.path)
        edit.origin.check(Origin.of(model), any_weights=self.any_weights)
        made = " ".join(step.get("summary", "") for step in edit.steps)
        return Fitted((self.strength * edit).changes, f"Applied a saved edit at {self.strength:.0%}. {made}".strip())
