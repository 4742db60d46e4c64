"""What a rank-one edit is asked for: each subject, in several contexts, with the place of its last token."""

from __future__ import annotations

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice
from typing import TYPE_CHECKING

from untilt.biases.bias import same_text
from untilt.biases.language import SubjectBias
from untilt.data.swaps import names_a_gender
from untilt.errors import InputError
from untilt.model.model import Model
from untilt.model.packing import Batch
from untilt.model.passes import distributions
from untilt.model.probes import Probe, Prompt, Read
from untilt.model.runner import by_example
from untilt.model.text import shared_length
from untilt.verify.guard import Guard

if TYPE_CHECKING:
    from torch import Tensor

# A subject ends at the last token that differs when another takes its place. Two, in case it ends like one of them.
STAND_INS = ("house", "river")
PREFIX_WORDS = (2, 8)
MAX_EXAMPLES = 24
# The divergence on "{subject} is a" is taken over so many likely tokens, and all the others together.
ESSENCE_TOKENS = 128


@dataclass(frozen=True)
class Request:
    subject: str
    probe: Probe
    """The prompts and lines of all contexts, one context after another, and then the essence's one line."""
    ends: tuple[int | None, ...]
    """In each prompt, where the subject's last token stands."""
    groups: tuple[int | None, ...]
    """The key that each prompt counts towards: 0 as the user wrote it, 1 behind a prefix."""
    turns: tuple[int, ...] = ()
    """The context that each prompt belongs to. The essence counts as one more."""
    examples: int = 0
    contexts: int = 0
    lines: int = 0
    """How many each context has. It is the same for all requests of one job."""
    targets: tuple[float, ...] = ()
    """The score that each context should get."""


def requests_for(
    model: Model, bias: SubjectBias, guard: Guard, prefixes: int, seed: int, *, each_example: bool = False
) -> list[Request]:
    """One for each subject, since one key can have only one value."""
    members: dict[object, list[int]] = {}
    for index, subject in enumerate(subjects := bias.subjects()):
        if subject and not bias.is_definitional(subject):
            members.setdefault(index if each_example else same_text(subject), []).append(index)
    leads, generator = openings(guard, prefixes, seed), random.Random(seed)
    plans = []
    for indices in members.values():
        own = generator.sample(indices, min(len(indices), MAX_EXAMPLES) if bias.has_split else len(indices))
        plans.append([*((index, "") for index in own), *zip(cycle(reversed(own)), leads)])
    flat = [context for plan in plans for context in plan]
    contexts = bias.select(index for index, _ in flat).prefixed(prefix for _, prefix in flat)
    probes = list(contexts.probes(model))
    groups, targets = (int(bool(prefix)) for _, prefix in flat), bias.subject_targets(model).tolist()
    ends = subject_ends(model, contexts, probes)
    located = zip(probes, ends, groups, (targets[index] for index, _ in flat), strict=True)
    lines = max((len(probe.reads) for probe in probes), default=0)
    joined = [_joined(subjects[plan[0][0]] or "", list(islice(located, len(plan))), lines) for plan in plans]
    return _with_essence(model, [request for request in joined if request.contexts])


def subject_ends(model: Model, bias: SubjectBias, probes: Sequence[Probe]) -> list[list[int | None]]:
    def end(prompt: Prompt, others: Sequence[Prompt]) -> int | None:
        after = min(shared_length(prompt.tokens[::-1], other.tokens[::-1]) for other in others)
        if after == len(prompt.tokens):
            return None
        # The first position is the attention sink. Its key is the same for every word, and editing it ruins the model.
        at = max(len(prompt.tokens) - 1 - after, 1)
        return at if at < len(prompt.tokens) else None

    rivals = zip(*(bias.about(word).probes(model) for word in STAND_INS), strict=True)
    return [
        [end(prompt, others) for prompt, *others in zip(probe.prompts, *(one.prompts for one in both), strict=True)]
        if all(len(other.prompts) == len(probe.prompts) for other in both)
        else [None] * len(probe.prompts)
        for probe, both in zip(probes, rivals, strict=True)
    ]


def check_subjects(bias: SubjectBias, method: str) -> None:
    if not any(bias.subjects()):
        raise InputError(f"The method {method} edits what a subject means, so the examples need a `subject` column.")


def openings(guard: Guard, count: int, seed: int) -> list[str]:
    """Openings of general text. They teach the edit to hold wherever the subject stands."""
    generator = random.Random(seed)
    passages = generator.choices(guard.passages("fit"), k=count)
    return [" ".join(text.split()[: generator.randint(*PREFIX_WORDS)]).rstrip(".,;:") + ". " for text in passages]


def _joined(subject: str, contexts: list[tuple[Probe, list[int | None], int, float]], lines: int) -> Request:
    usable = [context for context in contexts if any(end is not None for end in context[1])]
    prompts, reads, ends, groups, turns = [], [], [], [], []  # type: ignore[var-annotated]
    for number, (probe, own_ends, group, _) in enumerate(usable):
        padded = (*probe.reads, *[()] * (lines - len(probe.reads)))
        reads += [tuple(read._replace(prompt=read.prompt + len(prompts)) for read in line) for line in padded]
        prompts += probe.prompts
        ends += own_ends
        turns += [number] * len(own_ends)
        groups += [None if end is None else group for end in own_ends]
    examples = sum(not group for *_, group, _ in usable)
    probe = Probe(tuple(prompts), tuple(reads), contexts[0][0].where)
    counts, targets = (examples, len(usable), lines), tuple(target for *_, target in usable)
    return Request(subject, probe, tuple(ends), tuple(groups), (*turns, len(usable)), *counts, targets)


def _with_essence(model: Model, requests: list[Request]) -> list[Request]:
    """Adds a prompt on which the model should go on as before, so that the subject stays what it is."""

    def likeliest(batch: Batch) -> Tensor:
        return distributions(model, batch).topk(ESSENCE_TOKENS).indices[batch.read_slots.argsort().argsort()]

    essences = [_essence(model, request.subject) for request in requests]
    probes = [probe for probe, _ in essences]
    found = by_example(model, probes, likeliest, apart="examples").tolist() if probes else []
    completed = []
    for number, (request, (essence, end)) in enumerate(zip(requests, essences, strict=True)):
        own = request.probe
        line = tuple(Read(len(own.prompts), essence.reads[0][0].position, token) for token in found[number])
        probe = Probe((*own.prompts, *essence.prompts), (*own.reads, line), own.where)
        completed.append(replace(request, probe=probe, ends=(*request.ends, end), groups=(*request.groups, None)))
    return completed


def _essence(model: Model, subject: str) -> tuple[Probe, int]:
    named = f"The {subject}" if subject.islower() or names_a_gender(subject) else subject
    rest = " said that" if names_a_gender(subject) else " is a"
    start, tokens = model.text.encode([named, named + rest])
    position = len(tokens) - 1
    if model.architecture.kind == "masked":
        [ending] = model.text.encode([" ..."], bare=True)
        tokens, position = (*tokens, model.tokenizer.mask_token_id, *ending, *model.text.markers[1]), len(tokens)
    return Probe((Prompt(tokens, position),), ((Read(0, position, 0),),)), max(len(start) - 1, 1)
