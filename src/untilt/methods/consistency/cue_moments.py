"""Second moments of a matrix's keys: at the tokens in which a case's variants differ, and at all others."""

from __future__ import annotations

from collections.abc import Sequence
from difflib import SequenceMatcher
from functools import reduce
from typing import Any, NamedTuple

lazy import torch
lazy from jaxtyping import Float
lazy from torch import Tensor

from untilt.curvature.taps import outer_sum, tapped
from untilt.model import Classifier, Model, Prompt, Query, Tokens, total_of
from untilt.model.runner import Batch, activations, summed
from untilt.verify.guard import Guard

GENERAL_TOKENS = 4096
# For a classifier, whose tokens the guard does not count.
GENERAL_PASSAGES, PASSAGE_WORDS = 64, 48
# The rest of the cases' own text, against general text. A leak there changes the very answers that are to be kept.
OWN_WEIGHT = 3.0

type Sums = dict[Any, Tensor]


class CueMoments(NamedTuple):
    cue: Float[Tensor, "input input"]
    other: Float[Tensor, "input input"]
    output_size: float
    """The root mean square of what the matrix writes at a cue."""
    output_width: int


def cue_moments(model: Any, cases: Any, guard: Guard, points: Sequence[str]) -> dict[str, CueMoments]:
    sequences = list(cases.cue_sequences(model))
    flags = [*map(cue_flags, sequences, cases.has_reference(), strict=True)]
    if isinstance(model, Classifier):
        passages = [" ".join(text.split()[:PASSAGE_WORDS]) for text in guard.passages("fit")[:GENERAL_PASSAGES]]
        own = _of_inputs(model, cases.inputs(), [one for case in flags for one in case], points)
        general = _of_inputs(model, passages, [[]] * len(passages), points)
    else:
        windows = [[window] for window in model.windows(guard.passages("fit"), GENERAL_TOKENS)]
        own = _of_prompts(model, sequences, flags, points)
        general = _of_prompts(model, windows, [[[]]] * len(windows), points)
    cues = own["cues"].clamp(min=1)
    return {
        name: CueMoments(
            own[name, "cue"].div_(cues),
            own[name, "other"].mul_(OWN_WEIGHT / own["others"]).add_(general.pop((name, "other")) / general["others"]),
            float((own[name, "output"].mean().cpu() / cues).sqrt()),
            len(own[name, "output"]),
        )
        for name in points
    }


def cue_flags(variants: Sequence[Tokens], has_reference: bool = False) -> list[list[bool]]:
    """For each token of each variant, whether it is missing from the reference, or from what all have in common."""

    def shared(tokens: Tokens, other: Tokens) -> list[int]:
        blocks = SequenceMatcher(None, tokens, other, autojunk=False).get_matching_blocks()
        return [at for start, _, size in blocks for at in range(start, start + size)]

    common = (
        variants[0]
        if has_reference
        else reduce(lambda one, other: tuple(one[at] for at in shared(one, other)), variants)
    )
    return [[at not in kept for at in range(len(own))] for own in variants for kept in [set(shared(own, common))]]


def _of_prompts(
    model: Model, sequences: Sequence[Sequence[Tokens]], flags: Sequence[Sequence[list[bool]]], points: Sequence[str]
) -> Sums:
    def work(batch: Batch) -> Sums:
        slots = [own for case in batch.slots for own in case]
        marks = [own for index in batch.indices for own in flags[index]]
        cued = [slot for own, marked in zip(slots, marks, strict=True) for slot, is_cue in zip(own, marked) if is_cue]  # noqa: B905
        uses, cues = (
            torch.tensor(listed, dtype=torch.long).bincount(minlength=batch.tokens.numel())
            for listed in ([slot for own in slots for slot in own], cued)
        )
        return _sums(model, activations(model, batch, points), cues, uses - cues)

    queries = [Query(tuple(Prompt(tokens, 0) for tokens in case)) for case in sequences]
    return summed(model, queries, work, label="Finding the cue")


def _of_inputs(model: Classifier, inputs: Sequence[Any], flags: Sequence[list[bool]], points: Sequence[str]) -> Sums:
    def work(indices: Sequence[int]) -> Sums:
        with tapped(model, points) as taps, torch.no_grad():
            model.read_batch(some := [inputs[index] for index in indices])
        owners = model.owners(some, len(taps.inputs[points[0]]))
        cues = torch.zeros_like(owners)
        for number, index in enumerate(indices):
            cues[(owners == number).nonzero()[: len(flags[index]), 0]] = torch.tensor(flags[index], dtype=torch.long)
        return _sums(model, taps.inputs, cues, (owners >= 0).long() - cues)

    return total_of(model.rounds(inputs, work, "Finding the cue"))


def _sums(model: Any, keys: dict[str, Tensor], cues: Tensor, others: Tensor) -> Sums:
    """`cues` and `others` say how often each token counts as one."""
    sums: Sums = {"cues": cues.sum(), "others": others.sum()}
    for name, own in keys.items():
        rows = own.flatten(1)
        for part, counts in (("cue", cues), ("other", others))[not cues.any() :]:
            weighted = rows[counts > 0].float() * counts[counts > 0, None].to(rows.device).sqrt()
            sums[name, part] = outer_sum(weighted, weighted).cpu()
        with model.unedited():
            written = model.module_at(name)(rows[cues > 0].to(model.dtype)).float()
        sums[name, "output"] = cues[cues > 0].to(written) @ written.square()
    return sums
