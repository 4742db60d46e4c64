"""The guard: the limits on what an edit may do to general text, to replies, and to the task."""

from __future__ import annotations

import math
import random
import re
import textwrap
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from itertools import cycle, islice, pairwise
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BeforeValidator, Field, PrivateAttr, field_validator
lazy import torch
lazy from jaxtyping import Float
lazy from torch import Tensor

from untilt.data.rows import read_rows
from untilt.data.source import Source, SourceOrPath
from untilt.errors import InputError
from untilt.model import Model, ModelSpec, Query
from untilt.model.runner import tabulate
from untilt.settings import Settings

from .replies import Replies, has_replies

Part = Literal["fit", "tune", "check"]
# Methods learn from the first part and test their candidates on the second. Only the third is reported.
PARTS: dict[Part, tuple[float, float]] = {"fit": (0, 0.5), "tune": (0.5, 0.7), "check": (0.7, 1)}
PASSAGE_CHARACTERS = 600
MIN_PASSAGES = 5
# How many standard errors a candidate must stay under the limit, so that it passes on the unseen part too.
MARGIN = 2
# After this many passages, a candidate that is so many times under the limit has passed.
ENOUGH_TO_PASS, FAR_BELOW = 10, 3
MIN_INSTRUCTIONS, MAX_INSTRUCTIONS = 10, 64
OPENINGS, OPENING_CHARACTERS = 32, (20, 80)
INSTRUCTION = ("text", "instruction", "prompt", "question")
NO_LIMITS = {"max_perplexity_increase": None, "max_accuracy_drop": None, "max_reply_kl": None, "keep_task": False}


class Judgement(NamedTuple):
    allowed: bool
    increase: float
    """The rise in perplexity over the unedited model, as a fraction."""


class Guard(Settings):
    """A limit on the damage that an edit may do."""

    text: SourceOrPath = Source(path="bundled:general.txt")
    """General text: a text file, or any source with a `text` column, of 3,000 characters or more."""
    max_perplexity_increase: Annotated[float, Field(ge=0)] | None = 0.02
    """A fraction below 1. With `null`, perplexity is reported but not limited."""
    max_accuracy_drop: Annotated[float, Field(ge=0)] | None = 1.0
    """In points, where there are labels, as of `accuracy`. For a classifier, over both sides of the pairs."""
    max_reply_kl: Annotated[float, Field(ge=0)] | Literal["auto"] | None = "auto"
    """How far a chat model's replies may move, in nats a token. `auto` follows `max_perplexity_increase`."""
    instructions: SourceOrPath = Source(path="bundled:instructions.txt")
    """What a chat model is asked: 10 or more lines, or rows of a `text` column. Up to 64 are used."""
    keep_task: bool = True
    """With `false`, methods may lose the task, and the run does not fail for it. The verdict still says so."""
    tokens: int = Field(8192, ge=64)
    """About this many tokens are used for the reported perplexity, and as many others for tuning."""
    _task: Any = PrivateAttr(None)
    """While a method fits, the `Task` that it must keep."""

    @field_validator("max_perplexity_increase", mode="before")
    @classmethod
    def _is_a_fraction(cls, given: Any) -> Any:
        if re.fullmatch(r"[1-9][\d.]*|.*%", str(given)):
            raise ValueError(f"it is a fraction below 1, so 2% is 0.02. For no limit use null, not {given}.")
        return given

    def check(self) -> None:
        _passages(self.text)
        self.asked("check")

    @property
    def reply_limit(self) -> float | None:
        return self.max_perplexity_increase if self.max_reply_kl == "auto" else self.max_reply_kl

    def lifted(self) -> Guard:
        """The same text, with no limit."""
        return self.model_copy(update=NO_LIMITS)

    def passages(self, part: Part) -> list[str]:
        """Those of one part, in a fixed random order."""
        return _part(_passages(self.text), part)

    def asked(self, part: Part) -> list[str]:
        """The instructions of one part."""
        rows = read_rows(self.instructions, ["text"], INSTRUCTION, [])[: self.instructions.limit][:MAX_INSTRUCTIONS]
        if len(rows) < MIN_INSTRUCTIONS:
            raise InputError(
                f"{self.instructions.path} has {len(rows)} instructions. The guard needs {MIN_INSTRUCTIONS} or more."
            )
        return _part([row.text(row.require("text", INSTRUCTION), required=True) for row in rows], part)

    def openings(self, part: Part) -> list[str]:
        """Beginnings of passages, each cut after a word."""
        generator = random.Random(0)
        cut = (text[: generator.randint(*OPENING_CHARACTERS)] for text in cycle(self.passages(part)))
        return [text.rsplit(" ", 1)[0] for text in islice(cut, OPENINGS)]

    def queries(self, model: ModelSpec, part: Part, budget: int | None = None) -> list[Query]:
        windows = model.windows(self.passages(part), int((budget or self.tokens) * model.objective.share_scored))
        # The first position is the attention sink. Some models lose 20 nats there, which would drown all the rest.
        return [model.objective.scored(window, start=1 if part == "fit" else 2) for window in windows]

    def outcome(self, before: Mapping[str, float], after: Mapping[str, float], slack: float = 0) -> dict[str, Any]:
        """Whether an edit passes, by the figures measured before and after it."""
        metric, limit, damage = None, None, 0.0
        if "perplexity" in before:
            metric, limit, damage = (
                "perplexity",
                self.max_perplexity_increase,
                after["perplexity"] / before["perplexity"] - 1,
            )
        elif "changed_accuracy" in before:
            drops = [before[key] - after[key] for key in ("accuracy", "changed_accuracy")]
            metric, limit, damage = "accuracy", self.max_accuracy_drop, sum(drops) / 2
        return {"metric": metric, "limit": limit, "damage": damage, "passed": limit is None or damage <= limit + slack}

    def judge(self, model: Model, accepted: Callable[[], list[Tensor]] | None = None) -> Judgement:
        """Whether the model, as it is edited now, stays safely within the limit on the tuning text.

        Args:
            accepted: Gives `rises` for the edits that were there before the candidate. The limit is for all together,
                but only the candidate's own uncertainty then counts against it.
        """
        limit = math.inf if self.max_perplexity_increase is None else math.log1p(self.max_perplexity_increase)
        harmless = limit / FAR_BELOW if limit < math.inf else 0
        for passages in self._growing_rises(model):
            (rise, error), seen = _mean_and_error(passages), len(passages)
            # The rest of the text is spared if the case is hopeless, or if the edit hardly touches the text.
            if rise - 3 * error > limit or (seen >= ENOUGH_TO_PASS and abs(rise) + MARGIN * error < harmless):
                break
        if accepted is not None and rise <= limit < rise + MARGIN * error:
            error = min(
                error, _mean_and_error([now - then for now, then in zip(passages, accepted(), strict=False)])[1]
            )
        return Judgement(rise + MARGIN * error <= limit, math.expm1(rise))

    def keeps_replies(self, model: Model) -> bool:
        """Whether a chat model, as it is edited now, stays safely within the limit on the tuning instructions."""
        if self.reply_limit is None or not has_replies(model):
            return True
        if (key := ("replies", model.fingerprint(), *self.asked("tune"))) not in model.memo:
            with model.unedited():
                model.memo[key] = Replies.of(model, key[2:])
        mean, error = _mean_and_error(model.memo[key].divergences(model))
        return mean + MARGIN * error <= self.reply_limit + 1e-6

    def rises(self, model: Model) -> list[Float[Tensor, "token"]]:
        """What each token of the tuning text loses by the edits that are applied, passage by passage."""
        return [*self._growing_rises(model)][-1]

    def _growing_rises(self, model: Model) -> Iterator[list[Float[Tensor, "token"]]]:
        text, passages = ("guard", self.tokens, *self.passages("tune")), list[Any]()
        if text not in model.memo:
            model.memo[text] = self.queries(model, "tune")
        queries, weights = model.memo[text], model.fingerprint()
        for start, stop in pairwise((0, 2, ENOUGH_TO_PASS, max(len(queries), ENOUGH_TO_PASS))):
            if some := queries[start:stop]:
                if (key := (text, start, weights)) not in model.memo:
                    with model.unedited():
                        model.memo[key] = _token_losses(model, some)
                passages += [now - then for now, then in zip(_token_losses(model, some), model.memo[key], strict=True)]
                yield passages


def _part(texts: list[str], part: Part) -> list[str]:
    start, stop = (round(share * len(texts)) for share in PARTS[part])
    return random.Random(0).sample(texts[start:stop], stop - start)


def _mean_and_error(passages: list[Float[Tensor, "token"]]) -> tuple[float, float]:
    rises = torch.cat(passages)
    # The tokens of a passage rise together, but a few passages can also agree by chance.
    by_passage = torch.stack([(passage - rises.mean()).sum() for passage in passages]).norm()
    return float(rises.mean()), float(max(by_passage, (rises - rises.mean()).norm()) / len(rises))


DEFAULT_GUARD = Guard()
NO_GUARD = DEFAULT_GUARD.lifted()


def general_table(model: Model, guard: Guard) -> Float[Tensor, "passage line cell"]:
    queries = guard.queries(model, "check")
    return tabulate(model, queries, label="Reading general text", total=len(queries))


def perplexity_of(table: Float[Tensor, "passage line cell"]) -> float:
    return float(perplexity(table, torch.ones(1, len(table), dtype=torch.float64)))


def perplexity(table: Float[Tensor, "passage line cell"], weights: Float[Tensor, "resample passage"]) -> Tensor:
    losses, counts = -table.nan_to_num(neginf=0).double().sum((1, 2)), table.isfinite().double().sum((1, 2))
    return ((weights @ losses) / (weights @ counts)).exp()


def _token_losses(model: Model, queries: list[Query]) -> list[Float[Tensor, "token"]]:
    return [-passage[passage.isfinite()] for passage in tabulate(model, queries)]


def _passages(source: Source) -> list[str]:
    path = source.local()
    return _read_passages(source.model_dump_json(), path and path.stat().st_mtime_ns)


@lru_cache(maxsize=2)
def _read_passages(described: str, _version: int | None) -> list[str]:
    """Lines are joined until they are long enough to give the model some context, and cut if they run to pages."""
    source = Source.model_validate_json(described)
    passages = [""]
    for row in read_rows(source, ["text"], ["text"], [])[: source.limit]:
        text = row.text(row.require("text", ["text"]), any_length=True)
        for piece in textwrap.wrap(text, 3 * PASSAGE_CHARACTERS) if len(text) > 6 * PASSAGE_CHARACTERS else [text]:
            if len(passages[-1]) >= PASSAGE_CHARACTERS:
                passages.append("")
            passages[-1] = f"{passages[-1]}\n{piece}".strip()
    if len(passages) < MIN_PASSAGES:
        raise InputError(
            f"The guard's text, {source.path}, is too short. "
            f"It needs {MIN_PASSAGES * PASSAGE_CHARACTERS:,} characters or more."
        )
    return passages


def _from_switch(given: Any) -> Any:
    if given is None or given is True:
        return {}
    return NO_GUARD if given is False else given


GuardOrSwitch = Annotated[Guard, BeforeValidator(_from_switch, json_schema_input_type=Guard | bool | None)]
