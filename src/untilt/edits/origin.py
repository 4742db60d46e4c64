"""Which model an edit was fitted on, known by a sample of its weights and not by its name."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Self

from untilt.deferred import torch
from untilt.errors import InputError
from untilt.model.architecture import MLP_POST, Z
from untilt.model.linear import is_plain
from untilt.model.model import Model

WEIGHTS_PER_MATRIX = 8


@dataclass(frozen=True)
class Origin:
    name: str
    architecture: str
    head_shape: tuple[int, ...]
    precision: float
    """The rounding error of the weights' type, so that one checkpoint is known again in another."""
    weights: dict[str, list[float]]

    @classmethod
    def of(cls, model: Model) -> Self:
        sites = [site for site in (Z, MLP_POST) if site in model.architecture.block_sites]
        modules = {name: model.module_at(name) for site in sites for name in model.architecture.points(site)}
        weights = {}
        for name, module in modules.items():
            if is_plain(module):
                rows, columns = (
                    torch.arange(WEIGHTS_PER_MATRIX) * size // WEIGHTS_PER_MATRIX for size in module.weight.shape
                )
                weights[name] = module.weight[rows, columns].tolist()
        return cls(model.name, model.architecture.name, model.head_shape, torch.finfo(model.module.dtype).eps, weights)

    def check(self, other: Origin, *, any_weights: bool = False) -> None:
        if tuple(self.head_shape) != tuple(other.head_shape):
            shapes = [" × ".join(map(str, origin.head_shape)) for origin in (self, other)]
            raise InputError(
                f"This edit was fitted on {self.name} (layers × heads × size = {shapes[0]}), "
                f"and does not fit {other.name} ({shapes[1]})."
            )
        if not any_weights and not self._same_weights(other):
            raise InputError(
                f"This edit was fitted on {self.name}, and the weights of {other.name} differ from those. "
                "To use it anyway, pass any_weights=True or --any-weights."
            )

    def _same_weights(self, other: Origin) -> bool:
        shared = self.weights.keys() & other.weights.keys()
        ours, theirs = (torch.tensor([origin.weights[name] for name in shared]) for origin in (self, other))
        return torch.allclose(ours, theirs, rtol=max(self.precision, other.precision), atol=1e-7)
