"""Which model an edit was fitted on, known by its weights and not by its name."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import Any, Self

from pydantic import NonNegativeFloat
lazy import torch

from untilt.caching import checksum
from untilt.errors import InputError
from untilt.model import Editable, is_plain

WEIGHTS_PER_MATRIX = 8
# What PEFT and TransformerLens put into the names of the weights that they wrap.
WRAPPERS = re.compile(r"\.(base_layer|_original_component)")
ADAPTER = "lora_B"


@dataclass(frozen=True)
class Origin:
    name: str
    shape: tuple[int, ...]
    precision: NonNegativeFloat
    """The rounding error of the weights' type, so that one checkpoint is known again in another."""
    weights: dict[str, list[float]]
    """A sample of each, by its hook point or its own name."""
    checksums: dict[str, str] = field(default_factory=dict)
    """Of each whole weight, by its name and type."""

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
        every = {WRAPPERS.sub("", name): weight for name, weight in model.module.named_parameters()}
        precision = max(torch.finfo(weight.dtype).eps for weight in every.values() if weight.is_floating_point())
        readable = {name: weight.detach() for name, weight in every.items() if _is_readable(weight)}
        weights |= {name: _sample(weight) for name, weight in readable.items()}
        checksums = {f"{name} {weight.dtype}": checksum(weight)[:16] for name, weight in readable.items()}
        return cls(model.name, model.shape, precision, weights, checksums)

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
        if any(self.checksums[name] != other.checksums[name] for name in self.checksums.keys() & other.checksums):
            return False
        if self.checksums and other.checksums and self._adapters() != other._adapters():
            return False
        if any(len(self.weights[name]) != len(other.weights[name]) for name in shared):
            return False
        ours, theirs = (torch.tensor([one for name in shared for one in own.weights[name]]) for own in (self, other))
        return torch.allclose(ours, theirs, rtol=max(self.precision, other.precision), atol=1e-7)

    def _adapters(self) -> set[str]:
        """A fresh adapter is zero, and changes nothing."""
        return {name for name, sample in self.weights.items() if ADAPTER in name and any(sample)}


def _is_readable(weight: Any) -> bool:
    """Not offloaded, and not quantised."""
    plain = type(weight) is torch.nn.Parameter and type(weight.data) is torch.Tensor and not weight.is_meta
    return plain and weight.is_floating_point() and weight.element_size() > 1 and weight.numel() > 0


def _sample(weight: Any) -> list[float]:
    places = torch.linspace(0, weight.numel() - 1, WEIGHTS_PER_MATRIX, dtype=torch.float64).long()
    return weight[torch.unravel_index(places, weight.shape or (1,))[: weight.ndim]].flatten().nan_to_num().tolist()
