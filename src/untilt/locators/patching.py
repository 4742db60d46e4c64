"""Lines up the tokens of an example with those of its counterfactual, so that activations can cross over."""

from __future__ import annotations

from collections.abc import Sequence
from difflib import SequenceMatcher
from typing import TYPE_CHECKING, NamedTuple

from untilt.biases.language import LanguageBias
from untilt.deferred import torch
from untilt.errors import InputError
from untilt.locators.parts import Substitute
from untilt.model.model import Model
from untilt.model.packing import Batch
from untilt.model.passes import activations
from untilt.model.probes import Probe
from untilt.model.runner import make_batch
from untilt.model.text import Tokens

if TYPE_CHECKING:
    from jaxtyping import Int
    from torch import Tensor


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


def probe_pairs(model: Model, bias: LanguageBias) -> tuple[list[Probe], list[Probe]]:
    """The probes of the examples and of their counterfactuals. One that cannot be lined up is its own."""
    probes = list(bias.probes(model))
    others = [
        other if len(other.prompts) == len(probe.prompts) else probe
        for probe, other in zip(probes, bias.counterfactual(model).probes(model), strict=True)
    ]
    if all(probe.prompts == other.prompts for probe, other in zip(probes, others, strict=True)):
        raise NoCounterfactualError(
            "Patching and tracing need to know which words the bias is about. Give the examples a `subject` column."
        )
    merged = [_without_repeats(probe, other) for probe, other in zip(probes, others, strict=True)]
    return [probe for probe, _ in merged], [other for _, other in merged]


def _without_repeats(probe: Probe, other: Probe) -> list[Probe]:
    """Tracing runs each prompt on its own, so one that is there twice, in both probes, would be paid for twice."""
    both = list(zip(probe.prompts, other.prompts, strict=True))
    distinct = list(dict.fromkeys(both))
    return [
        Probe(
            prompts,
            tuple(
                tuple(read._replace(prompt=distinct.index(both[read.prompt])) for read in line) for line in one.reads
            ),
            one.where,
        )
        for one, prompts in zip((probe, other), zip(*distinct, strict=True), strict=True)
    ]


def from_donors(model: Model, batch: Batch, donors: Sequence[Probe], points: Sequence[str]) -> Substitute:
    """The donors' activations, laid out like the batch. `donors` has a probe for every example of the job."""
    given = make_batch(model, [(index, donors[index]) for index in batch.indices])
    sources = _sources(batch, given)
    found = activations(model, given, points, sources.clamp(min=0).tolist())
    return Substitute(found, sources >= 0)


def _sources(batch: Batch, given: Batch) -> Int[Tensor, "slot"]:
    sources = [-1] * batch.tokens.numel()
    for probe, slots, donor, donor_slots in zip(batch.probes, batch.slots, given.probes, given.slots, strict=True):
        for prompt, own, other, theirs in zip(probe.prompts, slots, donor.prompts, donor_slots, strict=True):
            for slot, match in zip(own, align(prompt.tokens, other.tokens), strict=True):
                if match.position >= 0:
                    sources[slot] = theirs[match.position]
    return torch.tensor(sources)
