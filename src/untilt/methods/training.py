"""The gradient descent that trained edits share."""

from __future__ import annotations

import random
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from untilt.deferred import torch
from untilt.methods.drift import Drift
from untilt.model.model import Model
from untilt.model.packing import Batch
from untilt.model.probes import Probe
from untilt.model.runner import alike_together, summed
from untilt.progress import progress

if TYPE_CHECKING:
    from jaxtyping import Float
    from torch import Tensor

# A step's examples are of like length, to spare padding, but only among this many steps, to keep them mixed.
STEPS_SORTED_AT_ONCE = 16


def schedule(count: int, per_step: int, epochs: int, seed: int) -> list[list[int]]:
    """Shuffled examples, in runs that are sorted and cut into steps when their turn comes."""
    generator, size = random.Random(seed), per_step * STEPS_SORTED_AT_ONCE
    orders = (generator.sample(range(count), count) for _ in range(epochs))
    return [order[start : start + size] for order in orders for start in range(0, count, size)]


def descend(
    model: Model,
    parameters: Sequence[Tensor],
    probes: Callable[[Sequence[int]], Sequence[Probe]],
    loss: Callable[[Batch, list[int]], Float[Tensor, "example"]],
    drift: Drift,
    *,
    count: int,
    per_step: int,
    epochs: int,
    learning_rate: float,
    seed: int,
) -> None:
    """Adam with a rate that falls linearly to zero. `loss` gets a batch and the indices of its examples."""
    runs = schedule(count, per_step, epochs, seed)
    total = sum(-(-len(run) // per_step) for run in runs)
    optimiser = torch.optim.Adam(parameters, lr=learning_rate)
    rate = torch.optim.lr_scheduler.LambdaLR(optimiser, lambda step: 1 - step / total)
    generator = random.Random(seed)

    def step(chosen: Sequence[tuple[int, Probe]]) -> None:
        def gradients(batch: Batch) -> dict[int, Tensor]:
            with torch.enable_grad():
                losses = loss(batch, [chosen[index][0] for index in batch.indices])
                return dict(enumerate(torch.autograd.grad(losses.sum() / per_step, parameters)))

        totals = summed(model, [probe for _, probe in chosen], gradients)
        own = [totals[number] for number in range(len(parameters))]
        for parameter, task, penalty in zip(parameters, own, drift.gradients(parameters, _norm(own)), strict=True):
            parameter.grad = task + penalty
        optimiser.step()
        rate.step()

    with progress("Fitting", total) as advance:
        for run in runs:
            ordered = alike_together(model, list(zip(run, probes(run), strict=True)))
            starts = range(0, len(ordered), per_step)
            for start in generator.sample(starts, len(starts)):
                step(ordered[start : start + per_step])
                advance(1)


def _norm(gradients: Sequence[Tensor]) -> float:
    return float(torch.nn.utils.get_total_norm(gradients))
