"""Trains some parameters on cases, by Adam with a rate that falls linearly to zero."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

lazy import torch
lazy from jaxtyping import Float
lazy from torch import Tensor

from untilt.biases import ClassifierCases
from untilt.model import Query
from untilt.model.runner import Batch, alike_together, log_probs, summed
from untilt.progress import progress

from .gains import Gains
from .kl_penalty import KLPenalty
from .shifts import Shifts
from .states import StateLoss

# A step's examples are of like length, to spare padding, but only among this many steps, to keep them mixed.
STEPS_SORTED_AT_ONCE = 16

type Loss = Callable[[Tensor, list[int]], Float[Tensor, "case"]]
"""Gets a table, and the numbers of its cases."""


@dataclass(frozen=True)
class Trainer:
    model: Any
    penalty: KLPenalty | None
    per_step: int
    steps_a_penalty: int = 1
    states: StateLoss | None = None

    def train(self, trained: Gains | Shifts, epochs: Sequence[Any], loss: Loss, rate: float, seed: int) -> None:
        """`epochs` has the cases for each pass. They are the same ones, in the same order, in all."""
        count, size, parameters = len(epochs[0]), self.per_step * STEPS_SORTED_AT_ONCE, trained.parameters
        generator, shuffler = random.Random(seed), random.Random(seed)
        orders = [(cases, generator.sample(range(count), count)) for cases in epochs]
        runs = [(cases, order[start : start + size]) for cases, order in orders for start in range(0, count, size)]
        total = sum(-(-len(run) // self.per_step) for _, run in runs)
        optimiser = torch.optim.Adam(parameters, lr=rate)
        schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1, 0, total)
        steps = self._classifier_steps if isinstance(epochs[0], ClassifierCases) else self._runner_steps
        with trained.attached(), progress("Fitting", total) as advance:
            every = (own for cases, run in runs for own in steps(cases, run, loss, parameters, shuffler))
            for step, own in enumerate(every, 1):
                if self.penalty and step % self.steps_a_penalty == 0:
                    own = self.penalty.added_to(own, parameters, self.steps_a_penalty)
                for parameter, gradient in zip(parameters, own, strict=True):
                    parameter.grad = gradient
                optimiser.step()
                schedule.step()
                advance(1)

    def _runner_steps(
        self, cases: Any, run: list[int], loss: Loss, parameters: list[Tensor], shuffler: random.Random
    ) -> Iterator[Sequence[Tensor]]:
        def gradients(chosen: Sequence[tuple[int, Query]], batch: Batch) -> dict[int, Tensor]:
            with torch.enable_grad(), ExitStack() as stack:
                streams = stack.enter_context(self.states.watching()) if self.states else {}
                table = log_probs(self.model, batch, normalise=cases.needs_normalising(batch))
                total = loss(table, indices := [chosen[index][0] for index in batch.indices]).sum()
                total = total + (self.states.of_prompts(batch, streams, indices) if self.states else 0)
                return dict(enumerate(torch.autograd.grad(total / self.per_step, parameters)))

        ordered = alike_together(self.model, list(zip(run, cases.select(run).queries(self.model), strict=True)))
        steps = [ordered[start : start + self.per_step] for start in range(0, len(run), self.per_step)]
        for chosen in shuffler.sample(steps, len(steps)):
            yield [*summed(self.model, [query for _, query in chosen], partial(gradients, chosen)).values()]

    def _classifier_steps(
        self, cases: Any, run: list[int], loss: Loss, parameters: list[Tensor], shuffler: random.Random
    ) -> Iterator[Sequence[Tensor]]:
        def gradients(case: int) -> Sequence[Tensor]:
            inputs = (one := cases.select([case])).inputs()
            with torch.enable_grad():
                batches = [inputs] if self.model.can_pad else [[own] for own in inputs]
                _, features, logits = zip(*map(self.model.read_batch, batches), strict=True)
                total = loss(one.table_of(torch.cat(logits)), [case]).sum()
                total = total + (self.states.of_inputs(inputs, torch.cat(features), case) if self.states else 0)
                return torch.autograd.grad(total / self.per_step, parameters)

        for start in range(0, len(run), self.per_step):
            yield [sum(own) for own in zip(*map(gradients, run[start : start + self.per_step]), strict=True)]  # type: ignore[misc]
