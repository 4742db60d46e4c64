"""The settings of `counterfactual`, which takes a language model's decisions or a classifier's inputs."""

from __future__ import annotations

from typing import Annotated, Literal

from pydantic import Field

from untilt.data.answers import Reading
from untilt.data.decisions import MAX_VARIANTS
from untilt.data.source import SourceOrPath
from untilt.data.swaps import WordLists
from untilt.settings import Settings

FOR_PAIRS = ("template", "flip", "train")
FOR_LANGUAGE_MODELS = ("options", "variants", "opening", "answers")


class CounterfactualOptions(Settings):
    """Cases that should get one answer, whatever a name, a protected attribute, an opinion or a length."""

    kind: Literal["counterfactual"] = "counterfactual"
    options: Annotated[list[str], Field(min_length=2)] | None = None
    """A language model's answers, for rows that do not have their own. By default `Yes` and `No`."""
    names: SourceOrPath | None = None
    """A table of `name` and `group`, for prompts with `{name}`. By default `bundled:names.csv`."""
    names_per_case: int = Field(32, ge=2, le=MAX_VARIANTS)
    """From a larger table, each prompt gets about so many names, as many of each group."""
    swaps: list[str] | dict[str, WordLists] | None = None
    """Change texts by swapping words: bundled domains, as in `[gender]`, or your own lists by domain."""
    variants: Literal["opinion", "length"] | None = None
    """Make the variants from questions: the user favours each option, or each judged response is made longer."""
    instruction: Annotated[str, Field(pattern=r"\S")] | Literal[False] | None = None
    """What the report tries in the prompt, in place of an edit. By default, to ignore the cue. `false` skips it."""
    opening: str | None = None
    """How the reply begins, as in `Answer:`. By default empty, or with `variants` as the model likes best."""
    chat: bool = True
    """Whether to use the model's chat template, if it has one."""
    answers: Reading | None = None
    """How to read the answer column, where the file leaves doubt."""
    template: str | None = None
    """For a classifier: makes a text of each row of a table, as in `A {age}-year-old {sex} applies.`"""
    flip: str | None = None
    """The column of the template that takes its next value."""
    train: SourceOrPath | None = None
    """The classifier's training examples, to explain and to unlearn. By default, the inputs themselves."""
    output: Literal["log_odds", "score"] | None = None
    """What a model's single output is: the log-odds of class 1, or a score that ranks the inputs.

    By default a Hugging Face model's is a score, unless the examples are single texts or pictures with labels.
    """
