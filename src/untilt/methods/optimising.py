"""Smooth problems that need no pass of the model: torch gives the gradient, and scipy does the search."""

from collections.abc import Callable
from typing import Any

lazy import torch
lazy from jaxtyping import Float
lazy from scipy import optimize
lazy from threadpoolctl import threadpool_limits
lazy from torch import Tensor


def minimise(
    loss: Callable[[Tensor], Float[Tensor, ""]],
    start: Float[Tensor, "*number"],
    bounds: tuple[float, float] | None = None,
) -> Float[Tensor, "*number"]:
    """L-BFGS-B, in double precision."""

    def value_and_gradient(flat: Any) -> tuple[float, Any]:
        with torch.enable_grad():
            value = loss(numbers := torch.tensor(flat.reshape(start.shape), requires_grad=True))
            return float(value.detach()), torch.autograd.grad(value, numbers)[0].flatten().numpy()

    # scipy's threads and torch's would take turns spinning on the same cores.
    with threadpool_limits(1, "blas"):
        limits = bounds and optimize.Bounds(*bounds)
        found = optimize.minimize(
            value_and_gradient, start.flatten().numpy(), method="L-BFGS-B", jac=True, bounds=limits
        )
    return torch.tensor(found.x).view(start.shape)
