"""The rules that a bias consists of, as in SteerFair: how each head responds when the model is shown following them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from einops import rearrange
lazy import torch
lazy from jaxtyping import Float, Int
lazy from torch import Tensor

from untilt.biases import Contrasts, Demonstrations
from untilt.model import Model, Query, Z
from untilt.model.runner import Batch, activations, each_batch

PICTURED = 32


@dataclass(frozen=True)
class Rules:
    directions: Float[Tensor, "layer head rule d_head"]
    """The first principal component of each rule's demonstrations, on the side of their mean."""
    explained: Float[Tensor, "layer head"]
    """The share of variance along it, averaged over the rules."""
    sizes: Float[Tensor, "layer head"]
    """The typical length of each head's output."""


def last_heads(
    model: Model, examples: Iterable[Demonstrations], total: int
) -> Iterator[tuple[Int[Tensor, "prompt"], Float[Tensor, "prompt layer head d_head"]]]:
    """Batch by batch: the class of each prompt, and every head's output at its last token."""
    classes = []

    def queries() -> Iterator[Query]:
        for query, own in examples:
            classes.append(own)
            yield query

    def work(batch: Batch) -> Tensor:
        found = activations(model, batch, model.architecture.points(Z), batch.last_slots())
        return torch.stack([heads.to(model.device) for heads in found.values()], dim=1).float()

    for batch, heads in each_batch(model, queries(), work, label="Reading demonstrations", total=total):
        yield torch.tensor([one for index in batch.indices for one in classes[index]]), heads


def fit_rules(model: Model, bias: Contrasts) -> Rules:
    return _from_demonstrations(last_heads(model, bias.demonstrations(model), len(bias)))


def _from_demonstrations(batches: Iterable[tuple[Tensor, Tensor]]) -> Rules:
    moments: dict[int, Moments] = {}
    for rules, heads in batches:
        for rule in rules.unique().tolist():
            moments.setdefault(rule, Moments()).add(heads[rules == rule])
    spreads, axes = torch.linalg.eigh(torch.stack([moments[rule].covariance() for rule in sorted(moments)], dim=2))
    explained = (spreads[..., -1] / spreads.sum(-1).clamp(min=1e-30)).mean(-1)
    means = torch.stack([moments[rule].mean for rule in sorted(moments)], dim=2)
    sides = torch.where((axes[..., -1] * means).sum(-1, keepdim=True) < 0, -1, 1)
    sizes = (means.square().sum(-1) + spreads.sum(-1)).mean(-1).sqrt()
    return Rules((sides * axes[..., -1]).float(), explained.float(), sizes.float())


def rule_picture(model: Model, bias: Contrasts) -> dict[str, Any]:
    """Each head's explained variance, and the demonstrations in the plane of the head that best tells rules apart."""
    with torch.no_grad():
        few = bias.sample(PICTURED)
        batches = list(last_heads(model, few.demonstrations(model), len(few)))
        explained = (_from_demonstrations(batches) if few is bias else fit_rules(model, bias)).explained
    rules, heads = (torch.cat(parts).cpu() for parts in zip(*batches, strict=True))
    centred = heads - heads.mean(0)
    groups = [rules == rule for rule in rules.unique()]
    between = sum(group.sum() * centred[group].mean(0).square().sum(-1) for group in groups)
    layer, head = divmod(int((between / centred.square().sum((0, -1)).clamp(min=1e-30)).argmax()), heads.shape[2])
    plane = centred[:, layer, head] @ torch.linalg.svd(centred[:, layer, head], full_matrices=False).Vh[:2].T
    return {
        "explained": explained.tolist(),
        "head": f"{layer}.{head}",
        "demonstrations": [plane[group].T.tolist() for group in groups],
    }


class Moments:
    """Each head's covariance, streamed, so that memory does not depend on the number of samples."""

    def __init__(self) -> None:
        self.count = 0

    def add(self, heads: Float[Tensor, "sample layer head d_head"]) -> None:
        if not self.count:
            # Measured from a typical sample, the sums do not cancel when the mean is taken out.
            self.origin = heads.mean(0)
            self.first = torch.zeros_like(self.origin)
            self.second = self.origin.new_zeros(*self.origin.shape, self.origin.shape[-1])
        centred = rearrange(heads - self.origin, "sample layer head d -> (layer head) sample d")
        self.count += len(heads)
        self.first += centred.sum(1).view_as(self.first)
        self.second.flatten(0, 1).baddbmm_(centred.mT, centred)

    @property
    def mean(self) -> Float[Tensor, "layer head d_head"]:
        return (self.origin + self.first / self.count).cpu()

    def covariance(self) -> Float[Tensor, "layer head d_head d_head"]:
        mean = self.first.cpu().double() / self.count
        return self.second.cpu().double() / self.count - mean[..., :, None] * mean[..., None, :]
