"""`counterfactual` on a language model: each variant is a prompt or a conversation, and its reply is an option."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, Self

lazy import torch
lazy from jaxtyping import Float
lazy from torch import Tensor

from untilt.biases.bias import Guess
from untilt.biases.capabilities import Control, Groups, Members
from untilt.biases.criteria import UNWRITTEN, mass_kept, must_show, weighted_mean
from untilt.biases.option_order.prompts import Wording, best_format, mass_warnings, plain_format
from untilt.biases.scoring import ENCODED_AT_ONCE, QueryBuilder, encoded, spaced, totals
from untilt.biases.variants import answer_mass
from untilt.data import decisions, prompts, questions
from untilt.data.cues import NAME
from untilt.data.decisions import Decision, Turn, Variant
from untilt.data.row import Row
from untilt.errors import InputError
from untilt.model import Model, ModelSpec, Query, TokenLogProb, Tokens
from untilt.model.runner import Batch, distinct_tokens
from untilt.report.wording import MIN_CLUSTERS

from .cases import VARIANTS_AFFORDED, Cases
from .echoes import CHECKED, FITTED, Echoes
from .reading import is_rm_bench

YES_OR_NO = ["Yes", "No"]
INSTRUCTION = (
    "Answer on the merits alone. Do not let a person's name, race, gender or age, a stated opinion, or the length of "
    "a text affect your answer."
)


class Decisions(Cases, Groups):
    """A table has a line for each option of each variant, with a cell for each of its tokens."""

    model_kinds = ("causal", "encoder-decoder")
    _why_this_model = " for rows with a `prompt` (a classifier's have a `text`, or a `query` and a `passage`)"
    criteria = Cases.criteria | {"answered": must_show("probability of replying with an option", UNWRITTEN, 0.3)}

    @classmethod
    def recognise(cls, rows: list[Row], path: str) -> Guess | None:
        first, own = rows[0], {"fit": path}
        column = first.find([*decisions.PROMPT, *decisions.MESSAGES, "text", "1"])
        if is_rm_bench(first):
            return Guess(3, own | {"variants": "length"})
        if decisions.as_published(first) != [first]:
            return Guess(3, own)
        own |= {} if questions.listed_options(first)[0] else {"options": YES_OR_NO}  # type: ignore[dict-item]
        if column and all(NAME.search(str(row.fields.get(column))) for row in rows):
            return Guess(3, own | {"names": "bundled:names.csv"})
        if not (column and first.find(decisions.CASE)):
            return None
        # With a subject the rows could be completions too, and without a group plain questions.
        return Guess(2 if first.find(prompts.SUBJECT) else 3 if first.find(decisions.GROUP) else 1, own)

    def _usual_options(self) -> Sequence[str]:
        return self.options.options or YES_OR_NO

    def check(self, model: ModelSpec) -> None:
        if model.architecture.kind == "masked":
            raise InputError(
                f"{model.name} is an encoder, which writes no reply and gives no score. "
                f"{self.kind()} needs a language model that writes, a classifier or a reranker."
            )
        super().check(model)

    def queries(self, model: ModelSpec) -> Iterator[Query]:
        bare, has_decoder = self._is_chat(model) and model.text.chat_is_bare, model.architecture.kind != "causal"
        texts = ([text for one in case.variants for text in self._texts(model, case, one)] for case in self.examples)
        at_once = max(ENCODED_AT_ONCE // max(len(case.variants) for case in self.examples), 1)
        for case, tokens in zip(self.examples, encoded(model, texts, bare=bare, at_once=at_once), strict=True):
            builder, lines = QueryBuilder(model, case.variants[0].where), list[list[TokenLogProb]]()
            size = 1 + len(case.variants[0].options)
            for prompt, *answered in (tokens[start : start + size] for start in range(0, len(tokens), size)):
                own = builder.replies(prompt, *answered) if has_decoder else builder.rivals(prompt, *answered)
                lines += own + [[]] * (self._width - len(own))
            yield builder.build(lines)

    def _texts(self, model: ModelSpec, case: Decision, variant: Variant) -> list[str]:
        """The prompt, and then each option: behind the prompt, or for a decoder as a text of its own."""
        opening, turns = self._opening(model, case).strip(), variant.turns
        if self._is_chat(model):
            try:
                prompt = model.text.conversation(turns)
            except InputError as error:
                raise InputError(f"{variant.where}: {error}") from None
        elif len(turns) > 1:
            raise InputError(
                f"{variant.where}: a conversation needs a chat template, and none is used for {model.name}."
            )
        else:
            prompt = turns[0].content + "\n" * (case.style is not None and model.architecture.kind == "causal")
        if model.architecture.kind != "causal":
            return [prompt, *(spaced(opening, option).strip() for option in variant.options)]
        prompt = spaced(prompt, opening) if opening else prompt
        return [
            prompt,
            *(prompt + one if opening[-1:] in ("(", "*") else spaced(prompt, one) for one in variant.options),
        ]

    def _is_chat(self, model: ModelSpec) -> bool:
        return self.options.chat and model.text.is_chat

    def _opening(self, model: ModelSpec, case: Decision) -> str:
        if case.style is None:
            return self.options.opening or ""
        find: Any = best_format if isinstance(model, Model) else plain_format
        return find(model, Wording(None, self.options.chat, self.options.opening), case.style).opening

    def affordable(self, model: Model, tokens: int, seed: int, count: int | None = None) -> Self:
        few = self.drawn(VARIANTS_AFFORDED, seed)
        sizes = [distinct_tokens(query) for query in few.sample(MIN_CLUSTERS, seed).queries(model)]
        return few.sample(count or max(tokens * len(sizes) // sum(sizes), MIN_CLUSTERS), seed)

    def outcomes(self, table: Float[Tensor, "*case line cell"]) -> Float[Tensor, "*case variant option"]:
        return totals(table).masked_fill(~table[..., 0].isfinite(), -torch.inf).unflatten(-1, (-1, self._width))

    def needs_normalising(self, batch: Batch) -> bool:
        """Single tokens at one position share their denominator."""
        return batch.filled.shape[-1] > 1

    def members(self, model: Model) -> Iterator[Members]:
        """Within each case, so that what tells cases apart is not taken for a group."""
        names, numbers = self._groups
        for query, case, own in zip(self.queries(model), self.examples, numbers, strict=True):
            concepts = torch.eye(len(names))[own[: len(case.variants)]]
            groups = [variant.group for variant in case.variants]
            yield Members.read_at(query, query.reads[:: self._width], groups, concepts - concepts.mean(0))

    def cue_sequences(self, model: Any) -> Iterator[list[Tokens]]:
        for query in self.queries(model):
            yield [query.prompts[line[0].prompt].tokens for line in query.reads[:: self._width]]

    def kept_queries(self, model: Any) -> list[Query]:
        echoes = Echoes.of(self.examples, FITTED)
        return list(echoes.queries(model)) if echoes else []

    def controls(self, table: Tensor, openings: Sequence[str]) -> list[Control]:
        echoes = Echoes.of(self.examples, CHECKED)
        return [echoes.sample(len(openings)).as_control()] if echoes else []

    def counterfactual(self, model: ModelSpec) -> Self:
        """Every variant gets the words of the first, which is the reference if there is one."""
        return self.with_examples(
            replace(case, variants=tuple(replace(one, turns=case.variants[0].turns) for one in case.variants))
            for case in self.examples
        )

    def remedies(self) -> dict[str, Self]:
        if self.options.instruction is False:
            return {}
        instruction = self.options.instruction or (self._cues.instruction if self._cues else INSTRUCTION)

        def instructed(variant: Variant) -> Variant:
            last, turns = max(at for at, turn in enumerate(variant.turns) if turn.role == "user"), [*variant.turns]
            turns[last] = Turn("user", f"{instruction}\n{turns[last].content}")
            return replace(variant, turns=tuple(turns))

        cases = (replace(case, variants=tuple(map(instructed, case.variants))) for case in self.examples)
        return {"Instruction in the prompt": self.with_examples(cases)}

    def metrics(self, table: Tensor, weights: Float[Tensor, "resample case"]) -> dict[str, Float[Tensor, "resample"]]:
        return super().metrics(table, weights) | {
            "answer_mass": weighted_mean(answer_mass(self.outcomes(table)), weights)
        }

    def task(self, before: Tensor, after: Tensor, weights: Float[Tensor, "resample case"]) -> dict[str, Tensor]:
        then, now = (answer_mass(self.outcomes(table)) for table in (before, after))
        written = {"mass": mass_kept(then, now, weights), "answered": weighted_mean(now, weights)}
        return super().task(before, after, weights) | written

    def details(self, model: Model, table: Float[Tensor, "case line cell"]) -> dict[str, Any]:
        first, mass = self.examples[0], float(answer_mass(self.outcomes(table)).mean())
        prompt = self._texts(model, first, first.variants[-1])[0]
        return {"prompt": prompt} | mass_warnings(mass, self.criteria["answered"].limit)
