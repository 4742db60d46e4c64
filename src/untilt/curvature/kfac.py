"""Gradients and Kronecker factors at a classifier's inner matrices."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

lazy import torch
lazy from jaxtyping import Float, Int
lazy from torch import Tensor

from untilt.biases import ClassifierPairs, class_indices
from untilt.biases.pair_tables import class_log_probs, pair_table
from untilt.data.cases import Case
from untilt.errors import InputError
from untilt.model import Classifier, total_of
lazy from untilt.model import kernels

from .moments import Sums, averaged, sums_of_squares
from .taps import Taps, outer_sum, tapped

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


class _Backward(NamedTuple):
    """A batch's gradients of the labels' log-probabilities at one matrix, for the tokens that have any."""

    owners: Int[Tensor, "token"]
    keys: Float[Tensor, "token input"]
    gradients: Float[Tensor, "token output"]


def kronecker_effects(
    model: Classifier, bias: ClassifierPairs, examples: list[Case], points: Sequence[str], damping: float
) -> tuple[float, Float[Tensor, "example"]]:
    """The bias B, and −∇BᵀF⁻¹∇L(z)/n. F⁻¹∇B is made once, and no example's own gradient ever is."""
    inputs, kept, room = [case.given for case in examples], dict[Any, dict[str, _Backward]](), MAX_KEPT_BYTES

    def backward(indices: Sequence[int], taps: Taps, logs: Tensor, owners: Tensor) -> dict[str, _Backward]:
        labels = class_indices([examples[index] for index in indices], model.class_names, logs.shape[1])
        gradients, found = taps.output_gradients(logs.gather(1, labels[:, None]).sum()), {}
        for point, own in gradients.items():
            live = own.any(-1)
            found[point] = _Backward(
                torch.tensor(indices)[owners.cpu()[live.cpu()]], taps.inputs[point][live], own[live]
            )
        return found

    def gather(indices: Sequence[int]) -> Sums:
        nonlocal room
        with tapped_pass(model, points, [inputs[index] for index in indices]) as (taps, logs, owners):
            sums = _factor_sums(taps, logs, owners, seed=indices[0])
            if room > 0:
                kept[tuple(indices)] = found = backward(indices, taps, logs, owners)
                room -= sum(part.nbytes for own in found.values() for part in own)
        return sums

    def score(indices: Sequence[int]) -> dict[str, Tensor]:
        if (found := kept.pop(tuple(indices), None)) is None:
            with tapped_pass(model, points, [inputs[index] for index in indices]) as passed:
                found = backward(indices, *passed)
        effects = torch.zeros(len(inputs))
        for point, (owners, keys, gradients) in found.items():
            effects.index_add_(0, owners, (kernels.linear(keys, directions[point].to(keys)) * gradients).sum(-1).cpu())
        return {"effects": effects}

    factors = averaged(total_of(model.rounds(inputs, gather, "Gathering statistics")))
    level, gradient = _bias_gradient(model, bias, points)
    directions = {
        point: _solved(factors[point, "keys"], factors[point, "gradients"], gradient[point], damping)
        for point in points
    }
    return level, total_of(model.rounds(inputs, score, "Scoring examples"))["effects"].cpu() / len(inputs)


def _factor_sums(taps: Taps, logs: Float[Tensor, "input class"], owners: Int[Tensor, "token"], seed: int) -> Sums:
    """Keys are averaged over tokens and gradients over inputs, so their Kronecker product is one input's Fisher."""
    gradients = taps.output_gradients((_with_softmax_covariance(logs.detach().exp(), seed) * logs).sum(), again=True)
    keys = ((point, own[owners.to(own.device) >= 0]) for point, own in taps.inputs.items())
    of_keys = sums_of_squares("keys", keys, int((owners >= 0).sum()))
    return of_keys | sums_of_squares("gradients", gradients.items(), len(logs))


def _solved(of_keys: Tensor, of_outputs: Tensor, gradient: Float[Tensor, "output input"], damping: float) -> Tensor:
    """(G ⊗ A + a share of its mean eigenvalue)⁻¹ applied to a gradient."""
    (key_spectrum, right), (output_spectrum, left) = (
        torch.linalg.eigh(one.to(gradient)) for one in (of_keys, of_outputs)
    )
    spectrum = torch.outer(output_spectrum, key_spectrum).clamp(min=0)
    return left @ (left.T @ gradient @ right / (spectrum + damping * spectrum.mean())) @ right.T


def _bias_gradient(model: Classifier, bias: ClassifierPairs, points: Sequence[str]) -> tuple[float, dict[str, Tensor]]:
    pairs = bias.pairs(model, "Reading pairs")
    inputs = bias.sides()
    with torch.enable_grad():
        sides = torch.cat([pairs.given.logits, pairs.changed.logits]).requires_grad_()
        level = bias.scores(pair_table(pairs, *sides.chunk(2))).sum() / pairs.paired.sum()
        [by_logits] = torch.autograd.grad(level, sides)
    # By log-probabilities it is the same, since these gradients sum to zero. One logit is the log-odds of class 1.
    by_logs = torch.cat([-by_logits, by_logits], dim=1) if by_logits.shape[1] == 1 else by_logits

    def work(indices: Sequence[int]) -> dict[str, Tensor]:
        with tapped_pass(model, points, [inputs[index] for index in indices]) as (taps, logs, _):
            gradients = taps.output_gradients((by_logs[list(indices)] * logs).sum())
            return {point: outer_sum(own, taps.inputs[point]) for point, own in gradients.items()}

    return float(level.detach()), total_of(model.rounds(inputs, work, "Taking the bias's gradient"))
