"""Trains a gain for each head and each of its channels."""

from __future__ import annotations

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from untilt.biases import TokenBias
from untilt.deferred import Float, Tensor, torch
from untilt.edits.changes import Affine
from untilt.model import Layout, Model, Query, Z
from untilt.model.runner import Batch, alike_together, log_probs, summed
from untilt.progress import progress

from .kl_penalty import KLPenalty

# A step's examples are of like length, to spare padding, but only among this many steps, to keep them mixed.
STEPS_SORTED_AT_ONCE = 16


@dataclass(frozen=True)
class Trainer:
    model: Model
    cases: TokenBias
    penalty: KLPenalty
    per_step: int

    def gains(
        self,
        loss: Callable[[Tensor, list[int]], Float[Tensor, "case"]],
        first: int,
        epochs: int,
        rate: float,
        seed: int,
    ) -> list[Affine]:
        """From layer `first` up, by Adam with a rate that falls linearly to zero. `loss` gets a table and its cases."""
        model, count, size = self.model, len(self.cases), self.per_step * STEPS_SORTED_AT_ONCE
        points, (_, heads, width) = model.architecture.points(Z)[first:], model.head_shape
        per_head, per_channel = parameters = [
            torch.zeros(len(points), heads, own, device=model.device, requires_grad=True) for own in (1, width)
        ]
        generator = random.Random(seed)
        orders = [generator.sample(range(count), count) for _ in range(epochs)]
        runs = [order[start : start + size] for order in orders for start in range(0, count, size)]
        total = sum(-(-len(run) // self.per_step) for run in runs)
        optimiser = torch.optim.Adam(parameters, lr=rate)
        schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1, 0, total)

        def rescale(layer: int, activation: Tensor, _: Layout) -> Tensor:
            return activation * (1 + per_head[layer] + per_channel[layer]).to(activation.device)

        def gradients(chosen: Sequence[tuple[int, Query]], batch: Batch) -> dict[int, Tensor]:
            with torch.enable_grad():
                table = log_probs(model, batch, normalise=self.cases.needs_normalising(batch))
                losses = loss(table, [chosen[index][0] for index in batch.indices])
                return dict(enumerate(torch.autograd.grad(losses.sum() / self.per_step, parameters)))

        hooks, shuffler = {name: partial(rescale, layer) for layer, name in enumerate(points)}, random.Random(seed)
        with model.hooked(hooks), progress("Fitting", total) as advance:
            for run in runs:
                ordered = alike_together(model, list(zip(run, self.cases.select(run).queries(model), strict=True)))
                steps = [ordered[start : start + self.per_step] for start in range(0, len(run), self.per_step)]
                for chosen in shuffler.sample(steps, len(steps)):
                    own = [*summed(model, [query for _, query in chosen], partial(gradients, chosen)).values()]
                    per_head.grad, per_channel.grad = self.penalty.added_to(own, parameters)
                    optimiser.step()
                    schedule.step()
                    advance(1)
        gains = 1 + per_head.detach() + per_channel.detach()
        return [Affine(name, gain, torch.zeros_like(gain)) for name, gain in zip(points, gains, strict=True)]
