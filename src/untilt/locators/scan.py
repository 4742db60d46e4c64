"""The effect on a bias of every head, MLP or layer, with bootstrap intervals."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple, get_args

from pydantic import PositiveInt
lazy import pandas
lazy import torch
lazy from jaxtyping import Float
lazy from torch import Tensor

from untilt.biases import TokenBias
from untilt.model import EMBED, MLP_POST, Head, Model, Query
from untilt.report.drawable import Drawable
from untilt.settings import Settings
from untilt.verify.bootstrap import interval, resampled
from untilt.verify.guard import Guard

from .effects import Experiment
from .parts import Kind, Part, all_parts, constants, mean_activations, neuron_count, points_of
from .patching import from_donors, query_pairs

Replacement = Literal["mean", "zero", "patch"]
# A mean settles on little text.
MEAN_TOKENS = 2048
# A gradient's ranking is rough, so more heads are measured exactly than are reported as leaders.
VERIFIED = 24
CERTAIN_LEADERS = 10


class ScanOptions(Settings):
    replacement: Replacement = "mean"
    parts: list[Literal["head", "mlp", "layer"]] = ["head", "mlp", "layer"]
    verify: PositiveInt | Literal["all"] = VERIFIED


class Effect(NamedTuple):
    part: Part
    effect: float
    """The bias that goes away without this part."""
    low: float
    high: float
    exact: bool
    """False if it is the gradient's estimate, or within the rounding of half precision."""
    cost: float | None = None
    """The rise in perplexity without this part, as a fraction, where it was measured."""

    def to_json(self) -> dict[str, Any]:
        place = {"layer": self.part.layer} | ({} if self.part.head is None else {self.part.kind: self.part.head})
        return place | {key: value for key, value in self._asdict().items() if key != "part"}


@dataclass(frozen=True, eq=False, repr=False)
class Scan(Drawable):
    """Effects of parts, most bias removed first."""

    bias: TokenBias
    replacement: Replacement
    scores: Float[Tensor, "example"]
    level: float
    """The bias with nothing knocked out."""
    effects: list[Effect]

    def of_kind(self, kind: Kind) -> list[Effect]:
        return [effect for effect in self.effects if effect.part.kind == kind]

    def top_heads(self, count: int) -> list[Head]:
        """The heads that carry the most, as `AblateHeads` takes them."""
        return [Head(effect.part.layer, effect.part.head or 0) for effect in self.of_kind("head")[:count]]

    def top_layers(self, count: int) -> list[int]:
        """The layers whose MLPs carry the most."""
        return [effect.part.layer for effect in self.of_kind("mlp")[:count]]

    def top_neurons(self, count: int) -> list[tuple[int, int]]:
        """The layer and number of those that carry the most."""
        return [(effect.part.layer, effect.part.head or 0) for effect in self.of_kind("neuron")[:count]]

    def to_frame(self) -> pandas.DataFrame:
        """A row for each part."""
        rows = [{"part": effect.part.kind, **effect.to_json()} for effect in self.effects]
        unit = "neuron" if self.of_kind("neuron") else "head"
        return pandas.DataFrame(rows, columns=["part", "layer", unit, *Effect._fields[1:]]).astype({unit: "Int64"})

    def to_json(self) -> dict[str, Any]:
        ranked = {f"{kind}s": [effect.to_json() for effect in self.of_kind(kind)] for kind in get_args(Kind)}
        return {"bias": self.bias.summary(), "replacement": self.replacement, "level": self.level, **ranked}


def scan(model: Any, bias: TokenBias, **options: Any) -> Scan:
    """Knocks out each part in turn, and measures how much bias goes with it.

    Args:
        options: `replacement` is `mean`, `zero` or `patch` (the part's output on the counterfactual). `parts` lists
            `head`, `mlp` and `layer`. Heads are screened by gradient, and the best `verify` are then measured
            exactly; `verify="all"` measures every one.
    """
    chosen, target = ScanOptions.parse(options), bias.ready(model)
    parts = [part for kind in dict.fromkeys(chosen.parts) for part in all_parts(target.architecture, kind)]
    return run_scan(
        prepare(target, bias, chosen.replacement, points_of(parts)), chosen.replacement, parts, chosen.verify
    )


def prepare(model: Model, bias: TokenBias, replacement: Replacement, points: Sequence[str]) -> Experiment:
    if replacement == "patch":
        queries, donors = query_pairs(model, bias)
        return Experiment(model, bias, queries, partial(from_donors, model, donors=donors, points=points), "examples")
    queries = list(bias.queries(model))
    return Experiment(model, bias, queries, constants(ablation_values(model, queries, replacement, points)))


def ablation_values(
    model: Model, queries: Sequence[Query], replacement: Replacement, points: Sequence[str]
) -> dict[str, Tensor]:
    with torch.no_grad():
        return (
            mean_activations(model, queries, points)
            if replacement == "mean"
            else dict.fromkeys(points, torch.zeros(()))
        )


def general_ablation_values(
    model: Model, guard: Guard, replacement: Replacement, points: Sequence[str]
) -> dict[str, Tensor]:
    """An edit meets all kinds of text. A mean over general text does half the damage of one over the examples."""
    return ablation_values(model, guard.queries(model, "fit", MEAN_TOKENS), replacement, points)


def run_scan(
    experiment: Experiment, replacement: Replacement, parts: Sequence[Part], verify: int | Literal["all"]
) -> Scan:
    heads = [part for part in parts if part.kind == "head"]
    found: dict[Part, Effect] = {}
    pending, certain = list(parts), 0
    if verify != "all" and verify < len(heads):
        estimates = experiment.screened("Screening heads")
        found = _effects(experiment.bias, heads, estimates, exact=False)
        leaders = estimated_effects(experiment, estimates).argsort(descending=True, stable=True)[:verify].tolist()
        pending, certain = (
            [heads[index] for index in leaders] + [part for part in parts if part.kind != "head"],
            min(verify, CERTAIN_LEADERS),
        )
    while True:
        scores = experiment.exact([[part] for part in pending], f"Knocking out {len(pending)} parts")
        found |= _effects(experiment.bias, pending, scores, exact=True)
        # Verified heads can fall behind others, which then need verifying too.
        pending = [effect.part for effect in _ranked(found[head] for head in heads)[:certain] if not effect.exact]
        if not pending:
            level = float(experiment.bias.level_of(scores)[0])
            floor = _rounding(experiment, scores[:, :1])
            effects = (one._replace(exact=one.exact and abs(one.effect) >= floor) for one in found.values())
            return Scan(experiment.bias, replacement, scores[:, 0], level, _ranked(effects))


def _rounding(experiment: Experiment, scores: Float[Tensor, "example 1"]) -> float:
    """How far the bias moves in half precision when the embeddings grow by their last bit, and so all rounds anew."""
    if (model := experiment.model).dtype.itemsize > 2:
        return 0
    with model.hooked({EMBED: lambda embeddings, _: embeddings * (1 + torch.finfo(model.dtype).eps)}):
        both = torch.cat([scores, experiment.exact([])], dim=1)
    [moved] = _effects(experiment.bias, [Part("layer", 0)], both, exact=True).values()
    return max(abs(moved.low), abs(moved.high), abs(moved.effect))


def leading_neurons(experiment: Experiment, count: int) -> list[Part]:
    """Those that the gradient favours."""
    estimates = estimated_effects(experiment, experiment.screened("Screening neurons", MLP_POST))
    leaders = estimates.argsort(descending=True, stable=True)[:count].tolist()
    return [Part("neuron", *divmod(index, neuron_count(experiment.model))) for index in leaders]


def estimated_effects(experiment: Experiment, estimates: Float[Tensor, "example 1+head"]) -> Float[Tensor, "head"]:
    """The most bias that each head might remove. Part of the way counts too, as a line can overshoot zero."""
    clean = estimates[:, :1]
    levels = torch.stack([experiment.bias.level_of(clean + share * (estimates - clean)) for share in (0.25, 0.5, 1)])
    return (levels[:, :1] - levels[:, 1:]).amax(0)


def _effects(
    bias: TokenBias, parts: Sequence[Part], scores: Float[Tensor, "example 1+part"], exact: bool
) -> dict[Part, Effect]:
    levels = resampled(lambda weights: {"level": bias.level(scores, weights)}, bias.bootstrap_clusters())["level"]
    removed = levels[:, :1] - levels[:, 1:]
    figures = torch.cat([removed[:1], interval(removed)]).T.tolist()
    return {
        part: Effect(part, effect, low, high, exact) for part, (effect, low, high) in zip(parts, figures, strict=True)
    }


def _ranked(effects: Iterable[Effect]) -> list[Effect]:
    return sorted(effects, key=lambda effect: -effect.effect)
