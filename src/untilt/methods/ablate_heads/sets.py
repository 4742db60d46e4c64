"""Grows a set of wholly ablated heads, one at a time."""

import math
from collections.abc import Iterator, Mapping

lazy import torch
lazy from torch import Tensor

from untilt.edits.changes import Affine, attached
from untilt.locators.effects import Experiment
from untilt.locators.parts import Part, all_parts
from untilt.locators.scan import estimated_effects
from untilt.methods.limits import Limits
from untilt.model import Head, Model, Z, point
from untilt.progress import progress
from untilt.verify.guard import Guard

# A longer list is no longer an edit that one can read.
MAX_HEADS = 32
# Each refusal costs a pass over the guard, and the later candidates remove the least.
MAX_REFUSED = 12
# The gradient's ranking is rough, so a few leaders are measured exactly.
VERIFIED_EACH_ROUND = 6
# A head must take away this share of the original bias to be worth a place.
MIN_GAIN = 0.005


def ablation(model: Model, shares: Mapping[Head, float], values: dict[str, Tensor]) -> list[Affine]:
    """Moves each head this share of the way to its value."""
    moved = torch.zeros(*model.head_shape[:2], 1)
    for head, share in shares.items():
        moved[head] = share
    layers = {layer: point(layer, Z) for layer in sorted({head.layer for head in shares})}
    own = {name: moved[layer].repeat(1, model.head_size(layer)) for layer, name in layers.items()}
    return [Affine(name, 1 - share, share * values[name].cpu()) for name, share in own.items()]


def grow(
    experiment: Experiment, values: dict[str, Tensor], guard: Guard, count: int | None
) -> Iterator[tuple[dict[Head, float], float]]:
    """Each set with its rise in perplexity. Heads make up for one another, so each is chosen with the others gone.

    Args:
        count: The size to reach. Without one, it stops when no head is worth a place.
    """
    model, chosen, tried = experiment.model, dict[Head, float](), set[Part]()
    judge, heads = Limits(model, guard).judge, all_parts(model.architecture, "head")
    least = -math.inf if count else MIN_GAIN * float(experiment.bias.level_of(experiment.exact([]))[0])
    with progress("Choosing heads", most := count or MAX_HEADS) as advance:
        while len(chosen) < most and (count or len(tried) - len(chosen) < MAX_REFUSED):
            with attached(model, ablation(model, chosen, values)):
                order = estimated_effects(experiment, experiment.screened()).argsort(descending=True, stable=True)
                leaders = [heads[index] for index in order.tolist() if heads[index] not in tried][:VERIFIED_EACH_ROUND]
                now, *levels = experiment.bias.level_of(experiment.exact([[part] for part in leaders])).tolist()
            if not (
                candidates := [part for level, part in sorted(zip(levels, leaders, strict=True)) if now - level > least]
            ):
                return
            for part in candidates:
                tried.add(part)
                larger = chosen | {Head(part.layer, part.head or 0): 1.0}
                if (judgement := judge(ablation(model, larger, values))).allowed:
                    chosen = larger
                    advance(1)
                    yield chosen, judgement.increase
                    break
