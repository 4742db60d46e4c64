"""A search over a few numbers that each lie between zero and a bound."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from untilt.deferred import torch

if TYPE_CHECKING:
    from jaxtyping import Float
    from torch import Tensor

STEPS = 300


def minimise(
    loss: Callable[[Tensor], Float[Tensor, ""]], highest: Float[Tensor, "*number"], rate: float
) -> Float[Tensor, "*number"]:
    """Projected Adam from zero. Call it with gradients off."""
    numbers = torch.zeros_like(highest, requires_grad=True)
    optimiser = torch.optim.Adam([numbers], lr=rate)
    falling = torch.optim.lr_scheduler.LinearLR(optimiser, 1, 0, STEPS)
    for _ in range(STEPS):
        with torch.enable_grad():
            [numbers.grad] = torch.autograd.grad(loss(numbers), numbers)
        optimiser.step()
        falling.step()
        numbers.clamp_(torch.zeros_like(highest), highest)
    return numbers.detach()
