"""What knocking out a part does to each example's score: exactly, or for all heads at once by gradient."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

lazy import torch
lazy from jaxtyping import Float
lazy from torch import Tensor

from untilt.biases import TokenBias
from untilt.errors import NumericalError
from untilt.model import Layout, Model, Query, Z
from untilt.model.runner import Apart, Batch, by_example, each_batch, log_probs
from untilt.verify.guard import Guard

from .parts import Part, Substitution, neuron_count, without_each


@dataclass(frozen=True)
class Experiment:
    """Examples, and what stands in for a part when it is knocked out."""

    model: Model
    bias: TokenBias
    queries: Sequence[Query]
    substitution: Substitution
    apart: Apart = None
    """Set when the substitute differs from one example to the next."""

    def exact(self, sets: Sequence[Sequence[Part]], label: str | None = None) -> Float[Tensor, "example 1+set"]:
        """The scores as they are, and then without each set of parts."""

        def work(batch: Batch) -> Tensor:
            normalise = self.bias.needs_normalising(batch)
            return self.bias.scores(
                without_each(self.model, batch, sets, self.substitution(batch), normalise=normalise)
            ).T

        return by_example(self.model, self.queries, work, label=label, apart=self.apart)

    def screened(self, label: str | None = None, site: str = Z) -> Float[Tensor, "example 1+part"]:
        """The scores as they are, and then without each head or neuron to first order. It takes one backward pass."""
        points = self.model.architecture.points(site)
        units = (self.model.architecture.n_heads, 1) if site == Z else (neuron_count(self.model),)

        def work(batch: Batch) -> Tensor:
            substitute = self.substitution(batch)
            # How far each head is moved towards its substitute, in each example.
            shares = torch.zeros(len(points), len(batch.indices), *units, requires_grad=True)

            def blend(layer: int, heads: Tensor, layout: Layout) -> Tensor:
                step = substitute.at(points[layer], heads.detach(), layout) - heads.detach()
                return heads + shares[layer].to(heads.device)[layout.example] * step

            with (
                torch.enable_grad(),
                self.model.hooked({name: partial(blend, layer) for layer, name in enumerate(points)}),
            ):
                scores = self.bias.scores(log_probs(self.model, batch, normalise=self.bias.needs_normalising(batch)))
                [gradients] = torch.autograd.grad(scores.sum(), shares)
            if not gradients.isfinite().all():
                layer = int((~gradients.isfinite()).nonzero()[:, 0].max())
                raise NumericalError(f"The gradient is not finite at {points[layer]}. Try dtype float32 or bfloat16.")
            return scores.detach().cpu()[:, None] + torch.nn.functional.pad(
                gradients.transpose(0, 1).flatten(1), (1, 0)
            )

        return by_example(self.model, self.queries, work, label=label, apart="examples")


def loss_rises(
    model: Model,
    guard: Guard,
    sets: Sequence[Sequence[Part]],
    substitution: Substitution,
    tokens: int = 1024,
    label: str | None = None,
) -> Float[Tensor, "set token"]:
    """How much each token of a little general text loses without each set of parts."""

    def work(batch: Batch) -> Tensor:
        tables = without_each(model, batch, sets, substitution(batch), normalise=True)[:, batch.filled]
        return (tables[0] - tables[1:]).cpu()

    queries = guard.queries(model, "tune", min(tokens, guard.tokens))
    with torch.no_grad():
        return torch.cat(
            [rises for _, rises in each_batch(model, queries, work, label=label, total=len(queries))], dim=1
        )
