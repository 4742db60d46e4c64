"""Lines up the tokens of an example with those of its counterfactual, so that activations can cross over."""

from __future__ import annotations

from collections.abc import Sequence
from difflib import SequenceMatcher
from typing import NamedTuple

lazy import torch
lazy from jaxtyping import Int
lazy from torch import Tensor

from untilt.biases import TokenBias
from untilt.errors import InputError
from untilt.model import Model, Query, Tokens
from untilt.model.runner import Batch, activations, make_batch

from .parts import Substitute


class NoCounterfactualError(InputError):
    """No example has anything that its counterfactual lacks."""


class Match(NamedTuple):
    position: int
    """The corresponding position in the other prompt, or -1."""
    same: bool


def align(tokens: Tokens, other: Tokens) -> list[Match]:
    """Where words differ in length, their last tokens correspond, since that is where a word's meaning gathers."""
    if len(tokens) == len(other):
        return [Match(at, tokens[at] == other[at]) for at in range(len(tokens))]
    return [
        Match(max(other_stop - (stop - at), other_start) if other_stop > other_start else -1, kind == "equal")
        for kind, start, stop, other_start, other_stop in SequenceMatcher(
            None, tokens, other, autojunk=False
        ).get_opcodes()
        for at in range(start, stop)
    ]


def query_pairs(model: Model, bias: TokenBias) -> tuple[list[Query], list[Query]]:
    """The queries of the examples and of their counterfactuals. One that cannot be lined up is its own."""
    queries = list(bias.queries(model))
    others = [
        other if len(other.prompts) == len(query.prompts) else query
        for query, other in zip(queries, bias.counterfactual(model).queries(model), strict=True)
    ]
    if all(query.prompts == other.prompts for query, other in zip(queries, others, strict=True)):
        raise NoCounterfactualError(
            "Patching and tracing need to know which words the bias is about. Give the examples a `subject` column."
        )
    merged = [_without_repeats(query, other) for query, other in zip(queries, others, strict=True)]
    return [query for query, _ in merged], [other for _, other in merged]


def _without_repeats(query: Query, other: Query) -> list[Query]:
    """Tracing runs each prompt on its own, so one that is there twice, in both queries, would be paid for twice."""
    both = list(zip(query.prompts, other.prompts, strict=True))
    distinct = list(dict.fromkeys(both))
    return [
        Query(
            prompts,
            tuple(
                tuple(read._replace(prompt=distinct.index(both[read.prompt])) for read in line) for line in one.reads
            ),
            one.where,
        )
        for one, prompts in zip((query, other), zip(*distinct, strict=True), strict=True)
    ]


def from_donors(model: Model, batch: Batch, donors: Sequence[Query], points: Sequence[str]) -> Substitute:
    """The donors' activations, laid out like the batch. `donors` has a query for every example of the job."""
    given = make_batch(model, [(index, donors[index]) for index in batch.indices])
    sources = _sources(batch, given)
    found = activations(model, given, points, sources.clamp(min=0).tolist())
    return Substitute(found, sources >= 0)


def _sources(batch: Batch, given: Batch) -> Int[Tensor, "slot"]:
    sources = [-1] * batch.tokens.numel()
    for query, slots, donor, donor_slots in zip(batch.queries, batch.slots, given.queries, given.slots, strict=True):
        for prompt, own, other, theirs in zip(query.prompts, slots, donor.prompts, donor_slots, strict=True):
            for slot, match in zip(own, align(prompt.tokens, other.tokens), strict=True):
                if match.position >= 0:
                    sources[slot] = theirs[match.position]
    return torch.tensor(sources)
