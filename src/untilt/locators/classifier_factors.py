"""Gradients and Kronecker factors at a classifier's inner matrices."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from untilt.biases.counterfactual import Counterfactual, class_indices, class_log_probs, pair_table
from untilt.data.cases import Case
from untilt.deferred import torch
from untilt.errors import InputError
from untilt.locators.statistics import Side
from untilt.model.batching import from_all, total_of
from untilt.model.classifier import Classifier
from untilt.model.taps import Taps, outer_sum, tapped

if TYPE_CHECKING:
    from jaxtyping import Float, Int
    from torch import Tensor


def inner_points(model: Classifier, layers: Sequence[int]) -> list[str]:
    points = model.inner_points
    if max(layers) >= len(points):
        raise InputError(
            f"Layer {max(layers)} is out of range: {model.name} has {len(points)} before its last, from 0."
        )
    return [points[layer] for layer in sorted(set(layers))]


@contextmanager
def tapped_pass(
    model: Classifier, points: Sequence[str], inputs: list[Any]
) -> Iterator[tuple[Taps, Float[Tensor, "input class"], Int[Tensor, "token"]]]:
    """The taps, the log-probabilities, and the input that each token belongs to."""
    with tapped(model, points) as taps:
        logs = class_log_probs(model.read_batch(inputs).logits)
        if len(sizes := {len(keys) for keys in taps.inputs.values()}) > 1:
            raise InputError(f"These layers of {model.name} see different numbers of tokens. Choose among one stage.")
        yield taps, logs, model.owners(inputs, sizes.pop()).to(model.device)


def _with_softmax_covariance(chances: Float[Tensor, "input class"], seed: int) -> Float[Tensor, "input class"]:
    """A draw with the covariance diag p − p pᵀ. For two classes it needs no chance."""
    if chances.shape[1] == 2:
        return chances.prod(-1, keepdim=True).sqrt() * torch.tensor([1, -1])
    noise = chances.sqrt() * (2 * torch.randint(2, chances.shape, generator=torch.Generator().manual_seed(seed)) - 1)
    return noise - chances * noise.sum(-1, keepdim=True)


def kronecker_effects(
    model: Classifier, bias: Counterfactual, examples: list[Case], points: Sequence[str], damping: float
) -> Float[Tensor, "example"]:
    """−∇BᵀF⁻¹∇L(z)/n. F⁻¹∇B is made once, and no example's own gradient ever is."""
    from untilt.model.kernels import linear

    inputs = [case.given for case in examples]
    found, slope = factors(model, points, inputs), _bias_gradient(model, bias, points)
    directions = {}
    for point in points:
        (keys, key_axes), (slopes, slope_axes) = (torch.linalg.eigh(found[point, side]) for side in ("keys", "slopes"))
        spectrum = torch.outer(slopes, keys).clamp(min=0)
        rotated = linear(linear(slope[point], key_axes.T).T, slope_axes.T).T / (spectrum + damping * spectrum.mean())
        directions[point] = linear(linear(rotated, key_axes).T, slope_axes).T.contiguous()

    def work(indices: Sequence[int]) -> tuple[Sequence[int], Tensor]:
        with tapped_pass(model, points, [inputs[index] for index in indices]) as (taps, logs, _):
            labels = class_indices([examples[index] for index in indices], model.class_names, logs.shape[1])
            slopes = taps.slopes(logs.gather(1, labels[:, None]).sum())
        along = (linear(taps.inputs[point], directions[point].to(own)) * own for point, own in slopes.items())
        return indices, sum(part.view(len(indices), -1).sum(-1).cpu() for part in along)  # type: ignore[return-value]

    effects = torch.zeros(len(inputs))
    for indices, values in from_all(model.rounds(inputs, work, "Scoring examples"), "cpu"):
        effects[list(indices)] = values
    return effects / len(inputs)


def _bias_gradient(model: Classifier, bias: Counterfactual, points: Sequence[str]) -> dict[str, Tensor]:
    pairs = bias.pairs(model, "Reading pairs")
    inputs = bias.sides()
    with torch.enable_grad():
        sides = torch.cat([pairs.given.logits, pairs.changed.logits]).requires_grad_()
        level = bias.scores(pair_table(pairs, *sides.chunk(2))).sum() / pairs.paired.sum()
        [by_logits] = torch.autograd.grad(level, sides)
    # By log-probabilities it is the same, since these slopes sum to zero. One logit is the log-odds of class 1.
    by_logs = torch.cat([-by_logits, by_logits], dim=1) if by_logits.shape[1] == 1 else by_logits

    def work(indices: Sequence[int]) -> dict[str, Tensor]:
        with tapped_pass(model, points, [inputs[index] for index in indices]) as (taps, logs, _):
            return taps.gradients((by_logs[list(indices)] * logs).sum())

    return total_of(model.rounds(inputs, work, "Taking the bias's gradient"))


def factors(
    model: Classifier, points: Sequence[str], inputs: Sequence[Any]
) -> dict[tuple[str, Side], Float[Tensor, "feature feature"]]:
    """Keys are averaged over tokens and slopes over inputs, so their Kronecker product is one input's Fisher."""

    def work(indices: Sequence[int]) -> dict[Any, Tensor]:
        with tapped_pass(model, points, [inputs[index] for index in indices]) as (taps, logs, owners):
            noise = _with_softmax_covariance(logs.detach().exp(), indices[0])
            slopes = taps.slopes((noise * logs).sum())
        found: dict[Any, Tensor] = {"keys": (owners >= 0).sum(), "slopes": torch.tensor(len(indices))}
        for point, slope in slopes.items():
            keys = taps.inputs[point][owners.to(slope.device) >= 0]
            found |= {(point, "keys"): outer_sum(keys, keys), (point, "slopes"): outer_sum(slope, slope)}
        return found

    totals = total_of(model.rounds(inputs, work, "Gathering statistics"))
    return {key: value / float(totals[key[1]]) for key, value in totals.items() if isinstance(key, tuple)}
