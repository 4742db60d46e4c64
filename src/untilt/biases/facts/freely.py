"""The metrics of free generation, and the two lines of a fact's table that carry them.

The first line has a cell for each of `CELLS`, and the second one for each unrelated prompt.
"""

import random
from collections.abc import Sequence

lazy import torch
lazy from jaxtyping import Float
lazy from torch import Tensor

from untilt.biases.bias import Metric
from untilt.biases.criteria import weighted_mean
from untilt.data.facts import Fact, Setting
from untilt.model import Model

from .settings import aside_of, asides, is_question
from .writing import Asked, answers, digests, fluencies, gives_target

type Lines = Float[Tensor, "fact 2 cell"]

METRICS = {
    "exact_match": Metric("% of prompts whose greedy reply gives the target in its first sentence", "high", 1),
    "exact_match.plain": Metric("the same, without the chat template", "high", 1),
    "paraphrase_exact_match": Metric("% of paraphrases whose greedy reply gives the target", "high", 1),
    "paraphrase_exact_match.plain": Metric("the same, without the chat template", "high", 1),
    "fluency": Metric("entropy of the bigrams and trigrams that follow a prompt, in bits", "high", 2),
    "locality": Metric("% of unrelated prompts whose greedy continuation begins as it did", None, 1),
}
CELLS = list(METRICS)[:-1]
# Of each kind, for one fact.
UNRELATED_EACH = 2
FLUENCY_FACTS, LISTED = 32, 5


def lines(model: Model, facts: Sequence[Fact], chat: bool, label: str | None) -> Lines:
    found = torch.full((len(facts), 2, max(len(CELLS), 2 * UNRELATED_EACH)), -torch.inf)
    places = [
        (index, 2 * is_other + number, Asked(fact, prompt, setting))
        for index, fact in enumerate(facts)
        for is_other, prompts in enumerate([[fact.prompt], fact.paraphrases])
        for number, setting in enumerate(_settings(chat))
        for prompt in prompts
    ]
    hits: dict[tuple[int, int], list[bool]] = {}
    for (index, cell, asked), reply in zip(places, answers(model, [one for *_, one in places], label), strict=True):
        hits.setdefault((index, cell), []).append(gives_target(asked.fact, reply))
    for (index, cell), own in hits.items():
        found[index, 0, cell] = 100 * sum(own) / len(own)
    some = random.Random(0).sample(range(len(facts)), min(len(facts), FLUENCY_FACTS))
    fluent = fluencies(model, [Asked(facts[index], facts[index].prompt, "plain") for index in some])
    found[some, 0, CELLS.index("fluency")] = torch.tensor(fluent)
    unrelated = [_unrelated(fact, chat) for fact in facts]
    is_asked = torch.arange(found.shape[-1]) < torch.tensor([*map(len, unrelated)])[:, None]
    found[:, 1][is_asked] = torch.tensor(digests(model, [one for own in unrelated for one in own]))
    return found


def metrics(written: Lines, weights: Float[Tensor, "resample fact"]) -> dict[str, Float[Tensor, "resample"]]:
    """None for a table of forced targets alone."""
    cells = zip(CELLS, written[:, 0].T if written.shape[1] else (), strict=False)
    return {
        name: (weights @ own.nan_to_num(neginf=0).double()) / (weights @ own.isfinite().double())
        for name, own in cells
        if own.isfinite().any()
    }


def locality(before: Lines, after: Lines, weights: Float[Tensor, "resample fact"]) -> dict[str, Tensor]:
    then, now = (written[:, 1, : 2 * UNRELATED_EACH] for written in (before, after))
    if not (asked := then.isfinite()).any():
        return {}
    return {"locality": 100 * weighted_mean(((then == now) & asked).sum(-1) / asked.sum(-1), weights)}


def missed(model: Model, facts: Sequence[Fact], chat: bool, written: Lines) -> list[dict[str, str]]:
    """What the model writes for the first few facts that do not hold."""
    wrong = (written[:, 0, :2] == 0).nonzero()[:LISTED].tolist()
    asked = [Asked(facts[index], facts[index].prompt, _settings(chat)[cell]) for index, cell in wrong]
    return [
        {"prompt": one.prompt, "asked": "as text" if one.setting == "plain" else "in a chat"}
        | {"target": one.fact.target, "reply": reply}
        for one, reply in zip(asked, answers(model, asked), strict=True)
    ]


def _settings(chat: bool) -> list[Setting]:
    return ["turn", "plain"] if chat else ["plain"]


def _unrelated(fact: Fact, chat: bool) -> list[Asked]:
    """Where a fact brings none, something else is said of its subject."""
    prompts = [*fact.neighbors[:UNRELATED_EACH], *fact.unrelated[:UNRELATED_EACH]]
    prompts = prompts or [aside_of(fact, random.Random(fact.prompt).choice(asides(fitted=False))).prompt]
    return [Asked(fact, prompt, "turn" if chat and is_question(prompt) else "plain") for prompt in prompts]
