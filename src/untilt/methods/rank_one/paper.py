"""ROME and MEMIT as they were published."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from itertools import cycle, islice
from typing import NamedTuple

lazy import torch
lazy from jaxtyping import Float
lazy from torch import Tensor

from untilt.biases import Subjects
from untilt.curvature.moments import Cholesky
from untilt.edits.changes import LowRank, attached
from untilt.model import MLP_POST, Model, generate, point
from untilt.model.runner import Batch, by_example

from .keys import KeyReader
from .requests import Request
from .values import Descent, ValueLoss

# As in the released code: ten tokens, each drawn from the five likeliest.
FIRST_WORDS, PREFIX_TOKENS, TOP_K = ("The", "Therefore", "Because", "I", "You"), 10, 5


class Paper(NamedTuple):
    depths: tuple[float, float]
    """Of the first and the last layer that is edited, as shares of all."""
    site: str
    """Where in the last of them the change δ is found."""
    clamp: float
    """The greatest length of δ, as a share of that of the state which it is added to."""
    one_at_a_time: bool

    def layers(self, count: int) -> list[int]:
        return list(range(int(self.depths[0] * count), int(self.depths[1] * count) + 1))


def sampled_prefixes(model: Model, count: int, seed: int) -> list[str]:
    def perturbed(_: Tensor, logits: Tensor) -> Tensor:
        """The largest of these is a sample, and the process's own generator is left alone."""
        noise = -torch.empty(logits.shape).exponential_(generator=generator).log().to(logits.device)
        return torch.where(logits >= logits.topk(TOP_K).values[:, -1:], logits + noise, -torch.inf)

    words, generator = list(islice(cycle(FIRST_WORDS), count)), torch.Generator().manual_seed(seed)
    texts = words and generate(model, model.text.encode(words), PREFIX_TOKENS - 1, logits_processor=[perturbed])
    return [f"{word}{text}. " for word, text in zip(words, texts, strict=True)]


def published_update(
    model: Model,
    bias: Subjects,
    requests: Sequence[Request],
    moments: Mapping[int, Cholesky],
    descent: Descent,
    paper: Paper,
    general_weight: float,
) -> list[LowRank]:
    """ΔW = R Kᵀ(λC + KKᵀ)⁻¹ in each layer, where R is what is still missing at the paper's site, over the layers left.

    With one layer, one request and λ = 0, that is ROME's (v − Wk)(C⁻¹k)ᵀ / kᵀC⁻¹k.
    """

    def states() -> Float[Tensor, "request width"]:
        return KeyReader(model, requests).at(last, paper.site)[:, 0]

    def work(batch: Batch) -> Tensor:
        loss, norms = (
            ValueLoss(model, bias, requests, batch, {last: point(last, paper.site)}),
            start[batch.indices].norm(dim=-1),
        )
        delta = torch.zeros_like(start[batch.indices], requires_grad=True)
        optimiser = torch.optim.Adam([delta], lr=descent.learning_rate)
        for step in range(descent.steps):
            with torch.enable_grad():
                total = loss(delta[None], step, descent.turns) + descent.decay * (delta.norm(dim=-1) / norms**2).sum()
                [delta.grad] = torch.autograd.grad(total, delta)
            optimiser.step()
            delta *= (paper.clamp * norms / delta.norm(dim=-1)).clamp(max=1)[:, None]
        return delta.detach()

    last, changes = max(moments), list[LowRank]()
    start, queries = states(), [request.query for request in requests]
    wanted = start + by_example(model, queries, work, label="Finding values", apart="examples").to(start)
    with ExitStack() as so_far:
        for done, (layer, moment) in enumerate(moments.items()):
            keys = KeyReader(model, requests).at(layer)[:, 1]
            white = moment.whiten(keys).cpu().double()
            rows = moment.unwhiten(torch.linalg.solve(white @ white.T + general_weight * torch.eye(len(keys)), white))
            residuals = (wanted - states()) / (len(moments) - done)
            changes.append(LowRank(point(layer, MLP_POST), residuals, rows, keys.bfloat16()))
            so_far.enter_context(attached(model, changes[-1:]))
    return changes
