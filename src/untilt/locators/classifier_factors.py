"""Gradients and Kronecker factors at a classifier's inner matrices."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

from untilt.biases.counterfactual import Counterfactual, class_indices
from untilt.biases.pair_tables import class_log_probs, pair_table
from untilt.data.cases import Case
from untilt.deferred import torch
from untilt.errors import InputError
from untilt.locators.statistics import Sums, averaged, sums_of_squares
from untilt.model.batching import total_of
from untilt.model.classifier import Classifier
from untilt.model.taps import Taps, tapped

if TYPE_CHECKING:
    from jaxtyping import Float, Int
    from torch import Tensor

# So much of the first pass is kept, which spares those batches a second one.
MAX_KEPT_BYTES = 2**30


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


class _Pulls(NamedTuple):
    """A batch's gradients of the labels' log-probabilities at one matrix, for the tokens that have any."""

    owners: Int[Tensor, "token"]
    keys: Float[Tensor, "token input"]
    slopes: Float[Tensor, "token output"]


def kronecker_effects(
    model: Classifier, bias: Counterfactual, examples: list[Case], points: Sequence[str], damping: float
) -> tuple[float, Float[Tensor, "example"]]:
    """The bias B, and −∇BᵀF⁻¹∇L(z)/n. F⁻¹∇B is made once, and no example's own gradient ever is."""
    from untilt.model.kernels import linear

    inputs, kept, room = [case.given for case in examples], dict[Any, dict[str, _Pulls]](), MAX_KEPT_BYTES

    def pulls(indices: Sequence[int], taps: Taps, logs: Tensor, owners: Tensor) -> dict[str, _Pulls]:
        labels = class_indices([examples[index] for index in indices], model.class_names, logs.shape[1])
        slopes, found = taps.slopes(logs.gather(1, labels[:, None]).sum()), {}
        for point, own in slopes.items():
            live = own.any(-1)
            found[point] = _Pulls(torch.tensor(indices)[owners.cpu()[live.cpu()]], taps.inputs[point][live], own[live])
        return found

    def gather(indices: Sequence[int]) -> Sums:
        nonlocal room
        with tapped_pass(model, points, [inputs[index] for index in indices]) as (taps, logs, owners):
            sums = _factor_sums(taps, logs, owners, seed=indices[0])
            if room > 0:
                kept[tuple(indices)] = found = pulls(indices, taps, logs, owners)
                room -= sum(part.nbytes for own in found.values() for part in own)
        return sums

    def score(indices: Sequence[int]) -> dict[str, Tensor]:
        if (found := kept.pop(tuple(indices), None)) is None:
            with tapped_pass(model, points, [inputs[index] for index in indices]) as passed:
                found = pulls(indices, *passed)
        effects = torch.zeros(len(inputs))
        for point, (owners, keys, slopes) in found.items():
            effects.index_add_(0, owners, (linear(keys, directions[point].to(keys)) * slopes).sum(-1).cpu())
        return {"effects": effects}

    factors = averaged(total_of(model.rounds(inputs, gather, "Gathering statistics")))
    level, slope = _bias_gradient(model, bias, points)
    directions = {
        point: _solved(factors[point, "keys"], factors[point, "slopes"], slope[point], damping) for point in points
    }
    return level, total_of(model.rounds(inputs, score, "Scoring examples"))["effects"].cpu() / len(inputs)


def _factor_sums(taps: Taps, logs: Float[Tensor, "input class"], owners: Int[Tensor, "token"], seed: int) -> Sums:
    """Keys are averaged over tokens and slopes over inputs, so their Kronecker product is one input's Fisher."""
    slopes = taps.slopes((_with_softmax_covariance(logs.detach().exp(), seed) * logs).sum(), again=True)
    keys = ((point, own[owners.to(own.device) >= 0]) for point, own in taps.inputs.items())
    of_keys = sums_of_squares("keys", keys, int((owners >= 0).sum()))
    return of_keys | sums_of_squares("slopes", slopes.items(), len(logs))


def _solved(keys: Tensor, slopes: Tensor, gradient: Float[Tensor, "output input"], damping: float) -> Tensor:
    """(slopes ⊗ keys + a share of its mean eigenvalue)⁻¹ applied to a gradient."""
    from untilt.model.kernels import linear

    (key_spectrum, key_axes), (slope_spectrum, slope_axes) = map(torch.linalg.eigh, (keys, slopes))
    spectrum = torch.outer(slope_spectrum, key_spectrum).clamp(min=0)
    rotated = linear(linear(gradient, key_axes.T).T, slope_axes.T).T / (spectrum + damping * spectrum.mean())
    return linear(linear(rotated, key_axes).T, slope_axes).T.contiguous()


def _bias_gradient(model: Classifier, bias: Counterfactual, points: Sequence[str]) -> tuple[float, dict[str, Tensor]]:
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

    return float(level.detach()), total_of(model.rounds(inputs, work, "Taking the bias's gradient"))
