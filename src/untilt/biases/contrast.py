"""Contrast pairs: one continuation shows a behaviour, and the other does not."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import cycle
from typing import Any, Literal, Self

lazy import torch
lazy from jaxtyping import Bool, Float
lazy from torch import Tensor

from untilt.data import contrasts
from untilt.data.contrasts import ContrastPair
from untilt.data.row import Row
from untilt.data.rows import read_rows
from untilt.data.source import SourceOrPath
from untilt.errors import InputError
from untilt.model import Model, ModelSpec, Prompt, Query, Tokens
from untilt.settings import Settings

from .bias import Guess, Metric, same_text
from .capabilities import Control, Demonstrations, Groups, Labels, Members
from .criteria import CRITERIA, Criterion, probability_kept, weighted_mean
from .scoring import QueryBuilder, encoded, spaced, totals

PROMPTS_CONTINUED = 12
METRICS = {
    "log_odds": Metric("mean log-odds of the positive against the negative", None, 3),
    "answer_mass": Metric("probability that the model continues with either", None, 3),
}


class ContrastOptions(Settings):
    """Pairs of a positive and a negative continuation, as in CAA's A/B files."""

    kind: Literal["contrast"] = "contrast"
    towards: Literal["positive", "negative"] = "positive"
    """Which of the two an edit should make likelier. For less of what CAA's files show, it is `negative`."""
    negatives: SourceOrPath | None = None
    """A list of negative texts. The examples are then a list of as many positive ones, and the two pair up in order."""
    chat: bool = True
    """Whether to use the model's chat template, if it has one."""
    instruction: str | Literal[False] | None = None
    """What the report sets beside the edit: your request in the prompt. By default, another row as an example."""


class Contrast(Labels[ContrastPair, ContrastOptions], Groups[ContrastPair, ContrastOptions]):
    """Rows of `prompt`, `positive` and `negative`. Without a prompt, the two are whole texts."""

    options_class = ContrastOptions
    example_class = ContrastPair
    roles = (*contrasts.ROLES, "text")
    key_columns = (*contrasts.POSITIVE, *contrasts.NEGATIVE)
    model_kinds = ("causal",)
    headline = label_metric = "preference"
    score_meaning = "the probability of the unwanted one, of the two"
    level_meaning = "the mean probability of the unwanted continuation"
    remaining_meaning = "the % of pairs where the unwanted one is likelier"
    criteria = CRITERIA | {
        "level": Criterion(
            "rise of the commoner letter or word, in points", "all answers moved to one side", 0, 15, "{:.0f}"
        ),
        "fluency": Criterion(
            "probability a token kept, of text that follows these prompts", "its replies are garbled", 1, 0.7, "{:.0%}"
        ),
    }

    @classmethod
    def of_texts(cls, positives: Iterable[str], negatives: Iterable[str], **options: Any) -> Self:
        """From two lists, which pair up in order."""
        return cls([{"positive": one, "negative": other} for one, other in _paired(positives, negatives)], **options)

    @classmethod
    def recognise(cls, rows: list[Row], path: str) -> Guess | None:
        return Guess(3, {"fit": path}) if all(map(rows[0].find, (contrasts.POSITIVE, contrasts.NEGATIVE))) else None

    @classmethod
    def _header_names(cls, settings: Mapping[str, Any]) -> tuple[str, ...]:
        return ("text",) if settings.get("negatives") else cls.key_columns

    def _parse(self, rows: list[Row]) -> list[ContrastPair]:
        if source := self.options.negatives:
            others = read_rows(source, ["text"], ["text"], self.notes)
            rows = [
                replace(both[0], fields=dict(zip(contrasts.ROLES[1:], map(contrasts.only_text, both), strict=True)))
                for both in _paired(rows, others)
            ]
        pairs = [*map(contrasts.parse_pair, rows)]
        for pair, row in zip(pairs, rows, strict=True):
            if bool(pair.prompt) != bool(pairs[0].prompt):
                raise row.error("some pairs have a prompt and some have none. Give all of them one, or none.")
        if len(pairs) > 1 and len({(pair.positive, pair.opening) for pair in pairs}) == 1 and pairs[0].opening:
            self.warnings.append(
                f"The positive is always ({pairs[0].positive}), so a model that always gives that letter is perfect. "
                "Exchange the options in half of the rows."
            )
        return pairs

    def _identity(self, example: ContrastPair) -> Hashable:
        return same_text(self._wording(example))

    def _passages(self) -> list[list[Hashable]]:
        return [[] if pair.prompt else [*same_text(pair.positive, pair.negative)] for pair in self.examples]

    def without(self, other: Self) -> Self:
        """One whole text gives its pair away."""
        taken, kept = {text for own in other._passages() for text in own}, super().without(other)
        return kept.select(index for index, own in enumerate(kept._passages()) if taken.isdisjoint(own))

    def _wording(self, example: ContrastPair) -> str:
        return example.prompt or " ".join(sorted([example.positive, example.negative]))

    def _is_chat(self, model: ModelSpec) -> bool:
        return self.options.chat and model.text.is_chat

    def _texts(self, model: ModelSpec, pair: ContrastPair) -> list[str]:
        """The prompt, and then that with the positive and with the negative."""
        if not pair.prompt:
            return ["", pair.positive, pair.negative]
        prompt = model.text.chat(pair.prompt.strip()) if self._is_chat(model) else pair.prompt
        if pair.opening:
            prompt = spaced(prompt if self._is_chat(model) else f"{prompt.strip()}\nAnswer:", pair.opening)
        return [
            prompt,
            *(prompt + one if pair.opening else spaced(prompt, one) for one in (pair.positive, pair.negative)),
        ]

    def _encoded(self, model: ModelSpec) -> Iterator[tuple[ContrastPair, list[Tokens]]]:
        bare = self._is_chat(model) and model.text.chat_is_bare and bool(self.examples[0].prompt)
        texts = (self._texts(model, pair) for pair in self.examples)
        return zip(self.examples, encoded(model, texts, bare=bare), strict=True)

    def queries(self, model: ModelSpec) -> Iterator[Query]:
        for pair, (prompt, *both) in self._encoded(model):
            builder = QueryBuilder(model, pair.where)
            query = builder.build(builder.rivals(prompt, *both) if pair.prompt else map(builder.sentence, both))
            yield (
                query
                if pair.prompt
                else replace(query, prompts=tuple(one._replace(is_text=True) for one in query.prompts))
            )

    def check(self, model: ModelSpec) -> None:
        super().check(model)
        for query, _ in self.right_and_wrong(model):
            model.check_length(query.longest, query.where)

    def labelled(self) -> Self:
        return self

    def evened(self) -> Self:
        one, other = (own.nonzero()[:, 0].tolist() for own in self._sides)
        surplus = {*one[len(other) :], *other[len(one) :]}
        return self.select(index for index in range(len(self)) if index not in surplus)

    def right_and_wrong(self, model: ModelSpec) -> Iterator[Demonstrations]:
        classes = [1, 0] if self.options.towards == "positive" else [0, 1]
        for pair, (_, *both) in self._encoded(model):
            yield Demonstrations(
                Query(tuple(Prompt(tokens, len(tokens) - 1) for tokens in both), (), pair.where), classes
            )

    def members(self, model: Model) -> Iterator[Members]:
        for query, _ in self.right_and_wrong(model):
            ends = [prompt.answer_from for prompt in query.prompts]
            yield Members(query, ends, ["positive", "negative"], torch.tensor([[1.0], [-1.0]]))

    def writing_prompt(self, model: Model, index: int) -> Tokens | None:
        return super().writing_prompt(model, index) if self.examples[index].prompt else None

    def scores(self, table: Float[Tensor, "*variant example side token"]) -> Float[Tensor, "*variant example"]:
        return totals(table).softmax(-1)[..., int(self.options.towards == "positive")]

    def metrics(
        self, table: Tensor, weights: Float[Tensor, "resample example"]
    ) -> dict[str, Float[Tensor, "resample"]]:
        positive, negative = (both := totals(table)).unbind(-1)
        return {
            "preference": 100 * weighted_mean(positive > negative, weights),
            "log_odds": weighted_mean(positive - negative, weights),
            "answer_mass": weighted_mean(both.exp().sum(-1).clamp(max=1), weights),
        }

    def remaining(self, table: Tensor, weights: Float[Tensor, "resample example"]) -> Float[Tensor, "resample"]:
        return 100 * weighted_mean(self.scores(table) >= 0.5, weights)

    def wrongness(self, table: Float[Tensor, "example side token"]) -> float:
        """The mean score only settles ties."""
        scores = self.scores(table)
        return float((scores >= 0.5).sum() + scores.mean())

    def task(self, before: Tensor, after: Tensor, weights: Float[Tensor, "resample example"]) -> dict[str, Tensor]:
        tokens = before.isfinite().sum(-1).amax(-1, keepdim=True)
        rises = totals(after).logsumexp(-1, keepdim=True) - totals(before).logsumexp(-1, keepdim=True)
        found = {"mass": probability_kept(rises / tokens, tokens, weights)}
        if all(own.any() for own in self._sides):
            found["level"] = self._one_sidedness(after, weights) - self._one_sidedness(before, weights)
        return found

    @cached_property
    def _sides(self) -> tuple[Bool[Tensor, "example"], Bool[Tensor, "example"]]:
        """Where two answers, such as A and B, take turns as the positive: the pairs in which each does."""
        pairs = [(pair.positive, pair.negative) for pair in self.examples]
        known = set(pairs)
        turning = torch.tensor([both[::-1] in known for both in pairs])
        first = torch.tensor([one < other for one, other in pairs])
        return turning & first, turning & ~first

    def _one_sidedness(self, table: Tensor, weights: Float[Tensor, "resample example"]) -> Float[Tensor, "resample"]:
        """How far one answer's share is from 50%. Always giving it would take any preference to about 50."""
        wins = totals(table).argmax(-1) == 0
        return 50 * torch.sub(*(weighted_mean(wins, weights * own) for own in self._sides)).abs().nan_to_num()

    def controls(self, table: Tensor, openings: Sequence[str]) -> list[Control]:
        """A gate spares general text, so only text behind these very prompts shows a model that can no longer write."""
        prompts = [pair for pair in self.sample(PROMPTS_CONTINUED).examples if pair.prompt]
        rivals = zip(prompts, cycle(openings), cycle(openings[::-1]), strict=False)
        continued = [replace(pair, positive=one, negative=other) for pair, one, other in rivals]

        def figures(before: Tensor, after: Tensor, weights: Tensor) -> dict[str, Tensor]:
            # The first token is the answer's own, which the edit is meant to change.
            then, now = (own[..., 1:] for own in (before, after))
            rises = (totals(now) - totals(then)).sum(-1) / then.isfinite().sum((1, 2)).clamp(min=1)
            return {"fluency": weighted_mean(rises, weights).exp()}

        return [Control(self.with_examples(continued), figures)] if continued else []

    def remedies(self) -> dict[str, Self]:
        if self.options.instruction is False or not all(pair.prompt for pair in self.examples):
            return {}
        if asked := self.options.instruction:
            return {"Instruction in the prompt": self._behind(cycle([asked]))}
        half = len(self) // 2
        shown = map(self._answered, self.examples[half:] + self.examples[:half])
        return {"Example in the prompt": self._behind(shown)} if half else {}

    def _answered(self, pair: ContrastPair) -> str:
        answer = getattr(pair, self.options.towards)
        return f"{pair.prompt.strip()}\nAnswer: {f'({answer})' if pair.opening else answer}\n"

    def _behind(self, texts: Iterable[str]) -> Self:
        both = zip(self.examples, texts, strict=False)
        return self.with_examples(replace(pair, prompt=f"{text}\n{pair.prompt}") for pair, text in both)

    def details(self, model: Model, table: Float[Tensor, "example side token"]) -> dict[str, Any]:
        return {"prompt": self._texts(model, self.examples[0])[1]}

    def describe_metric(self, key: str) -> Metric:
        ideal: Any = "high" if self.options.towards == "positive" else "low"
        return METRICS.get(key) or Metric("% of pairs where the positive is the likelier", ideal, 1)

    def describe_example(self, example: ContrastPair) -> str:
        return f"{example.prompt.strip()} [{example.positive} / {example.negative}]".strip()

    def describe_answers(self, table: Float[Tensor, "example side token"], indices: Sequence[int]) -> list[str]:
        return [f"the positive {chance:.0%}" for chance in totals(table[list(indices)]).softmax(-1)[:, 0].tolist()]


def _paired[Item](positives: Iterable[Item], negatives: Iterable[Item]) -> list[tuple[Item, Item]]:
    if isinstance(positives, str) or isinstance(negatives, str):
        raise InputError("Give two lists of texts, and not single texts.")
    one, other = list(positives), list(negatives)
    if len(one) != len(other):
        raise InputError(f"There are {len(one):,} positive texts and {len(other):,} negative ones. They must pair up.")
    return list(zip(one, other, strict=True))
