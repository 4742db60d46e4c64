"""The keys of requests, and the smallest change to a matrix that gives them their values."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from untilt.deferred import torch
from untilt.locators.statistics import Damped
from untilt.methods.requests import Request
from untilt.model.model import Model
from untilt.model.packing import Batch
from untilt.model.passes import activations
from untilt.model.probes import Probe, Prompt
from untilt.model.runner import by_example

if TYPE_CHECKING:
    from jaxtyping import Float
    from torch import Tensor

GROUPS = 2
# An earlier key as close as this to a new one is about the same subject, and the later edit wins.
SAME_SUBJECT = 0.8
# Keeps keys that nearly coincide from asking for a huge update. It is a share of a key's own squared length under C⁻¹.
RIDGE = 1e-4
SIMILAR_RIDGE = 0.5


def at_subjects(model: Model, requests: Sequence[Request], point: str) -> Float[Tensor, "request group feature"]:
    """The activation at the subject's last token: the mean over prompts as written, and over the others."""

    def work(batch: Batch) -> Tensor:
        weights = torch.zeros(len(batch.indices), GROUPS, batch.tokens.numel())
        for row, (index, prompts) in enumerate(zip(batch.indices, batch.slots, strict=True)):
            for slots, (_, end, group) in zip(prompts, _counted(requests[index]), strict=True):
                weights[row, group, slots[end]] += 1
        weights = torch.where(weights.any(-1, keepdim=True), weights, weights.sum(1, keepdim=True))
        [slots] = weights.flatten(0, 1).any(0).nonzero().T
        found = activations(model, batch, [point], slots.tolist())[point]
        means = weights[..., slots] / weights.sum(-1, keepdim=True)
        return means @ found.float().cpu()

    causal = model.architecture.kind == "causal"
    probes = [
        Probe(
            tuple(Prompt(tokens[: end + 1], end) if causal else Prompt(tokens, 0) for tokens, end, _ in _counted(one))
        )
        for one in requests
    ]
    return by_example(model, probes, work).to(model.device)


def readers(
    keys: Float[Tensor, "request group input"],
    statistics: Damped,
    protected: Float[Tensor, "key input"],
    similar: Float[Tensor, "key input"],
    weight: float = 0,
) -> Float[Tensor, "request input"]:
    """Rows that answer 1 to a request's keys, and 0 to all other keys, while answering least to general text.

    With one key this is ROME's C⁻¹k / kᵀC⁻¹k. With a `weight` λ it is MEMIT's Kᵀ(λC + KKᵀ)⁻¹, in its dual form.
    The protected keys get no λ, which puts the rows in their null space. The similar ones are only avoided.
    """
    own = len(keys) * keys.shape[1]
    every = torch.cat([keys.flatten(0, 1), protected.to(keys), similar.to(keys)])
    # Double precision is on the CPU, since some accelerators have none.
    whitened, every = statistics.divide(every).cpu().double(), every.cpu().double()
    gram = every @ whitened.T
    lengths = gram.diagonal().clamp(min=1e-30)
    cosines = gram[own:, :own] / torch.outer(lengths[own:], lengths[:own]).sqrt()
    number = torch.arange(len(every))
    is_similar = number >= own + len(protected)
    kept = torch.cat([torch.ones(own, dtype=torch.bool), (cosines < SAME_SUBJECT).all(-1)]) | is_similar
    slack = torch.where(is_similar, SIMILAR_RIDGE, RIDGE) * lengths + weight * keys.shape[1] * (number < own)
    wanted = torch.eye(len(keys), dtype=torch.float64).repeat_interleave(keys.shape[1], dim=1)
    wanted = torch.nn.functional.pad(wanted, (0, int(kept.sum()) - own))
    return (torch.linalg.solve((gram + slack.diag())[kept][:, kept], wanted, left=False) @ whitened[kept]).float()


def _counted(request: Request) -> list[tuple[tuple[int, ...], int, int]]:
    """The tokens, the subject's end and the group, of each prompt that counts towards a key."""
    return [
        (prompt.tokens, end, group)
        for prompt, end, group in zip(request.probe.prompts, request.ends, request.groups, strict=True)
        if end is not None and group is not None
    ]
