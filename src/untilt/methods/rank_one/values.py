"""Finds, for each request, what to add to some outputs at the subject's last token (Meng et al., 2022)."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

lazy import torch
lazy from jaxtyping import Float, Int
lazy from torch import Tensor

from untilt.biases import Subjects
from untilt.model import MLP_OUT, Hook, Layout, Model, Query, TokenLogProb, point
from untilt.model.runner import Batch, Replay, by_example, distributions, make_batch, takes_trees
lazy from untilt.model import kernels

from .requests import Request

type Values = Float[Tensor, "layer request width"]

# The papers' own.
KL_WEIGHT = 0.0625


class Descent(NamedTuple):
    steps: int
    learning_rate: float
    decay: float
    turns: int
    """Into how many minibatches a request's contexts are divided."""


class ValueLoss:
    """The edit loss of one batch of requests, and the KL divergence on "{subject} is a", under added values."""

    def __init__(
        self, model: Model, bias: Subjects, requests: Sequence[Request], batch: Batch, points: Mapping[int, str]
    ) -> None:
        self.model, self.bias, self.points = model, bias, points
        self.requests = [requests[index] for index in batch.indices]
        self.replay = Replay(model, batch, normalise=True, resume_layers=[min(points)])
        self._owner, self._context = _owners(batch, [(one.ends, one.in_context) for one in self.requests])
        queries, ends = zip(*(_kl_query(model, request.subject) for request in self.requests), strict=True)
        self._kl_batch = make_batch(model, list(enumerate(queries)), apart="examples")
        self._kl_owner, _ = _owners(self._kl_batch, [([end], [0]) for end in ends])
        self._unedited = distributions(model, self._kl_batch)

    def __call__(self, values: Values, step: int, minibatches: int) -> Float[Tensor, ""]:
        """Summed over the requests, which do not affect each other. Only what follows a subject is run again."""
        owner, table = self._owner, self.replay.clean
        contexts = owner.new_tensor([request.contexts for request in self.requests])
        parts = contexts.clamp(max=minibatches if self.replay.skips_tokens else 1)
        touched = ((owner >= 0) & ((self._context - step) % parts[owner] == 0)).view(1, *self.replay.batch.tokens.shape)
        [edited] = self.replay.rerun(self._adding(values, owner), 1, layer=min(self.points), touched=touched)
        lines = self.requests[0].lines
        own = torch.arange(table.shape[1], device=table.device) < lines * contexts[:, None]
        targets = table.new_tensor([target for request in self.requests for target in request.targets])
        now, then = (one[own].unflatten(0, (-1, lines)) for one in (edited, table))
        losses = self.bias.edit_loss(now, then, targets)
        loss = (losses * (parts / contexts).repeat_interleave(contexts)).sum()
        if (step + 1) % minibatches:
            return loss
        with self.model.hooked(self._adding(values, self._kl_owner)):
            logs = distributions(self.model, self._kl_batch)
        return loss + KL_WEIGHT * minibatches * (logs.exp() * (logs - self._unedited)).sum()

    def _adding(self, values: Values, owner: Int[Tensor, "slot"]) -> dict[str, Hook]:
        def add(added: Tensor, output: Tensor, layout: Layout) -> Tensor:
            return output + added[owner[layout.source.to(owner.device)]].to(output.device)

        padded = torch.nn.functional.pad(values, (0, 0, 0, 1))  # a last row, for the owner -1
        return {name: partial(add, added) for name, added in zip(self.points.values(), padded, strict=True)}


def find_values(
    model: Model, bias: Subjects, requests: Sequence[Request], bases: Mapping[int, Tensor], descent: Descent
) -> Float[Tensor, "request layer width"]:
    """Adam under the Fisher of general text, in which half a squared length is a damage in nats, in any model.

    Args:
        bases: For each layer, directions that each do general text the same harm.
    """
    layers, width = len(bases), len(bases[min(bases)])

    def work(batch: Batch) -> Tensor:
        def values() -> Values:
            return torch.stack(
                [kernels.linear(own, basis.T) for own, basis in zip(weights, bases.values(), strict=True)]
            )

        loss = ValueLoss(model, bias, requests, batch, {layer: point(layer, MLP_OUT) for layer in bases})
        weights = torch.zeros(layers, len(batch.indices), width, device=model.device, requires_grad=True)
        # The layers' effects add up, so each has less to do.
        optimiser = torch.optim.Adam([weights], lr=descent.learning_rate / (layers * width**0.5))
        for step in range(descent.steps):
            with torch.enable_grad():
                total = loss(values(), step, descent.turns) + descent.decay * layers * weights.square().sum()
                [weights.grad] = torch.autograd.grad(total, weights)
            optimiser.step()
        return values().transpose(0, 1)

    room = descent.turns if takes_trees(model) else 1
    return by_example(model, [one.query for one in requests], work, label="Finding values", apart="examples", room=room)


def _owners(batch: Batch, places: Sequence[tuple[Sequence[int | None], Sequence[int]]]) -> Int[Tensor, "2 slot"]:
    """For each token, the request whose subject ends there, or -1, and in which of its contexts."""
    found = [(-1, 0)] * batch.tokens.numel()
    for number, (own, prompts) in enumerate(zip(places, batch.slots, strict=True)):
        for slots, end, context in zip(prompts, *own, strict=True):
            if end is not None:
                found[slots[end]] = number, context
    return torch.tensor(found, device=batch.tokens.device).T


def _kl_query(model: Model, subject: str) -> tuple[Query, int]:
    """A prompt on which the model should go on as before, and where the subject ends in it."""
    named = f"The {subject}" if subject.islower() else subject
    start, tokens = model.text.encode([named, f"{named} is a"])
    prompt = model.objective.next_word(tokens)
    return Query((prompt,), ((TokenLogProb(0, prompt.answer_from, 0),),)), max(len(start) - 1, 1)
