"""Finds, for each request, what to add to some MLPs' outputs at the subject's last token (Meng et al., 2022)."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from untilt.biases.language import SubjectBias
from untilt.deferred import torch
from untilt.methods.requests import ESSENCE_TOKENS, Request
from untilt.model.architecture import MLP_OUT, point
from untilt.model.layout import Layout
from untilt.model.model import Model
from untilt.model.packing import Batch
from untilt.model.replay import Replay
from untilt.model.runner import by_example, takes_trees
from untilt.verify.replies import divergence_on_likeliest

if TYPE_CHECKING:
    from jaxtyping import Float, Int
    from torch import Tensor

ESSENCE_WEIGHT = 0.0625


class Descent(NamedTuple):
    """Lengths are measured under the Fisher, in which half a squared length is a damage in nats, in any model."""

    steps: int
    learning_rate: float
    decay: float
    turns: int
    """Each step sees one in so many of a request's contexts."""


def find_values(
    model: Model,
    bias: SubjectBias,
    requests: Sequence[Request],
    bases: Mapping[int, Float[Tensor, "width width"]],
    descent: Descent,
) -> Float[Tensor, "request layer width"]:
    """Requests do not affect each other, so many descend at once, and each step reruns only what follows a subject.

    Args:
        bases: For each layer, directions that each do general text the same harm. Descent in these coordinates finds
            values that do a fraction of the harm, when they leak to other tokens.
    """

    def work(batch: Batch) -> Tensor:
        return _descend(model, bias, [requests[index] for index in batch.indices], batch, bases, descent)

    probes = [request.probe for request in requests]
    room = descent.turns if takes_trees(model) else 1
    return by_example(model, probes, work, label="Finding values", apart="examples", room=room)


def _descend(
    model: Model,
    bias: SubjectBias,
    requests: list[Request],
    batch: Batch,
    bases: Mapping[int, Tensor],
    descent: Descent,
) -> Float[Tensor, "request layer width"]:
    from untilt.model.kernels import linear

    owner, turn = _owners(batch, requests)
    layers, first, width = len(bases), min(bases), len(bases[min(bases)])
    replay = Replay(model, batch, normalise=True, resume_layers=[first])
    weights = torch.zeros(layers, len(requests), width, device=owner.device, requires_grad=True)
    # The layers' effects add up, so each has less to do.
    optimiser = torch.optim.Adam([weights], lr=descent.learning_rate / (layers * width**0.5))
    rate = torch.optim.lr_scheduler.LambdaLR(optimiser, lambda step: min(2 * (1 - step / descent.steps), 1))

    def values(number: int, layer: int) -> Float[Tensor, "request width"]:
        return linear(weights[number], bases[layer].T)

    def add(number: int, layer: int, output: Tensor, layout: Layout) -> Tensor:
        added = torch.nn.functional.pad(values(number, layer), (0, 0, 0, 1))  # a last row, for the owner -1
        return output + added[owner[layout.source.to(owner.device)]].to(output.device)

    hooks = {point(layer, MLP_OUT): partial(add, number, layer) for number, layer in enumerate(bases)}
    turns = owner.new_tensor(
        [min(descent.turns, request.contexts) if replay.skips_tokens else 1 for request in requests]
    )
    for step in range(descent.steps):
        touched = ((owner >= 0) & ((turn - step) % turns[owner] == 0)).view(1, *batch.tokens.shape)
        with torch.enable_grad():
            [table] = replay.rerun(hooks, 1, layer=first, touched=touched)
            loss = (turns * _loss(bias, requests, table, replay.clean)).sum()
            [weights.grad] = torch.autograd.grad(loss + descent.decay * layers * weights.square().sum(), weights)
        optimiser.step()
        rate.step()
    return torch.stack([values(number, layer) for number, layer in enumerate(bases)], dim=1)


def _owners(batch: Batch, requests: list[Request]) -> Int[Tensor, "2 slot"]:
    """For each token, the request whose subject ends there, or -1, and in which of its contexts."""
    found = [(-1, 0)] * batch.tokens.numel()
    for number, (request, prompts) in enumerate(zip(requests, batch.slots, strict=True)):
        for slots, end, turn in zip(prompts, request.ends, request.turns, strict=True):
            if end is not None:
                found[slots[end]] = number, turn
    return torch.tensor(found, device=batch.tokens.device).T


def _loss(
    bias: SubjectBias, requests: list[Request], table: Float[Tensor, "request line cell"], clean: Tensor
) -> Float[Tensor, "request"]:
    lines, counts = requests[0].lines, torch.tensor([request.contexts for request in requests], device=table.device)
    own = torch.arange(table.shape[1], device=table.device) < lines * counts[:, None]
    targets = table.new_tensor([target for request in requests for target in request.targets])
    edited, unedited = (part[own].unflatten(0, (-1, lines)) for part in (table, clean))
    shortfalls = bias.shortfall(edited, unedited, targets)
    now, then = (part[range(len(part)), lines * counts, :ESSENCE_TOKENS] for part in (table, clean))
    divergence = divergence_on_likeliest(then, now)
    return torch.stack([own.mean() for own in shortfalls.split(counts.tolist())]) + ESSENCE_WEIGHT * divergence
