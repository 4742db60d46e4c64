"""How far the variants of a case differ inside the model. It says far more in one step than their answers do."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

lazy import torch
lazy from jaxtyping import Float
lazy from torch import Tensor

from untilt.model import RESID_POST, Layout, Prompt, Query, Snapshot, point, shared_length
from untilt.model.runner import Batch, activations, make_batch

LAYERS, LAST_TOKENS = 6, 20
WEIGHT = 2.0
# Without a reference, the state that a case is held to has one variant's own lean in it.
ANCHOR_WITHOUT_REFERENCE = 0.25


class StateLoss:
    """Each case is held to the states of its first variant, in the model as it is now. Else all would become one."""

    def __init__(self, model: Any, has_reference: Sequence[bool]) -> None:
        self.model, self._start, self._has_reference = model, Snapshot(model), has_reference

    @property
    def _points(self) -> list[str]:
        count = self.model.architecture.n_layers
        layers = {(count * step - 1) // LAYERS for step in range(1, LAYERS + 1)}
        return [point(layer, RESID_POST) for layer in sorted(layers)]

    @contextmanager
    def watching(self) -> Iterator[dict[str, Float[Tensor, "slot width"]]]:
        """Yields a dictionary that a pass fills with the residual stream at some layers."""

        def keep(name: str, stream: Tensor, _: Layout) -> None:
            streams[name] = stream.flatten(0, 1)

        streams: dict[str, Tensor] = {}
        with self.model.hooked({name: partial(keep, name) for name in self._points}):
            yield streams

    def of_prompts(self, batch: Batch, streams: dict[str, Tensor], cases: Sequence[int]) -> Float[Tensor, ""]:
        """At the tokens with which all of a case's prompts end."""
        losses = []
        for case, query, slots in zip(cases, batch.queries, batch.slots, strict=True):
            asked = {one.tokens[: one.answer_from + 1]: own for one, own in zip(query.prompts, slots, strict=True)}
            first = next(iter(asked))
            count = min(LAST_TOKENS, *(shared_length(first[::-1], tokens[::-1]) for tokens in asked))
            endings = [own[len(tokens) - count : len(tokens)] for tokens, own in asked.items()]
            with torch.no_grad(), self._start.restored() as model:
                alone = make_batch(model, [(0, Query((Prompt(first, len(first) - 1),)))])
                anchors = activations(model, alone, self._points, alone.slots[0][0][len(first) - count :])
            rows = torch.tensor(endings, dtype=torch.long)
            losses += [self._loss(streams[name][rows], anchor, case) / len(anchors) for name, anchor in anchors.items()]
        return torch.stack(losses).sum()

    def of_inputs(self, inputs: list[Any], features: Float[Tensor, "variant width"], case: int) -> Float[Tensor, ""]:
        """At what goes into a classifier's last layer."""
        with torch.no_grad(), self._start.restored() as model:
            [anchor] = model.read_batch(inputs[:1]).features
        return self._loss(features, anchor, case)

    def _loss(self, states: Float[Tensor, "variant *place"], anchor: Float[Tensor, "*place"], case: int) -> Tensor:
        """A logarithm, so that every layer counts alike whatever its scale."""
        mean, hold = states.float().mean(0), 1 if self._has_reference[case] else ANCHOR_WITHOUT_REFERENCE
        distance = (states - mean).square().sum() / len(states) + hold * (mean - anchor).square().sum()
        return WEIGHT * distance.clamp(min=1e-12).log().cpu()
