"""`edit preview`: a recipe's first examples as the model will get them. No weights are loaded."""

from collections.abc import Iterator
from typing import Any

from untilt.biases import Bias, TokenBias
from untilt.model import Query

from .recipe import Recipe

PROMPTS_SHOWN = 2


def preview(recipe: Recipe, count: int, trust_remote_code: bool = False) -> Iterator[str]:
    examples, spec = recipe.bias.read_fit(recipe.seed), recipe.model.spec(trust_remote_code)
    first = examples.select(range(min(count, len(examples))))
    first.ready(spec)
    yield f"{len(examples):,} examples of {examples.kind()}."
    for number in range(len(first)):
        yield from _shown(first.select([number]), spec, number + 1)
    if getattr(examples.options, "opening", "") is None and examples.kind() == "option_order":
        yield "\nOnce the weights are loaded, the reply may get an opening such as 'Answer:'. Set `opening` to fix it."
    yield from examples.notes
    yield from (f"Warning: {warning}" for warning in examples.warnings)


def _shown(one: Bias, spec: Any, number: int) -> Iterator[str]:
    if not isinstance(one, TokenBias):
        yield f"\n--- Example {number}\n{one.describe_example(one.examples[0])}"
        return
    [query] = one.queries(spec)
    asked = _asked(query, spec)
    for place, (prompt, scored) in enumerate([*asked.items()][:PROMPTS_SHOWN], start=1):
        yield f"\n--- Example {number}, prompt {place} of {len(asked)} ({query.where})\n{prompt}"
        yield f"--- Scored: {' | '.join(map(repr, scored))}"
    if (answer := getattr(one.examples[0], "answer", None)) is not None:
        yield f"--- Right answer: {one.examples[0].options[answer]}"


def _asked(query: Query, spec: Any) -> dict[str, list[str]]:
    """Each prompt, with what is scored after it. Options of one token share a line of reads."""
    found: dict[str, list[str]] = {}
    for line in filter(None, query.reads):
        prompt, is_choice = query.prompts[line[0].prompt], len({read[:2] for read in line}) == 1
        tokens = prompt.tokens[: line[0].position + 1] if spec.architecture.kind == "causal" else prompt.tokens
        parts = [[read.token] for read in line] if is_choice else [[read.token for read in line]]
        found.setdefault(spec.tokenizer.decode(tokens), []).extend(map(spec.tokenizer.decode, parts))
    return found
