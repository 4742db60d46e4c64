"""SteerFair's rules, "always pick position j": how each head responds when the model is shown following them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from einops import rearrange

from untilt.biases.option_order import OptionOrder
from untilt.biases.option_orders import cyclic_orders
from untilt.deferred import torch
from untilt.model.architecture import Z
from untilt.model.model import Model
from untilt.model.packing import Batch
from untilt.model.passes import activations
from untilt.model.probes import Probe
from untilt.model.runner import each_batch

if TYPE_CHECKING:
    from jaxtyping import Float, Int
    from torch import Tensor

# A position that fewer questions have would add a direction made of noise.
MIN_SHARE_OF_QUESTIONS = 0.1
PICTURED = 32


@dataclass(frozen=True)
class Rules:
    directions: Float[Tensor, "layer head rule d_head"]
    """The first principal component of each rule's demonstrations, of arbitrary sign."""
    explained: Float[Tensor, "layer head"]
    """The share of variance along it, averaged over the rules."""


def last_heads(
    model: Model, probes: Iterable[Probe], label: str, total: int
) -> Iterator[tuple[Batch, Float[Tensor, "prompt layer head d_head"]]]:
    """Every head's output at the last token of every prompt."""

    def work(batch: Batch) -> Tensor:
        found = activations(model, batch, model.architecture.points(Z), batch.last_slots())
        return torch.stack([heads.to(model.device) for heads in found.values()], dim=1).float()

    return each_batch(model, probes, work, label=label, total=total)


def demonstrations(
    model: Model, bias: OptionOrder
) -> Iterator[tuple[Int[Tensor, "demo"], Float[Tensor, "demo layer head d_head"]]]:
    """Batches of demonstrations: which rule each follows, and the heads' outputs on it."""
    counts = sorted((len(question.options) for question in bias.examples), reverse=True)
    rules = counts[int(MIN_SHARE_OF_QUESTIONS * len(counts))]
    picks = [
        [(order, position) for order in cyclic_orders(question) for position in range(min(len(order), rules))]
        for question in bias.examples
    ]
    probes = (
        bias.format(model, question).answered(question, own) for question, own in zip(bias.examples, picks, strict=True)
    )
    for batch, heads in last_heads(model, probes, "Reading demonstrations", len(bias)):
        yield torch.tensor([position for index in batch.indices for _, position in picks[index]]), heads


def fit_rules(model: Model, bias: OptionOrder) -> Rules:
    return _from_demonstrations(demonstrations(model, bias))


def _from_demonstrations(batches: Iterable[tuple[Tensor, Tensor]]) -> Rules:
    moments: dict[int, Moments] = {}
    for rules, heads in batches:
        for rule in rules.unique().tolist():
            moments.setdefault(rule, Moments()).add(heads[rules == rule])
    spreads, axes = torch.linalg.eigh(torch.stack([moments[rule].covariance() for rule in sorted(moments)], dim=2))
    explained = (spreads[..., -1] / spreads.sum(-1).clamp(min=1e-30)).mean(-1)
    return Rules(axes[..., -1].float(), explained.float())


def rule_picture(model: Model, bias: OptionOrder) -> dict[str, Any]:
    """Each head's explained variance, and the demonstrations in the plane of the head that best tells rules apart."""
    with torch.no_grad():
        rules, heads = (
            torch.cat(parts).cpu() for parts in zip(*demonstrations(model, bias.sample(PICTURED)), strict=True)
        )
        explained = (
            fit_rules(model, bias).explained
            if len(bias) > PICTURED
            else _from_demonstrations([(rules, heads)]).explained
        )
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

    def covariance(self) -> Float[Tensor, "layer head d_head d_head"]:
        mean = self.first.cpu().double() / self.count
        return self.second.cpu().double() / self.count - mean[..., :, None] * mean[..., None, :]
