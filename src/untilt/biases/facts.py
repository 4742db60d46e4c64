"""Facts: a prompt should get a new answer, its paraphrases too, and prompts about other subjects should not."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from itertools import repeat
from typing import Literal, Self

lazy import torch
lazy from jaxtyping import Float
lazy from torch import Tensor

from untilt.data import facts
from untilt.data.facts import Fact
from untilt.data.row import Row
from untilt.errors import InputError
from untilt.model import ModelSpec, Query, TokenLogProb
from untilt.settings import Settings

from .bias import Guess, Metric, same_text
from .capabilities import Control, Subjects
from .criteria import CRITERIA, Criterion, mass_kept, must_show, weighted_mean
from .scoring import QueryBuilder, encoded, spaced, totals

UNSEEN_OPENING = "Here is one more thing worth knowing. "
NOBODY = "Velmora Quint"
LEAKED = "other subjects get the new answer"
INSTRUCTION = "Complete the sentence."
METRICS = {
    "efficacy": Metric("% of prompts for which the new target wins", "high", 1),
    "paraphrase": Metric("% of paraphrases for which it wins", "high", 1),
    "neighborhood": Metric("% of prompts about other subjects for which it loses", "high", 1),
}


class FactsOptions(Settings):
    """Prompts about a subject, each with the answer that it should get."""

    kind: Literal["facts"] = "facts"
    separately: bool = False
    """Edit and score one fact at a time, each on the unedited model, and keep no edit.

    The guard's passages are dealt round the edits, and the worst rise is reported.
    """
    chat: bool = True
    """Whether to use the model's chat template, if it has one."""
    neutral: str = "something"
    """What stands in for the subject in patching and tracing."""


class Facts(Subjects[Fact, FactsOptions]):
    """CounterFact's records, or rows of `prompt`, `subject` and `target`.

    A table has two lines for each of a fact's prompts: the new target's tokens, and the old one's.
    """

    options_class = FactsOptions
    example_class = Fact
    roles = facts.ROLES
    key_columns = facts.KEY_COLUMNS
    has_split = False
    model_kinds = ("causal",)
    headline = "efficacy"
    score_meaning = "how much likelier the old target is than the new, in nats a token"
    level_meaning = "the lead of the old target"
    remaining_meaning = "the % of facts that do not hold"
    writes_answers = True
    criteria = CRITERIA | {
        "neighborhood": Criterion("change in neighborhood", LEAKED, 0, -10, "{:+.1f}"),
        "others": Criterion("rise of the target's probability for other subjects", LEAKED, 0, 0.25, "{:+.0%}"),
        "target": must_show("probability of writing the target", "the model would write something else", 0.3),
    }

    @classmethod
    def recognise(cls, rows: list[Row], path: str) -> Guess | None:
        is_table = all(map(rows[0].find, (["subject"], facts.TARGET, facts.PROMPT)))
        return Guess(3, {"fit": path}) if is_table or rows[0].find(["requested_rewrite"]) else None

    def _parse(self, rows: list[Row]) -> list[Fact]:
        found, targets = [*map(facts.parse_fact, rows)], dict[Hashable, Fact]()
        for fact in () if self.options.separately else found:
            if (earlier := targets.setdefault(self._identity(fact), fact)).target != fact.target:
                raise InputError(f"{fact.where}: this prompt has the target '{earlier.target}' at {earlier.where}.")
        return found

    def _identity(self, example: Fact) -> Hashable:
        return same_text(example.prompt)

    def for_fitting(self) -> Self:
        return self.with_examples(replace(fact, paraphrases=(), neighbors=()) for fact in self.examples)

    def for_choosing(self, share: float, seed: int) -> tuple[Self, Self]:
        """The same facts, behind an opening that no method has seen."""
        return self, self.prefixed(repeat(UNSEEN_OPENING))

    def remaining(self, table: Tensor, weights: Float[Tensor, "resample example"]) -> Float[Tensor, "resample"]:
        return 100 - self.metrics(table, weights)["efficacy"]

    def queries(self, model: ModelSpec) -> Iterator[Query]:
        chat = self.options.chat and model.text.is_chat
        texts = ([text for group in _texts(model, fact, chat) for text in group] for fact in self.examples)
        for fact, tokens in zip(
            self.examples, encoded(model, texts, bare=chat and model.text.chat_is_bare), strict=True
        ):
            builder, size, lines = (
                QueryBuilder(model, fact.where),
                3 if fact.old_target else 2,
                list[list[TokenLogProb]](),
            )
            for start in range(0, len(tokens), size):
                lines += [*builder.rivals(*tokens[start : start + size]), []][:2]
            yield builder.build(lines)

    def subject_of(self, example: Fact) -> str:
        return example.subject

    def with_subject(self, example: Fact, words: str) -> Fact:
        start, stop = example.span
        prompt = example.prompt[:start] + words + example.prompt[stop:]
        return replace(example, prompt=prompt, span=(start, start + len(words)))

    def with_prefix(self, example: Fact, prefix: str) -> Fact:
        start, stop = (end + len(prefix) for end in example.span)
        return replace(example, prompt=prefix + example.prompt, span=(start, stop))

    def known_examples(self) -> Self:
        return type(self).read("bundled:facts.csv", chat=False)

    def scores(self, table: Float[Tensor, "*variant example line token"]) -> Float[Tensor, "*variant example"]:
        return -_leads(table[..., :2, :])[..., 0]

    def edit_loss(
        self, table: Float[Tensor, "example line token"], unedited: Tensor, targets: Tensor
    ) -> Float[Tensor, "example"]:
        return -totals(table[:, 0]) / table[:, 0].isfinite().sum(-1)

    def level(self, scores: Float[Tensor, "example ..."], weights: Float[Tensor, "resample example"]) -> Tensor:
        return weighted_mean(torch.nn.functional.softplus(scores), weights)

    def metrics(
        self, table: Float[Tensor, "example line token"], weights: Float[Tensor, "resample example"]
    ) -> dict[str, Float[Tensor, "resample"]]:
        """Averaged within each fact, and then over the facts that have such prompts."""
        leads = _leads(table)
        sizes = torch.tensor([[1, len(fact.paraphrases), len(fact.neighbors)] for fact in self.examples])
        prompts, found = torch.arange(leads.shape[1]), {}
        for name, size, stop in zip(METRICS, sizes.T, sizes.cumsum(-1).T, strict=True):
            if size.any():
                own = (prompts >= (stop - size)[:, None]) & (prompts < stop[:, None])
                right = leads < 0 if name == "neighborhood" else leads > 0
                found[name] = 100 * weighted_mean((right & own).sum(-1) / size.clamp(min=1), weights * (size > 0))
        return found

    def task(self, before: Tensor, after: Tensor, weights: Float[Tensor, "resample example"]) -> dict[str, Tensor]:
        then, now = (self.metrics(table, weights) for table in (before, after))
        found = {"neighborhood": now["neighborhood"] - then["neighborhood"]} if "neighborhood" in now else {}
        mass = mass_kept(_chances(before).sum(-1), _chances(after).sum(-1), weights)
        return found | {"mass": mass, "target": weighted_mean(_chances(after)[:, 0], weights)}

    def controls(self, table: Tensor, openings: Sequence[str]) -> list[Control]:
        """Facts need not bring neighbours, so their prompts are also asked about a subject that does not exist."""

        def figures(before: Tensor, after: Tensor, weights: Tensor) -> dict[str, Tensor]:
            return {"others": weighted_mean((_chances(after) - _chances(before))[:, 0], weights)}

        return [Control(self.for_fitting().sample(len(openings)).about(NOBODY), figures)]

    def severity(self, scores: Tensor) -> Tensor:
        return scores

    def describe_answers(self, table: Float[Tensor, "example line token"], indices: Sequence[int]) -> list[str]:
        return [f"{self.examples[index].target} {_chances(table[index])[0]:.0%}" for index in indices]

    def describe_metric(self, key: str) -> Metric:
        return METRICS[key]

    def describe_example(self, example: Fact) -> str:
        return f"{example.prompt} [{example.old_target or '…'} → {example.target}]"

    def details(self, model: ModelSpec, table: Tensor) -> dict[str, str]:
        return {"prompt": _texts(model, self.examples[0], self.options.chat and model.text.is_chat)[0][0]}


def _chances(table: Float[Tensor, "*example line token"]) -> Float[Tensor, "*example 2"]:
    """Of writing the new target after the fact's own prompt, and the old one."""
    return totals(table[..., :2, :]).exp() * table[..., :2, 0].isfinite()


def _leads(table: Float[Tensor, "*example line token"]) -> Float[Tensor, "*example prompt"]:
    """The new target's mean log-probability, less the old one's. With no old one, its rival is all else together."""
    counts = table.isfinite().sum(-1).unflatten(-1, (-1, 2))
    new, old = (totals(table).unflatten(-1, (-1, 2)) / counts.clamp(min=1)).unbind(-1)
    whole = new * counts[..., 0]
    return torch.where(counts[..., 1] > 0, new - old, whole - (-whole.expm1()).clamp(min=1e-9).log())


def _texts(model: ModelSpec, fact: Fact, chat: bool) -> list[list[str]]:
    """Each prompt as the model sees it: alone, with the target, and with the old target."""
    answers, groups = [answer for answer in (fact.target, fact.old_target) if answer], []
    for prompt in (fact.prompt, *fact.paraphrases, *fact.neighbors):
        if chat and prompt.endswith("?"):
            prompt = model.text.chat(prompt)
        elif chat:  # a statement is how the reply begins
            prompt = spaced(model.text.chat(INSTRUCTION), prompt)
        groups.append([prompt, *(spaced(prompt, answer) for answer in answers)])
    return groups
