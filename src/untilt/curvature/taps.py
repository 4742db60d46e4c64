"""What goes into a model's matrices, and the gradient of what comes out. Together they make a weight's gradient."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

lazy import torch
lazy from jaxtyping import Float
lazy from torch import Tensor

from untilt.errors import NumericalError
from untilt.model import Editable
lazy from untilt.model import kernels


@dataclass
class Taps:
    """Holds the latest pass. The weights themselves never ask for a gradient, so they may be quantised."""

    inputs: dict[str, Float[Tensor, "token input"]] = field(default_factory=dict)
    outputs: dict[str, Tensor] = field(default_factory=dict)

    def output_gradients(
        self, value: Float[Tensor, ""], *, again: bool = False
    ) -> dict[str, Float[Tensor, "token output"]]:
        """The gradient of `value` by each matrix's output. With `again`, another can be taken afterwards."""
        found = torch.autograd.grad(value, list(self.outputs.values()), retain_graph=again)
        for point, gradient in zip(self.outputs, found, strict=True):
            if not gradient.sum(dtype=torch.float32).isfinite():
                raise NumericalError(f"The gradient is not finite at {point}. Try dtype float32 or bfloat16.")
        return {point: gradient.flatten(0, -2).float() for point, gradient in zip(self.outputs, found, strict=True)}


@contextmanager
def tapped(model: Editable, points: Sequence[str]) -> Iterator[Taps]:
    """Turns gradients on, and taps the matrices whose inputs are `points`."""
    taps = Taps()

    def keep(point: str, _: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        taps.inputs[point] = inputs[0].detach().flatten(0, -2).float()
        taps.outputs[point] = output if output.requires_grad else output.detach().requires_grad_()
        return taps.outputs[point]

    with ExitStack() as stack, torch.enable_grad():
        for point in points:
            stack.enter_context(model.module_at(point).register_forward_hook(partial(keep, point)))
        yield taps


def outer_sum(left: Float[Tensor, "token left"], right: Float[Tensor, "token right"]) -> Float[Tensor, "left right"]:
    return kernels.linear(left.T.contiguous(), right.T)
