"""Gradients and the exact Hessian of a softmax last layer."""

from __future__ import annotations

from dataclasses import dataclass

from einops import rearrange
lazy import torch
lazy from jaxtyping import Float
lazy from torch import Tensor

from untilt.biases.pair_tables import Pairs, class_log_probs, pair_table
from untilt.edits.changes import WeightDelta
from untilt.errors import InputError
from untilt.model import Classifier, Reading
lazy from untilt.model import kernels

# The Hessian of so many takes 800 MB in double precision.
MAX_PARAMETERS = 10_000
# Bounds the memory of the outer products.
EXAMPLES_AT_ONCE = 4096


@dataclass(frozen=True)
class LastLayer:
    """Coordinates in which every feature has unit mean square, so that one damping suits features of any scale."""

    point: str
    scale: Float[Tensor, "feature"]
    has_bias: bool

    @classmethod
    def of(cls, model: Classifier, *readings: Reading) -> LastLayer:
        layer = model.module_at(readings[0].point)
        if (size := layer.out_features * (layer.in_features + 1)) > MAX_PARAMETERS:
            raise InputError(
                f"The last layer of {model.name} has {size:,} parameters. Its exact Hessian allows {MAX_PARAMETERS:,}."
            )
        scale = torch.cat([reading.features for reading in readings]).double().square().mean(0).sqrt()
        return cls(readings[0].point, torch.where(scale > 0, scale, 1), layer.bias is not None)

    def inputs(self, reading: Reading) -> Float[Tensor, "example input"]:
        return torch.nn.functional.pad(reading.features / self.scale, (0, int(self.has_bias)), value=1.0)

    def no_step(self, pairs: Pairs) -> Float[Tensor, "output input"]:
        return self.scale.new_zeros(pairs.given.logits.shape[1], len(self.scale) + self.has_bias)

    def table(self, pairs: Pairs, step: Tensor | None = None) -> Float[Tensor, "example 3 class"]:
        """Of the pairs, after the step."""
        step = self.no_step(pairs) if step is None else step
        return pair_table(pairs, *(side.logits + self.inputs(side) @ step.T for side in (pairs.given, pairs.changed)))

    def change(self, step: Float[Tensor, "output input"]) -> WeightDelta:
        weight = step[:, : len(self.scale)] / self.scale
        return WeightDelta(self.point, weight.float(), (step[:, -1] * self.has_bias).float())


def residuals(
    logits: Float[Tensor, "example output"], targets: Float[Tensor, "example class"]
) -> Float[Tensor, "example output"]:
    """The gradient of the cross-entropy by the logits."""
    return (class_log_probs(logits).exp() - targets)[:, -logits.shape[1] :]


def hessian(
    inputs: Float[Tensor, "example input"], logits: Float[Tensor, "example output"]
) -> Float[Tensor, "parameter parameter"]:
    """Of the mean cross-entropy: the mean of (diag p − p pᵀ) ⊗ x xᵀ. The labels do not enter."""
    outputs, size = logits.shape[1], inputs.shape[1]
    total = inputs.new_zeros(outputs * size, outputs * size)
    chances = class_log_probs(logits).exp()[:, -outputs:].to(inputs)
    for x, p in zip(inputs.split(EXAMPLES_AT_ONCE), chances.split(EXAMPLES_AT_ONCE), strict=True):
        weighted = rearrange(p.T[:, None] * x.T, "output input example -> (output input) example").contiguous()
        total += torch.block_diag(*kernels.linear(weighted, x.T).split(size)) - kernels.linear(weighted, weighted)
    return total / len(inputs)


def solve(
    curvature: Float[Tensor, "parameter parameter"], gradient: Float[Tensor, "output input"], damping: float
) -> Tensor:
    """(H + damping · I)⁻¹ g, in double precision."""
    damped = curvature.double() + damping * torch.eye(len(curvature), dtype=torch.float64)
    return torch.linalg.solve(damped, gradient.flatten().double()).view_as(gradient)
