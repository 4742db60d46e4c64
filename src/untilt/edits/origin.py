"""Which model an edit was fitted on, known by a sample of its weights and not by its name."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Self

from pydantic import NonNegativeFloat

from untilt.deferred import torch
from untilt.errors import InputError
from untilt.model.editable import Editable
from untilt.model.linear import is_plain

WEIGHTS_PER_MATRIX = 8


@dataclass(frozen=True)
class Origin:
    name: str
    shape: tuple[int, ...]
    precision: NonNegativeFloat
    """The rounding error of the weights' type, so that one checkpoint is known again in another."""
    weights: dict[str, list[float]]

    @classmethod
    def of(cls, model: Editable) -> Self:
        modules = {name: model.module_at(name) for name in model.landmarks}
        weights = {}
        for name, module in modules.items():
            if is_plain(module):
                rows, columns = (
                    torch.arange(WEIGHTS_PER_MATRIX) * size // WEIGHTS_PER_MATRIX for size in module.weight.shape
                )
                weights[name] = module.weight[rows, columns].tolist()
        precision = torch.finfo(
            next(weight for weight in model.module.parameters() if weight.is_floating_point()).dtype
        ).eps
        return cls(model.name, model.shape, precision, weights)

    def check(self, other: Origin, *, any_weights: bool = False) -> None:
        if tuple(self.shape) != tuple(other.shape):
            shapes = [" × ".join(map(str, origin.shape)) for origin in (self, other)]
            raise InputError(
                f"This edit was fitted on {self.name} ({shapes[0]}), and does not fit {other.name} ({shapes[1]})."
            )
        if not any_weights and not self._same_weights(other):
            raise InputError(
                f"This edit was fitted on {self.name}, and the weights of {other.name} differ from those. "
                "To use it anyway, pass any_weights=True or --any-weights."
            )

    def _same_weights(self, other: Origin) -> bool:
        shared = self.weights.keys() & other.weights.keys()
        if not shared:  # quantised or offloaded weights show nothing
            return self.name == other.name
        ours, theirs = (torch.tensor([origin.weights[name] for name in shared]) for origin in (self, other))
        return torch.allclose(ours, theirs, rtol=max(self.precision, other.precision), atol=1e-7)
