"""The least change of some late matrices, under the Fisher of general text, after which every target token leads.

It is Gauss-Newton on inequalities. Late layers see the whole prompt and the answer so far, so they can tell apart the
facts of one subject, carry a long answer on, and end it. But they share their keys with many other prompts, so they
are left only what the subjects' own values did not do.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import NamedTuple

lazy import torch
lazy from jaxtyping import Float
lazy from torch import Tensor

from untilt.biases import Subjects
from untilt.curvature.moments import FACTOR_TOKENS, GRADIENT_DAMPING, Cholesky, general_windows, moments
from untilt.curvature.taps import outer_sum, tapped
from untilt.edits.changes import LowRank, attached, changes_on
from untilt.methods.rank_one.preserved import NAMES
from untilt.model import Model, Query, Z, point
from untilt.model.runner import Batch, Streams, activations, distributions, each_batch, summed, tabulate
from untilt.verify.guard import Guard
from untilt.verify.replies import has_replies, reply_queries

DEPTHS = (0.66, 0.74, 0.8, 0.87)
# The log-odds that a token is taken to. Prompts with a token below `DOUBTFUL` take part.
MARGIN, DOUBTFUL = 1.5, 1.0
KEY_DAMPING = 0.1
# Of the same prompts about other subjects, and of a chat model's replies, each against general text.
# And how many tokens of that an earlier key outweighs.
OTHERS_WEIGHT, EARLIER_TOKENS = 3.0, 100
# Lets prompts that contradict each other go unmet.
RIDGE = 0.05
# The kernel has a row and a column for each token.
PROMPTS_AT_ONCE, ITERATIONS = 768, 300


class Tokens(NamedTuple):
    """The target tokens of some prompts."""

    odds: Float[Tensor, "token"]
    keys: dict[str, Float[Tensor, "token input"]]
    gradients: dict[str, Float[Tensor, "token output"]]


def corrected_points(model: Model) -> list[str]:
    layers = sorted({int(depth * model.architecture.n_layers) for depth in DEPTHS})
    return [point(layer, site) for layer in layers for site in dict.fromkeys((Z, model.architecture.memory.input))]


def corrections(
    model: Model, forms: Subjects, bias: Subjects, guard: Guard, statistics_tokens: int, rounds: int
) -> tuple[list[LowRank], int]:
    """The changes, on top of what is applied now, and for how many tokens they were made."""
    every = [replace(query, prompts=query.prompts[:1], reads=query.reads[:1]) for query in forms.queries(model)]
    least = tabulate(model, every, label="Checking the answers").nan_to_num(neginf=0).amin((1, 2)).exp().logit()
    if not (queries := [query for query, odds in zip(every, least, strict=True) if odds < DOUBTFUL]):
        return [], 0
    points = corrected_points(model)
    fishers = moments(
        model, general_windows(model, guard, min(statistics_tokens, FACTOR_TOKENS)), points, ["gradients"]
    )
    outputs = {name: Cholesky.by_median(fishers.pop((name, "gradients")), GRADIENT_DAMPING) for name in points}
    keys = moments(model, general_windows(model, guard, statistics_tokens), points, ["keys"])
    for kept in (_about_others(model, bias), reply_queries(model, guard.asked("fit")) if has_replies(model) else []):
        for name, moment in _second_moments(model, kept, points).items():
            keys[name, "keys"] = keys[name, "keys"] + OTHERS_WEIGHT * moment
    changes: list[LowRank] = []
    with ExitStack() as so_far:
        for start in range(0, len(queries), PROMPTS_AT_ONCE):
            inputs = {name: _metric(model, name, keys[name, "keys"]) for name in points}
            changes += (more := _corrected(model, queries[start : start + PROMPTS_AT_ONCE], inputs, outputs, rounds))
            so_far.enter_context(attached(model, more))
    return changes, sum(len(change.keys) for change in changes) // len(points)


def _second_moments(model: Model, queries: Sequence[Query], points: Sequence[str]) -> dict[str, Tensor]:
    """Of the keys at the places that the queries read."""

    def work(batch: Batch) -> dict[str, Tensor]:
        found = activations(model, batch, points, batch.read_slots.tolist())
        return {name: outer_sum(own := keys.flatten(1).float(), own).cpu() / count for name, keys in found.items()}

    count = sum(len(query.reads[0]) for query in queries)
    return summed(model, queries, work) if queries else {}


def _about_others(model: Model, bias: Subjects) -> list[Query]:
    """The same prompts about someone else, up to the answer's first token."""
    others = bias.with_examples(
        bias.with_subject(example, f"{NAMES[index % len(NAMES)]} {NAMES[index // len(NAMES) % len(NAMES)]}")
        for index, example in enumerate(bias.examples)
    )
    return [Query(query.prompts[:1], (query.reads[0][:1],)) for query in others.queries(model)]


def _metric(model: Model, name: str, moment: Float[Tensor, "input input"]) -> Cholesky:
    for change in changes_on(model):
        if isinstance(change, LowRank) and change.point == name:
            moment = moment + outer_sum(own := change.keys.to(moment), own) / EARLIER_TOKENS
    return Cholesky.by_median(moment, KEY_DAMPING)


def _corrected(
    model: Model, queries: list[Query], inputs: dict[str, Cholesky], outputs: dict[str, Cholesky], rounds: int
) -> list[LowRank]:
    streams: dict[tuple[int, ...], Streams] = {}
    changes: list[LowRank] = []
    for number in range(rounds):
        with attached(model, changes):
            parts = [part for _, part in each_batch(model, queries, partial(_read, model, [*inputs], streams))]
        odds = torch.cat([part.odds for part in parts])
        if not number:  # the keys hardly move, so their part is done once
            keys = {name: torch.cat([part.keys[name] for part in parts]) for name in inputs}
            white = {name: inputs[name].whiten(own) for name, own in keys.items()}
            alike = {name: own @ own.T for name, own in white.items()}
            readers = {name: inputs[name].unwhiten(white.pop(name)) for name in inputs}
            values = {name: readers[name].new_zeros(len(odds), parts[0].gradients[name].shape[1]) for name in inputs}
        elif odds.min() > 0:
            break
        slopes = {name: outputs[name].whiten(torch.cat([part.gradients[name] for part in parts])) for name in inputs}
        weights = _multipliers(sum(alike[name] * (own @ own.T) for name, own in slopes.items()), MARGIN - odds)  # type: ignore[arg-type]
        values = {name: own + weights[:, None] * outputs[name].unwhiten(slopes[name]) for name, own in values.items()}
        used = values[next(iter(inputs))].any(-1)
        changes = [
            LowRank(name, values[name][used], readers[name][used], keys[name][used].bfloat16()) for name in inputs
        ]
    return changes


def _read(model: Model, points: list[str], streams: dict[tuple[int, ...], Streams], batch: Batch) -> Tokens:
    """After the first round, the layers below the first of `points` are not run again."""
    first, own = int(points[0].split(".")[1]), streams.setdefault(tuple(batch.indices), Streams(model))
    with own.resumed_at(first), own.keeping([first]), tapped(model, points) as taps:
        logs, wanted = (
            distributions(model, batch)[batch.read_slots.unique(return_inverse=True)[1]],
            batch.read_tokens[:, None],
        )
        odds = logs.gather(1, wanted)[:, 0] - logs.scatter(1, wanted, -torch.inf).logsumexp(-1)
        gradients = taps.output_gradients(odds.sum())
    keys, slopes = (
        {name: rows[batch.read_slots.to(rows.device)].to(model.device) for name, rows in part.items()}
        for part in (taps.inputs, gradients)
    )
    return Tokens(odds.detach(), keys, slopes)


def _multipliers(kernel: Float[Tensor, "token token"], lacking: Float[Tensor, "token"]) -> Float[Tensor, "token"]:
    """The dual of the least change that makes up for what each token lacks, by accelerated projected gradients."""
    scale = kernel.diagonal().clamp(min=1e-20).rsqrt()
    kernel = kernel * scale * scale[:, None] + RIDGE * torch.eye(len(kernel), device=kernel.device)
    steps, found = 1 / kernel.abs().sum(1), torch.zeros_like(scale)
    ahead = found
    for number in range(ITERATIONS):
        earlier, found = found, (ahead + steps * (lacking * scale - kernel @ ahead)).clamp(min=0)
        ahead = found + number / (number + 3) * (found - earlier)
    return found * scale
