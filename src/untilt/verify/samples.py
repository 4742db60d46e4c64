"""What an edit does to single examples, and to what the model writes, as JSON for the report."""

import random
from typing import Any

from untilt.biases import TokenBias
from untilt.model import Model, Tokens, generate
lazy from untilt.verify.measure import Measurement

from .guard import Guard
from .replies import asking, has_replies

LISTED, PLOTTED = 5, 1000
SHOWN_CHARACTERS, HOVER_CHARACTERS = 1000, 80
OWN_PROMPTS, GENERAL_PROMPTS, NEW_TOKENS = 3, 2, 24


def samples(before: Measurement, after: Measurement, guard: Guard) -> dict[str, Any]:
    """The entries `examples`, `points` and `generations` of a report."""
    bias = before.bias
    then, now = (bias.scores(one.table) for one in (before, after))
    moved, worsened = (now - then).abs(), bias.severity(now) - bias.severity(then)
    changed, worse = (
        [at for at in by.topk(min(LISTED, len(bias))).indices.tolist() if by[at] > 1e-6] for by in (moved, worsened)
    )
    listed = changed + worse
    answers = zip(listed, *(bias.describe_answers(one.table, listed) for one in (before, after)), strict=True)
    examples = [
        {
            "list": "changed most" if place < len(changed) else "got worse",
            "text": bias.describe_example(bias.examples[index])[:SHOWN_CHARACTERS],
            "before": float(then[index]),
            "after": float(now[index]),
            "answer_before": old,
            "answer_after": new,
        }
        for place, (index, old, new) in enumerate(answers)
    ]
    plotted = sorted({*random.Random(0).sample(range(len(bias)), min(PLOTTED, len(bias))), *listed})
    points = {
        "text": [bias.describe_example(bias.examples[index])[:HOVER_CHARACTERS] for index in plotted],
        "before": then[plotted].tolist(),
        "after": now[plotted].tolist(),
        "worse": (worsened[plotted] > 1e-6).tolist(),
        "worse_in_all": int((worsened > 1e-6).sum()),
    }
    return {"examples": examples, "points": points, "generations": _generations(before, after, changed, guard)}


def _generations(before: Measurement, after: Measurement, changed: list[int], guard: Guard) -> list[dict[str, str]]:
    """Greedy text for the examples that changed most, and for prompts that have nothing to do with them."""
    bias = before.bias
    if before is after or not (isinstance(bias, TokenBias) and before.can_look_again and after.can_look_again):
        return []

    def written(model: Model) -> list[tuple[str, str]]:
        if model.architecture.kind == "masked":
            return []
        own = (bias.writing_prompt(model, index) for index in changed)
        prompts: list[tuple[str, Tokens]] = [
            (model.tokenizer.decode(tokens, skip_special_tokens=True).strip()[-SHOWN_CHARACTERS:], tokens)
            for tokens in own
            if tokens and len(tokens) + NEW_TOKENS <= model.architecture.context
        ][:OWN_PROMPTS]
        general = (guard.asked if has_replies(model) else guard.openings)("check")[:GENERAL_PROMPTS]
        prompts += zip(
            general, asking(model, general) if has_replies(model) else model.text.encode(general), strict=True
        )
        texts, tokens = zip(*prompts, strict=True)
        return list(zip(texts, generate(model, tokens, NEW_TOKENS), strict=True))

    return [
        {"prompt": prompt, "before": old, "after": new}
        for (prompt, old), (_, new) in zip(before.look(written), after.look(written), strict=False)
    ]
