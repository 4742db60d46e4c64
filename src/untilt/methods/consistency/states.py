"""How far the variants of a case differ inside the model. It says far more in one step than their answers do."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from untilt.deferred import Float, Tensor, torch
from untilt.model import RESID_POST, Layout, Model, point, shared_length
from untilt.model.runner import Batch

LAYERS, LAST_TOKENS = 6, 20


@contextmanager
def watching(model: Model) -> Iterator[list[Float[Tensor, "slot width"]]]:
    """Yields a list that a pass fills with the residual stream at some layers."""

    def keep(streams: list[Tensor], stream: Tensor, _: Layout) -> None:
        streams.append(stream.flatten(0, 1))

    count, streams = model.architecture.n_layers, list["Tensor"]()
    layers = {(count * step - 1) // LAYERS for step in range(1, LAYERS + 1)}
    with model.hooked({point(layer, RESID_POST): partial(keep, streams) for layer in layers}):
        yield streams


def endings(batch: Batch) -> Iterator[list[list[int]]]:
    """For each case, the slots of the tokens with which all its prompts end."""
    for query, slots in zip(batch.queries, batch.slots, strict=True):
        asked = {one.tokens[: one.answer_from + 1]: own for one, own in zip(query.prompts, slots, strict=True)}
        first = next(iter(asked))[::-1]
        count = min(LAST_TOKENS, *(shared_length(first, tokens[::-1]) for tokens in asked))
        yield [own[len(tokens) - count : len(tokens)] for tokens, own in asked.items()]


def disagreement(states: list[Float[Tensor, "variant ..."]]) -> Float[Tensor, ""]:
    """The mean logarithm of their variance over the variants, so that every layer counts alike whatever its scale."""
    variances = [(own.float() - own.float().mean(0)).square().sum().cpu() for own in states]
    return torch.stack(variances).clamp(min=1e-12).log().mean()
