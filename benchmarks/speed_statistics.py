"""The curvature behind `influence`, `rome` and `memit`, beside plain PyTorch."""

import os
import tempfile
from contextlib import ExitStack
from functools import partial
from unittest.mock import patch

import torch
from batched import batches
from timing import Job, correlation, timed

import untilt
from untilt.curvature.moments import moments
from untilt.locators.examples import DAMPING

MODEL, LAYERS = "openai-community/gpt2", [3, 6]
FEATURES, CLASSES = 100, 10


def uncached_moments(model, windows):
    with tempfile.TemporaryDirectory() as empty, patch.dict(os.environ, UNTILT_CACHE=empty):
        found = moments(model, windows, [f"blocks.{layer}.mlp.hook_post" for layer in LAYERS], ["keys"])
    return torch.stack([*found.values()])


@torch.no_grad()
def moments_with_hooks(model, windows):
    """Both layers in one pass, which ends after the second."""
    body, sums = model.module.transformer, {}

    def add(layer, _, inputs):
        keys = inputs[0][mask.bool()]
        sums[layer] = sums.get(layer, 0) + keys.T @ keys

    with ExitStack() as stack:
        stack.enter_context(patch.object(body, "h", body.h[: max(LAYERS) + 1]))
        for layer in LAYERS:
            stack.enter_context(body.h[layer].mlp.c_proj.register_forward_pre_hook(partial(add, layer)))
        for _, tokens, mask in batches(windows):
            body(tokens.to(model.device), attention_mask=mask.to(model.device), use_cache=False)
    return torch.stack([*sums.values()]) / sum(map(len, windows))


def influence_with_torch_func(layer, inputs, changed, labels):
    """The exact Hessian and each example's gradient, by automatic differentiation. The features have unit size."""
    weights = torch.cat([layer.weight, layer.bias[:, None]], dim=1).detach()
    given, other = (torch.nn.functional.pad(side, (0, 1), value=1.0) for side in (inputs, changed))

    def losses(weights):
        return torch.nn.functional.cross_entropy(given @ weights.T, labels, reduction="none")

    def bias(weights):
        chances = [(side @ weights.T).softmax(-1).gather(1, labels[:, None]) for side in (given, other)]
        return (chances[0] - chances[1]).abs().mean()

    hessian = torch.func.hessian(lambda weights: losses(weights).mean())(weights).view(weights.numel(), -1)
    slope = torch.func.grad(bias)(weights).flatten()
    direction = torch.linalg.solve(hessian + DAMPING * torch.eye(len(hessian)), slope).view_as(weights)
    return -torch.func.jvp(losses, (weights,), (direction,))[1] / len(labels)


def jobs(data, large):
    model, guard = untilt.load(MODEL, dtype="float32"), untilt.Guard(text=data / "wikitext-2-raw/wiki.valid.raw")
    windows = model.windows(guard.passages("fit"), tokens := 16_000 if large else 4_000)
    moments_with_hooks(model, windows[:1])  # brings the weights into memory
    yield Job(
        f"Key statistics on {tokens:,} tokens, two layers of GPT-2",
        partial(uncached_moments, model, windows),
        {"transformers": partial(timed, moments_with_hooks, model, windows)},
        partial(correlation, least=0.9999),
    )
    torch.manual_seed(0)
    layer, count = torch.nn.Linear(FEATURES, CLASSES), 20_000 if large else 2_000
    examples = (*torch.randn(2, count, FEATURES), torch.randint(CLASSES, (count,)))
    yield Job(
        f"Influence of {count:,} examples on a last layer",
        lambda: untilt.explain(layer, untilt.Counterfactual(*examples)).effects,
        {"torch.func": partial(timed, influence_with_torch_func, layer, *examples)},
        partial(correlation, least=0.9999),
    )
