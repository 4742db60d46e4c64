"""`edit apply --dry-run`: what a recipe will take, from its examples and the model's config."""

from __future__ import annotations

import time
from typing import Any, NamedTuple

lazy import torch

from untilt.biases import Bias, TokenBias
from untilt.errors import InputError
from untilt.model import ModelSpec, shared_length
from untilt.model.mixers import skeleton
from untilt.model.room import CPU_TOKENS, accelerator_tokens, bytes_a_token, capacity, inner_width
from untilt.model.runner import distinct_tokens
lazy from untilt.model import kernels

from .applying import Plan
from .recipe import Recipe

# Python with torch and transformers in it.
PROCESS_BYTES = 0.75e9
# Of the rate of one large product. Passes also pad, normalise and attend.
EFFICIENCY = 0.7
# The guard's text is read before and after, for tuning and for the report. Its replies add about a pass.
GUARD_PASSES = 4
# The logits of a passage, their logarithms and a gradient, in float32.
LOGIT_ROWS, LOGIT_COPIES = 512, 3
SAMPLED = 64


class Estimate(NamedTuple):
    device: str
    accelerator_bytes: float
    host_bytes: float
    seconds: float

    def __str__(self) -> str:
        on_card = f"{self.accelerator_bytes / 1e9:.1f} GB on {self.device}, and " * bool(self.accelerator_bytes)
        return (
            f"Memory: about {on_card}{self.host_bytes / 1e9:.1f} GB on the CPU.\n"
            f"Time: roughly {max(self.seconds / 60, 0.1):.1f} minutes. "
            "A search, or an edit that the guard weakens, takes longer."
        )


def estimate(recipe: Recipe, trust_remote_code: bool = False) -> Estimate:
    """Everything that a run would refuse before its weights load is refused here too."""
    plan, spec = Plan.of(recipe), recipe.model.spec(trust_remote_code)
    recipe.guard.check()
    plan.check(spec)
    if not isinstance(spec, ModelSpec):
        raise InputError("The recipe is sound, but only a language model's run can be estimated.")
    config, (device, dtype) = recipe.model.config(trust_remote_code), recipe.model.placed(trust_remote_code)
    parts = skeleton(config, spec.class_name)
    weights = sum(map(torch.numel, parts.parameters())) * dtype.itemsize
    costs = [method.cost(fit, _tokens(spec, fit)) for method, fit in plan.steps()]
    read = GUARD_PASSES * recipe.guard.tokens + sum(
        _tokens(spec, one.test) * (2 + len(one.test.remedies())) for one in plan.biases
    )
    operations = 2 * sum(map(torch.numel, parts.get_submodule(spec.architecture.blocks).parameters()))
    budget = (
        CPU_TOKENS if device.type == "cpu" else accelerator_tokens(config, dtype.itemsize, capacity(device) - weights)
    )
    kept = min(budget, max(cost.gradient_tokens for cost in costs)) * bytes_a_token(config, dtype.itemsize)
    passing = weights + kept + 4 * LOGIT_ROWS * LOGIT_COPIES * config.get_text_config(decoder=True).vocab_size
    host = PROCESS_BYTES + 4 * max(cost.moments for cost in costs) * inner_width(config) ** 2
    seconds = (read + sum(cost.tokens for cost in costs)) * operations / (EFFICIENCY * _rate(device, dtype))
    on_card = passing * (device.type != "cpu")
    return Estimate(str(device), on_card, host + passing - on_card, seconds)


def _tokens(spec: Any, bias: Bias) -> float:
    """Of one pass over the examples. What all begin with, such as a system prompt, is read once."""
    assert isinstance(bias, TokenBias)
    queries = list(bias.sample(SAMPLED).queries(spec))
    prompts = [prompt.tokens for query in queries for prompt in query.prompts]
    common = shared_length(min(prompts), max(prompts)) * (len(queries) > 1)
    return len(bias) * (sum(map(distinct_tokens, queries)) / len(queries) - common)


def _rate(device: torch.device, dtype: torch.dtype) -> float:
    """Operations a second, in one large product."""
    size = 768 if device.type == "cpu" else 4096
    square, times = torch.ones(size, size, device=device, dtype=dtype), []
    for _ in range(4):
        started = time.perf_counter()
        kernels.linear(square, square)[0, 0].item()
        times.append(time.perf_counter() - started)
    return 2 * size**3 / min(times)
