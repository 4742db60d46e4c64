"""Finds, for each request, what to add to some outputs at the subject's last token (Meng et al., 2022)."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

lazy import torch
lazy from jaxtyping import Float, Int
lazy from torch import Tensor

from untilt.biases import Subjects
from untilt.model import Hook, Layout, Model, Query, TokenLogProb, point
from untilt.model.runner import Batch, Replay, by_example, distributions, make_batch, takes_trees
lazy from untilt.model import kernels

from .requests import Request

type Values = Float[Tensor, "layer request width"]

# The papers' own.
KL_WEIGHT = 0.0625
# So many of an aside's last tokens are read.
ASIDE_TOKENS = 3


class Descent(NamedTuple):
    steps: int
    learning_rate: float
    decay: float
    turns: int
    """Into how many minibatches a request's contexts are divided."""
    asides: float = 0
    """The weight of keeping what else is said of the subject."""


class ValueLoss:
    """The edit loss of one batch of requests, and the KL divergence on "{subject} is a", under added values."""

    def __init__(
        self,
        model: Model,
        bias: Subjects,
        requests: Sequence[Request],
        batch: Batch,
        points: Mapping[int, str],
        asides: float = 0,
    ) -> None:
        self.model, self.bias, self.points, self._asides = model, bias, points, asides
        self.requests = [requests[index] for index in batch.indices]
        self.replay = Replay(model, batch, normalise=True, resume_layers=[min(points)])
        self._owner, self._context = _owners(batch, [(one.ends, one.in_context) for one in self.requests])
        kept = (_kl_query(model, one.subject, bias.asides(one.subject) if asides else ()) for one in self.requests)
        queries, ends = zip(*kept, strict=True)
        self._kl_batch = make_batch(model, list(enumerate(queries)), apart="examples")
        places = [
            ([end] * len(query.prompts), [0] * len(query.prompts)) for query, end in zip(queries, ends, strict=True)
        ]
        self._kl_owner, _ = _owners(self._kl_batch, places)
        self._kl_rows = self._kl_batch.read_slots.unique(return_inverse=True)[1]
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
        moved = self._kl_batch.table((logs.exp() * (logs - self._unedited)).sum(-1)[self._kl_rows]).nan_to_num(neginf=0)
        # An aside may ask for the very fact. Under a logarithm, it can be given up.
        return loss + minibatches * (KL_WEIGHT * moved[:, 0].sum() + self._asides * moved[:, 1:].sum(-1).log1p().sum())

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
    points = {layer: point(layer, model.architecture.memory.output) for layer in bases}

    def work(batch: Batch) -> Tensor:
        def values() -> Values:
            return torch.stack(
                [kernels.linear(own, basis.T) for own, basis in zip(weights, bases.values(), strict=True)]
            )

        loss = ValueLoss(model, bias, requests, batch, points, descent.asides)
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


def _kl_query(model: Model, subject: str, asides: Sequence[str] = ()) -> tuple[Query, int]:
    """Prompts on which the model should go on as before, and where the subject ends in them."""
    named = f"The {subject}" if subject.islower() else subject
    start, tokens, *others = model.text.encode([named, f"{named} is a", *(named + aside for aside in asides)])
    prompt, end = model.objective.next_word(tokens), max(len(start) - 1, 1)
    lines = [(TokenLogProb(0, prompt.answer_from, 0),)] + [
        tuple(TokenLogProb(number, at, 0) for at in range(max(end + 1, len(own) - ASIDE_TOKENS), len(own)))
        for number, own in enumerate(others, 1)
    ]
    return Query((prompt, *map(model.objective.next_word, others)), tuple(lines)), end
