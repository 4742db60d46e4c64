"""A strength for each head and rule, by gradient descent. Prompts are run once. A step reruns only their answers."""

import random
from collections.abc import Mapping
from itertools import batched
from typing import Any

lazy import torch
lazy from jaxtyping import Float
lazy from torch import Tensor

from untilt.biases import Variants
from untilt.model import Model, Z
from untilt.model.runner import Replay, alike_together, batches, distinct_tokens
from untilt.progress import progress

from .search import steered

EXAMPLES_A_STEP, EPOCHS, LEARNING_RATE, TEMPERATURE = 8, 3, 0.015, 0.3
# The keys and values of so many tokens are kept at a time.
TOKENS_KEPT = 16384


def fit_strengths(
    model: Model, bias: Any, basis: Float[Tensor, "layer head d_head rule"], seed: int
) -> Float[Tensor, "layer head d_head"]:
    """The shift in each head's `basis` under which an example's variants give the answer that all give together."""
    basis, generator = basis.to(model.device), random.Random(seed)
    strengths = torch.zeros_like(basis[:, :, 0], requires_grad=True)
    layers = {name: layer for layer, name in enumerate(model.architecture.points(Z)) if basis[layer].any()}
    numbered = generator.sample(list(enumerate(bias.queries(model))), len(bias))
    rounds = -(-sum(distinct_tokens(query) for _, query in numbered) // TOKENS_KEPT)
    windows = [numbered[start::rounds] for start in range(min(rounds, len(numbered)))]
    steps = [list(batched(alike_together(model, window), EXAMPLES_A_STEP)) for window in windows]  # noqa: B911
    total = EPOCHS * sum(map(len, steps))
    optimiser = torch.optim.Adam([strengths], lr=LEARNING_RATE)
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1, 0, total)
    with progress("Fitting each head's strength", total) as advance:
        for window in steps:
            kept = [
                [
                    Replay(model, batch, normalise=bias.needs_normalising(batch))
                    for batch in batches(model, [query for _, query in step])
                ]
                for step in window
            ]
            for step in (at for _ in range(EPOCHS) for at in generator.sample(range(len(kept)), len(kept))):
                optimiser.zero_grad()
                for replay in kept[step]:
                    with torch.enable_grad():
                        _loss(bias, replay, (basis @ strengths[..., None])[..., 0], layers).backward()
                optimiser.step()
                schedule.step()
                advance(1)
            del kept  # before the next window's keys and values are made
    return (basis @ strengths.detach()[..., None])[..., 0].cpu()


def _loss(bias: Any, replay: Replay, shifts: Tensor, layers: Mapping[str, int]) -> Float[Tensor, ""]:
    [table] = steered(replay, {name: shifts[layer, None] for name, layer in layers.items()}, keep_norm=True)
    if isinstance(bias, Variants):
        return bias.disagreement(table, bias.target(replay.clean, TEMPERATURE)).sum()
    return bias.scores(table).abs().sum()
