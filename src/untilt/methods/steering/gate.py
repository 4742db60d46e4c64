"""A gate: a linear test that tells the ends of a bias's prompts from general text, chat and replies."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

lazy import torch
lazy from jaxtyping import Float
lazy from torch import Tensor

from untilt.biases import TokenBias
from untilt.edits.changes import Gated
from untilt.methods.optimising import minimise
from untilt.model import RESID_PRE, Model, ModelSpec, Prompt, Query, point
from untilt.model.runner import Batch, activations, each_batch
from untilt.verify.guard import Guard
from untilt.verify.replies import asking, has_replies, reply_queries

# Lower down, a token knows too little of its context. Only the layers above the gate can be steered.
DEPTH = 0.25
# A user's prompt may end a little sooner than ours, as where we begin the reply for the model.
LAST_TOKENS = 8
OWN_TOKENS, GENERAL_TOKENS = 16384, 4096
RIDGE = 0.001
# Other prompts vary far more than the guard's few show, so the threshold goes half way to this quantile of our own.
OWN_QUANTILE = 0.05


class Gate(NamedTuple):
    layer: int
    reader: Float[Tensor, "width"]
    threshold: float

    def before(self, steers: Sequence[Any]) -> list[Any]:
        """One change in place of these `Steer`s."""
        if not steers:
            return []
        points, shifts = [one.point for one in steers], torch.stack([one.shift for one in steers])
        return [Gated(point(self.layer, RESID_PRE), self.reader, self.threshold, points, shifts, steers[0].keep_norm)]


def usual_layer(model: ModelSpec) -> int:
    return min(max(round(DEPTH * model.architecture.n_layers), 1), model.architecture.n_layers - 1)


def fit_gate(model: Model, bias: TokenBias, guard: Guard, layer: int, seed: int) -> Gate:
    """A logistic regression, in which the bias's prompts weigh as much as all others together."""
    own = [query.prompts[0] for query in bias.affordable(model, OWN_TOKENS, seed).queries(model)]
    windows = model.windows(guard.passages("fit"), GENERAL_TOKENS)
    others = [[Prompt(window, 0, is_text=True) for window in windows]]
    if has_replies(model):
        asked = asking(model, [*guard.asked("fit"), *guard.openings("fit")])
        others.append([Prompt(tokens, len(tokens) - 1) for tokens in asked])
        others.append([query.prompts[0]._replace(is_text=True) for query in reply_queries(model, guard.asked("fit"))])
    parts = [_endings(model, prompts, point(layer, RESID_PRE)) for prompts in (own, *others)]
    signed = torch.cat([torch.full([len(part)], 1 / len(part)) for part in parts]).double()
    signed[len(parts[0]) :] /= -len(others)
    states = torch.cat(parts).double()
    mean, scale = states.mean(0), states.std(0).clamp(min=1e-9)
    design = (states - mean) / scale

    def loss(weights: Tensor) -> Tensor:
        margins = signed.sign() * (design @ weights[1:] + weights[0])
        return signed.abs() @ torch.nn.functional.softplus(-margins) + RIDGE * weights[1:].square().sum()

    weights = minimise(loss, torch.zeros(1 + len(mean), dtype=torch.float64))
    reader = weights[1:] / scale
    margin = (design[: len(parts[0])] @ weights[1:] + weights[0]).quantile(OWN_QUANTILE).clamp(min=0)
    return Gate(layer, reader.float(), float(reader @ mean - weights[0] + margin / 2))


def _endings(model: Model, prompts: Sequence[Prompt], name: str) -> Float[Tensor, "token width"]:
    """The stream, at unit length, wherever one of these prompts could end."""

    def work(batch: Batch) -> Tensor:
        slots = []
        for query, [own] in zip(batch.queries, batch.slots, strict=True):
            [prompt] = query.prompts
            end = prompt.answer_from
            slots += own[end:] if prompt.is_text else own[max(end + 1 - LAST_TOKENS, 0) : end + 1]
        return torch.nn.functional.normalize(activations(model, batch, [name], slots)[name].float(), dim=-1)

    queries = [Query((prompt,)) for prompt in prompts]
    return torch.cat([states.cpu() for _, states in each_batch(model, queries, work)])
