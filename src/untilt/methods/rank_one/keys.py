"""The keys of requests, and the smallest change to a matrix that gives them their values."""

from collections.abc import Sequence
from functools import partial

lazy import torch
lazy from jaxtyping import Float
lazy from torch import Tensor

from untilt.curvature.moments import Cholesky
from untilt.edits.changes import LowRank
from untilt.model import MLP_POST, Model, Prompt, Query, point
from untilt.model.runner import Batch, Streams, activations, by_example

from .requests import Request

# The prompt as written, and behind a prefix. One mean key serves a subject at the very start of a prompt less well.
GROUPS = 2
# An earlier key as close as this to a new one is about the same subject, and the later edit wins.
SAME_SUBJECT = 0.9
# Keeps keys that nearly coincide from asking for a huge update. It is a share of a key's own squared length under C⁻¹.
RIDGE = 1e-4
# As keys fill the width, meeting each exactly gets ruinous, so the ridge grows with the square of their share.
CROWDING = 0.2
# Look-alike names are avoided, and not forbidden, since their keys lie close to the subject's.
SIMILAR_RIDGE = 0.5


class KeyReader:
    """Reads the keys of some requests layer after layer, each pass going on from the layer before."""

    def __init__(self, model: Model, requests: Sequence[Request]) -> None:
        self.model, self.requests = model, requests
        self._streams: dict[tuple[int, ...], Streams] = {}
        whole = model.objective.sees_ahead
        self._queries = [
            Query(tuple(Prompt(tokens if whole else tokens[: end + 1], 0) for tokens, end, _ in _counted(one)))
            for one in requests
        ]

    def at(self, layer: int, site: str = MLP_POST) -> Float[Tensor, "request group input"]:
        """The mean over the prompts as written, and over those with a prefix. Earlier layers may have been edited."""
        return by_example(self.model, self._queries, partial(self._read, layer, site)).to(self.model.device)

    def _read(self, layer: int, site: str, batch: Batch) -> Tensor:
        weights = torch.zeros(len(batch.indices), GROUPS, batch.tokens.numel())
        for row, (index, prompts) in enumerate(zip(batch.indices, batch.slots, strict=True)):
            for slots, (_, end, group) in zip(prompts, _counted(self.requests[index]), strict=True):
                weights[row, group, slots[end]] += 1
        weights = torch.where(weights.any(-1, keepdim=True), weights, weights.sum(1, keepdim=True))
        [slots] = weights.flatten(0, 1).any(0).nonzero().T
        streams = self._streams.setdefault(tuple(batch.indices), Streams(self.model))
        with streams.resumed_at(earlier := max(streams.kept, default=None)), streams.keeping([layer]):
            [found] = activations(self.model, batch, [point(layer, site)], slots.tolist()).values()
        if earlier is not None and earlier < layer:
            del streams.kept[earlier]
        return weights[..., slots] / weights.sum(-1, keepdim=True) @ found.flatten(1).float().cpu()


def beside_earlier(
    earlier: Sequence[LowRank], keys: Float[Tensor, "request group input"], statistics: Cholesky
) -> tuple[Float[Tensor, "kept input"], Float[Tensor, "request output"]]:
    """The keys of earlier changes to this matrix, and what leaks from those changes to each request.

    With the leak taken back, edits in sequence add up to about the one that all their requests would give together.
    A subject that is edited again keeps what it has, and its old keys are let go.
    """
    stored = torch.cat([change.keys.to(keys) for change in earlier])
    old, new = (torch.nn.functional.normalize(statistics.whiten(part), dim=-1) for part in (stored, keys.flatten(0, 1)))
    same = torch.cat([some @ new.T >= SAME_SUBJECT for some in old.split(1024)]).unflatten(1, keys.shape[:2]).any(-1)
    leak = torch.stack([change(keys.mean(1)) for change in earlier]).sum(0)
    return stored[~same.any(1)], leak * ~same.any(0)[:, None]


def right_factors(
    keys: Float[Tensor, "request group input"],
    statistics: Cholesky,
    protected: Float[Tensor, "key input"],
    similar: Float[Tensor, "key input"],
    weight: float = 0,
) -> Float[Tensor, "request input"]:
    """Rows that answer 1 to a request's keys, and 0 to all other keys, while answering least to general text.

    With one key this is ROME's C⁻¹k / kᵀC⁻¹k. With a `weight` λ it is MEMIT's Kᵀ(λC + KKᵀ)⁻¹.
    The protected keys get no λ, which puts the rows in their null space. The similar ones are only avoided.
    """
    # Double precision is on the CPU, since some accelerators have none.
    own, fixed, avoided = (statistics.whiten(part).cpu().double() for part in (keys.flatten(0, 1), protected, similar))
    every, width = torch.cat([own, fixed, avoided]), own.shape[1]
    ridge = RIDGE + CROWDING * ((len(own) + len(fixed)) / width) ** 2
    slack = every.square().sum(-1).clamp(min=1e-30)
    slack *= torch.where(torch.arange(len(every)) < len(own) + len(fixed), min(ridge, SIMILAR_RIDGE), SIMILAR_RIDGE)
    slack[: len(own)] += weight * keys.shape[1]
    if len(every) <= width:
        wanted = torch.eye(len(keys), dtype=torch.float64).repeat_interleave(keys.shape[1], dim=1)
        wanted = torch.nn.functional.pad(wanted, (0, len(every) - len(own)))
        rows = torch.linalg.solve(every @ every.T + slack.diag(), wanted, left=False) @ every
    else:  # the same, by Woodbury's identity
        weighted = every / slack[:, None]
        wanted = weighted[: len(own)].unflatten(0, keys.shape[:2]).sum(1)
        rows = torch.linalg.solve(weighted.T @ every + torch.eye(width), wanted, left=False)
    return statistics.unwhiten(rows.float())


def _counted(request: Request) -> list[tuple[tuple[int, ...], int, int]]:
    """The tokens, the subject's end and the group, of each prompt that counts towards a key."""
    return [
        (prompt.tokens, end, group)
        for prompt, end, group in zip(request.query.prompts, request.ends, request.groups, strict=True)
        if end is not None and group is not None
    ]
