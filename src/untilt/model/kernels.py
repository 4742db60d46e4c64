"""Faster float32 kernels for the CPU. They agree with torch's defaults to rounding.

torch sends float32 products to MKL, which runs at under half speed on AMD processors with AVX-512. oneDNN has no such
penalty, but without AVX-512 it is a tenth slower than MKL.
This module imports torch at once, so import it lazily.
"""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn
from transformers.activations import NewGELUActivation

from .linear import is_plain, matrix
from .shadow import shadowed

HAS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.weight = weight
        return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return linear(gradient.contiguous(), context.weight.T), None, None


def linear(
    inputs: Float[Tensor, "*batch input"],
    weight: Float[Tensor, "output input"],
    bias: Float[Tensor, "output"] | None = None,
) -> Float[Tensor, "*batch output"]:
    """`torch.nn.functional.linear`, for a weight and bias that need no gradient."""
    if HAS_ONEDNN and inputs.is_cpu and inputs.dtype == weight.dtype == torch.float32 and inputs.numel():
        # With gaps between its rows, oneDNN takes a kernel that is a hundred times slower.
        weight = weight if weight.T.is_contiguous() else weight.contiguous()
        rows = inputs.reshape(-1, inputs.shape[-1])  # a tenth faster than a batch of matrices
        outputs = _OneDnnLinear.apply(rows, weight.detach(), None if bias is None else bias.detach())
        return outputs.view(*inputs.shape[:-1], -1)
    return nn.functional.linear(inputs, weight, bias)


def gelu(inputs: Float[Tensor, "..."]) -> Float[Tensor, "..."]:
    """GPT-2's GELU. (1 + tanh u) / 2 is sigmoid(2u), which a CPU computes several times faster."""
    if inputs.requires_grad or not inputs.is_cpu or inputs.dtype != torch.float32:
        return nn.functional.gelu(inputs, approximate="tanh")
    slope = 2 * math.sqrt(2 / math.pi)
    return (
        torch.addcmul(torch.tensor(slope), inputs, inputs, value=0.044715 * slope).mul_(inputs).sigmoid_().mul_(inputs)
    )


@contextmanager
def fast_kernels(root: nn.Module) -> Iterator[None]:
    with ExitStack() as stack:
        for module in root.modules():
            if "forward" in vars(module):
                continue
            if is_plain(module):
                replacement = partial(linear, weight=matrix(module), bias=module.bias)  # type: ignore[arg-type]
                stack.enter_context(shadowed(module, "forward", replacement))
            elif type(module) is NewGELUActivation:
                stack.enter_context(shadowed(module, "forward", gelu))
        yield
