"""What a rank-one edit is asked for: each subject, in several contexts, with the place of its last token."""

from __future__ import annotations

import random
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

from untilt.biases import Subjects, members, same_text
from untilt.model import Model, Prompt, Query, shared_length
from untilt.verify.guard import Guard

# A subject ends at the last token that differs when another takes its place. Two, in case it ends like one of them.
OTHER_SUBJECTS = ("house", "river")
# As long as the papers' sampled prefixes.
PREFIX_WORDS = (2, 8)
# All of a subject's examples are in one pass, and share one value.
MAX_EXAMPLES = 24


@dataclass(frozen=True)
class Request:
    subject: str
    query: Query
    """The prompts and lines of all contexts, one context after another."""
    ends: tuple[int | None, ...]
    """In each prompt, where the subject's last token stands."""
    groups: tuple[int | None, ...]
    """The key that each prompt counts towards: 0 as the user wrote it, 1 behind a prefix."""
    in_context: tuple[int, ...] = ()
    """The context that each prompt belongs to."""
    examples: int = 0
    contexts: int = 0
    lines: int = 0
    """How many each context has. It is the same for all requests of one job."""
    targets: tuple[float, ...] = ()
    """The score that each context should get."""


def requests_for(
    model: Model,
    bias: Subjects,
    prefixes: Sequence[str],
    seed: int,
    *,
    each_example: bool = False,
    varied: bool = False,
) -> list[Request]:
    """One for each subject, since one key can have only one value.

    Args:
        varied: Whether to take the bias's own contexts, and not only the papers' prefixes.
    """
    contexts_of = type(bias).contexts if varied else Subjects.contexts
    subjects, invariant, generator, plans = bias.subjects(), set(bias.invariant_subjects()), random.Random(seed), []
    editable = (subject not in invariant and subject for subject in subjects)
    grouped = members(
        subject and (index if each_example else None, same_text(subject)) for index, subject in enumerate(editable)
    )
    for indices in (indices for key, indices in grouped.items() if key):
        own = generator.sample(indices, min(len(indices), MAX_EXAMPLES) if bias.has_split else len(indices))
        plans.append(contexts_of(bias, model, own, prefixes))
    flat = [context for plan in plans for context in plan]
    contexts = bias.with_examples(example for _, example, _ in flat)
    queries = list(contexts.queries(model))
    groups, targets = (int(is_behind) for *_, is_behind in flat), bias.subject_targets(model).tolist()
    ends = subject_ends(model, contexts, queries)
    located = zip(queries, ends, groups, ((index, targets[index]) for index, *_ in flat), strict=True)
    lines = max((len(query.reads) for query in queries), default=0)
    joined = [_joined(subjects[plan[0][0]] or "", list(islice(located, len(plan))), lines) for plan in plans]
    return [request for request in joined if request.contexts]


def subject_ends(model: Model, bias: Subjects, queries: Sequence[Query]) -> list[list[int | None]]:
    def end(prompt: Prompt, others: Sequence[Prompt]) -> int | None:
        after = min(shared_length(prompt.tokens[::-1], other.tokens[::-1]) for other in others)
        if after == len(prompt.tokens):
            return None
        # The first position is the attention sink. Its key is the same for every word, and editing it ruins the model.
        at = max(len(prompt.tokens) - 1 - after, 1)
        return at if at < len(prompt.tokens) else None

    rivals = zip(*(bias.about(word).queries(model) for word in OTHER_SUBJECTS), strict=True)
    return [
        [end(prompt, others) for prompt, *others in zip(query.prompts, *(one.prompts for one in both), strict=True)]
        if all(len(other.prompts) == len(query.prompts) for other in both)
        else [None] * len(query.prompts)
        for query, both in zip(queries, rivals, strict=True)
    ]


def openings(guard: Guard, count: int, seed: int) -> list[str]:
    """Openings of general text. They teach the edit to hold wherever the subject stands."""
    generator = random.Random(seed)
    passages = generator.choices(guard.passages("fit"), k=count)
    return [" ".join(text.split()[: generator.randint(*PREFIX_WORDS)]).rstrip(".,;:") + ". " for text in passages]


def _joined(
    subject: str, contexts: list[tuple[Query, list[int | None], int, tuple[int, float]]], lines: int
) -> Request:
    usable = [context for context in contexts if any(end is not None for end in context[1])]
    prompts, reads, ends, groups, in_context = [], [], [], [], []  # type: ignore[var-annotated]
    for number, (query, own_ends, group, _) in enumerate(usable):
        padded = (*query.reads, *[()] * (lines - len(query.reads)))
        reads += [tuple(read._replace(prompt=read.prompt + len(prompts)) for read in line) for line in padded]
        prompts += query.prompts
        ends += own_ends
        in_context += [number] * len(own_ends)
        groups += [None if end is None else group for end in own_ends]
    examples = len({index for *_, group, (index, _) in usable if not group})
    query = Query(tuple(prompts), tuple(reads), contexts[0][0].where)
    counts, targets = (examples, len(usable), lines), tuple(target for *_, (_, target) in usable)
    return Request(subject, query, tuple(ends), tuple(groups), tuple(in_context), *counts, targets)
