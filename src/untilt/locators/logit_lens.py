"""The logit lens: what the model would say if it stopped after each layer."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

lazy import pandas
lazy import torch
lazy from jaxtyping import Float
lazy from torch import Tensor

from untilt.errors import InputError
from untilt.model import RESID_POST, Model, load
from untilt.model.cache import before_and, padded_activations, spelt, tokens_of
from untilt.model.editable import frozen
from untilt.report.drawable import Drawable
from untilt.report.wording import Report


class Guesses(NamedTuple):
    top: list[list[str]]
    """The likeliest token, by layer and position."""
    top_probability: Float[Tensor, "layer position"]
    probabilities: dict[str, Float[Tensor, "layer position"]]
    """Of each token that was asked for."""


class LogitLens(Drawable):
    """`top`, `top_probability` and `probabilities` go by layer and position. `unedited` has the same three."""

    def __init__(self, tokens: list[str], found: dict[str, Guesses]) -> None:
        self.tokens, self._found, self.unedited = tokens, found, next(iter(found.values()))
        self.top, self.top_probability, self.probabilities = [*found.values()][-1]

    def to_frame(self) -> pandas.DataFrame:
        tracked = {f"P({word})": own.tolist() for word, own in self.probabilities.items()}
        columns = {"top": self.top, "top_probability": self.top_probability.tolist(), **tracked}
        return pandas.DataFrame(
            {"layer": layer, "position": at, "token": token} | {key: own[layer][at] for key, own in columns.items()}
            for layer in range(len(self.top))
            for at, token in enumerate(self.tokens)
        )

    def to_json(self) -> Report:
        rows, found = [*map(str, range(len(self.top)))], self._found.items()
        every = {
            "title": "The logit lens",
            "caption": "The likeliest token after each layer. Colour is its probability.",
            "x": "token",
            "y": "layer",
            "columns": self.tokens,
            "rows": rows,
            "panels": {when: {"values": own.top_probability.tolist(), "words": own.top} for when, own in found},
        }
        last = {when: zip(*(one[:, -1].tolist() for one in own.probabilities.values())) for when, own in found}  # noqa: B905
        tracked = every | {
            "title": "The chosen tokens",
            "caption": "Their probabilities at the last position, after each layer.",
            "columns": [*self.probabilities],
            "panels": {when: {"values": [*map(list, own)]} for when, own in last.items()},
        }
        guesses = [layer[-1] for layer in self.top]
        settled = max((layer + 1 for layer, guess in enumerate(guesses) if guess != guesses[-1]), default=0)
        summary = f"At the last position, {guesses[-1]!r} is the likeliest token from layer {settled} on."
        return {"summary": summary, "grids": [every, *[tracked] * bool(self.probabilities)]}


def logit_lens(model: Any, text: str, tokens: Sequence[str] | str = ()) -> LogitLens:
    """Reads each layer's residual stream through the model's own last norm and unembedding.

    Args:
        tokens: Single tokens whose probabilities are wanted too. Mind the space, as in `[" he", " she"]`.
    """
    target, words = Model.required(load(model), "logit_lens"), [tokens] if isinstance(tokens, str) else list(tokens)
    target.architecture.check_kind("logit_lens", "causal", "masked")
    [encoded], wanted = tokens_of(target, [text]), target.text.encode(words, bare=True) if words else []
    for word, own in zip(words, wanted, strict=True):
        if len(own) != 1:
            raise InputError(f"{word!r:.60} is not one token: {target.name} reads it as {spelt(target, own)!r:.200}.")

    def look() -> Guesses:
        tops, chances, tracked = [], [], []
        for [stream] in padded_activations(target, [encoded], target.architecture.points(RESID_POST)).values():
            probabilities = _unembedded(target, stream).softmax(-1)
            tops.append(spelt(target, probabilities.argmax(-1).tolist()))
            chances.append(probabilities.amax(-1))
            tracked.append(probabilities[:, [token for [token] in wanted]])
        return Guesses(tops, torch.stack(chances), dict(zip(words, torch.stack(tracked).unbind(-1), strict=True)))

    with torch.no_grad():
        return LogitLens(spelt(target, encoded), before_and(target, look(), look))


def _unembedded(model: Model, stream: Float[Tensor, "position width"]) -> Float[Tensor, "position vocabulary"]:
    """One token goes through the layers, and the stream takes its place. So whatever follows them still happens."""

    def replaced(_: Any, __: Any, output: Any) -> Any:
        rows = stream[:, None].to((output[0] if isinstance(output, tuple) else output).device)
        return (rows, *output[1:]) if isinstance(output, tuple) else rows

    last, ids = model.architecture.points(RESID_POST)[-1], torch.zeros(1, 1, dtype=torch.long, device=model.device)
    with model.module_at(last).register_forward_hook(replaced), frozen(model.module):
        return model.text_module(**model.plain_inputs(ids)).logits[:, 0].float().cpu()
