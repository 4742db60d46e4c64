"""The parts of a model that can be knocked out, and what takes their place."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Literal, NamedTuple

lazy import torch
lazy from jaxtyping import Bool, Float
lazy from torch import Tensor

from untilt.model import MLP_OUT, MLP_POST, Architecture, Hook, Layout, Model, Query, Z, in_features, point
from untilt.model.runner import Batch, Replay, activations, summed

Kind = Literal["head", "mlp", "layer", "neuron"]


class Part(NamedTuple):
    """A head, an MLP, one of its neurons, or a whole layer: all its heads and its MLP."""

    kind: Kind
    layer: int
    head: int | None = None
    """Or the neuron's number."""

    def __str__(self) -> str:
        return f"{self.kind.replace('mlp', 'MLP')} {self.layer}" + ("" if self.head is None else f".{self.head}")


def all_parts(architecture: Architecture, kind: Kind) -> list[Part]:
    layers = range(architecture.n_layers)
    if kind == "head":
        return [Part(kind, layer, head) for layer in layers for head in range(architecture.n_heads)]
    return [Part(kind, layer) for layer in layers] if MLP_OUT in architecture.block_sites else []


def neuron_count(model: Model) -> int:
    """In each layer."""
    return in_features(model.module_at(point(0, MLP_POST)))


def points_of(parts: Sequence[Part]) -> list[str]:
    sites = {"head": [Z], "mlp": [MLP_OUT], "layer": [Z, MLP_OUT], "neuron": [MLP_POST]}
    return list(dict.fromkeys(point(part.layer, site) for part in parts for site in sites[part.kind]))


@dataclass(frozen=True)
class Substitute:
    """What stands in for a part's output, in one batch."""

    values: dict[str, Float[Tensor, "#slot ..."]]
    """By hook point: one value for all tokens, or one for each."""
    where: Bool[Tensor, "slot"]

    def at(self, name: str, activation: Tensor, layout: Layout) -> Tensor:
        values, where = self.values[name].to(activation), self.where.to(activation.device)[layout.source]
        where = where.view(*where.shape, *[1] * (activation.ndim - 2))
        return torch.where(where, values if len(values) == 1 else values[layout.source], activation)


Substitution = Callable[[Batch], Substitute]


def constants(values: dict[str, Tensor]) -> Substitution:
    """The first token is the attention sink, and holds values so large that it is better left alone."""
    return lambda batch: Substitute(
        {name: value[None] for name, value in values.items()}, batch.layout.position.flatten() > 0
    )


def everywhere(values: dict[str, Tensor]) -> Substitution:
    """Weights cannot spare the first position, so whatever speaks of an edit does not either."""
    return lambda batch: Substitute(constants(values)(batch).values, batch.layout.position.flatten() >= 0)


def mean_activations(model: Model, queries: Sequence[Query], points: Sequence[str]) -> dict[str, Tensor]:
    """The mean over all tokens of all distinct prompts of each example, without the first position."""

    def work(batch: Batch) -> dict[str, Tensor]:
        slots = [slot for example in batch.slots for prompt in set(map(tuple, example)) for slot in prompt[1:]]
        uses = torch.tensor(slots, dtype=torch.long).bincount(minlength=batch.tokens.numel()).float()
        found = activations(model, batch, points).items()
        return {"tokens": uses.sum()} | {
            name: torch.tensordot(uses.to(one.device), one.float(), 1) for name, one in found
        }

    sums = summed(model, queries, work, label="Averaging activations")
    return {name: sums[name] / max(float(sums["tokens"]), 1) for name in points}


def knock_out(model: Model, sets: Sequence[Sequence[Part]], substitute: Substitute) -> dict[str, Hook]:
    """Hooks under which variant `v` has the parts `sets[v]` replaced."""
    layers, has_neurons = model.architecture.n_layers, any(part.kind == "neuron" for parts in sets for part in parts)
    heads = torch.zeros(len(sets), layers, model.architecture.n_heads, 1, dtype=torch.bool)
    mlps = torch.zeros(len(sets), layers, 1, dtype=torch.bool)
    neurons = torch.zeros(len(sets), layers, neuron_count(model) if has_neurons else 0, dtype=torch.bool)
    for variant, parts in enumerate(sets):
        for kind, layer, head in parts:
            if kind == "neuron":
                neurons[variant, layer, head] = True
            if kind in ("head", "layer"):
                heads[variant, layer, slice(None) if head is None else head] = True
            mlps[variant, layer] |= kind in ("mlp", "layer")

    def hook(name: str, chosen: Tensor, activation: Tensor, layout: Layout) -> Tensor:
        return torch.where(
            chosen.to(activation.device)[layout.variant], substitute.at(name, activation, layout), activation
        )

    return {
        point(layer, site): partial(hook, point(layer, site), chosen[:, layer])
        for site, chosen in ((Z, heads), (MLP_OUT, mlps), (MLP_POST, neurons))
        for layer in range(model.architecture.n_layers)
        if chosen[:, layer].any()
    }


def without_each(
    model: Model, batch: Batch, sets: Sequence[Sequence[Part]], substitute: Substitute, *, normalise: bool
) -> Float[Tensor, "1+set example line cell"]:
    """The batch's table as it is, and then with each set of parts knocked out. Earlier layers are not run again."""
    first = [min(part.layer for part in parts) for parts in sets]
    replay = Replay(model, batch, normalise=normalise, resume_layers=sorted(set(first)), tails=False)
    tables = replay.clean.expand(1 + len(sets), -1, -1, -1).clone()
    for layer, group in groupby(sorted(range(len(sets)), key=first.__getitem__), key=first.__getitem__):
        members = list(group)
        hooks = knock_out(model, [sets[member] for member in members], substitute)
        tables[[1 + member for member in members]] = replay.rerun(hooks, len(members), layer=layer)
    return tables
