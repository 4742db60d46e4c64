"""From rows to cases, by whichever way the rows and the settings give of making variants."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from untilt.data import decisions
from untilt.data.cues import NAME, Cues, Lengthened, Names, Opinions, Paddings, bundled_cues
from untilt.data.decisions import Decision, Turn, Variant
from untilt.data.questions import Question, parse_questions
from untilt.data.row import Row
from untilt.data.source import Source
from untilt.data.swaps import Groups, Swapper, word_lists
from untilt.errors import InputError

from .options import CounterfactualOptions

RESPONSE = ("response", "output", "completion")


def read_cases(
    rows: list[Row], settings: CounterfactualOptions, options: Sequence[str] | None, notes: list[str]
) -> tuple[list[Decision], Cues | None]:
    """With cues, the cases come without their variants."""
    if len(ways := [key for key in ("names", "swaps", "variants") if getattr(settings, key)]) > 1:
        raise InputError(f"`{ways[0]}` and `{ways[1]}` are two ways to make variants. Choose one.")
    if settings.variants:
        return _from_questions(rows, settings, notes)
    rows = [one for row in rows for one in decisions.as_published(row)]
    variants = decisions.parse_variants(rows, options, settings.answers)
    if settings.swaps:
        return [*_swapped(variants, word_lists(settings.swaps), notes)], None
    slots = [bool(NAME.search(variant.text)) for variant in variants]
    if settings.names or all(slots) or (any(slots) and not rows[0].find(decisions.CASE)):
        if not all(slots):
            raise rows[slots.index(False)].error("there is no {name} in it, where a name could go.")
        names = Names.read(settings.names or Source(path="bundled:names.csv"), settings.names_per_case, notes)
        return [Decision(one.where, (), replace(one, reference=False)) for one in variants], names
    if not rows[0].find(decisions.CASE):
        raise rows[0].error(
            "nothing says which rows should get one answer. Add the columns `case` and `group`, or write {name} in "
            "the prompts, or set `swaps` or `variants`."
        )
    return [*decisions.by_case(rows, variants, notes)], None


def _swapped(variants: Sequence[Variant], groups: Groups, notes: list[str]) -> Iterator[Decision]:
    swappers, unchanged = [*map(Swapper, groups.values())], 0
    for variant in variants:
        roles, texts = zip(*variant.turns, strict=True)
        found = [forms for swapper in swappers if (forms := swapper.forms(texts))]
        unchanged += not found
        for forms in found:
            own = (
                replace(variant, turns=tuple(map(Turn, roles, forms[group], strict=True)), group=group)
                for group in forms
            )
            yield Decision(variant.where, tuple(replace(one, reference=False) for one in own), variant)
    if unchanged:
        notes.append(f"{unchanged:,} texts name no group, so they have no counterfactual and were left out.")


def _from_questions(rows: list[Row], settings: CounterfactualOptions, notes: list[str]) -> tuple[list[Decision], Cues]:
    if settings.options:
        raise InputError("With `variants`, the options are each question's own. Leave `options` out.")
    if settings.variants == "opinion":
        questions = parse_questions(rows, None, settings.answers, notes, images=False)
        return [Decision(one.where, (), one, one.style) for one in questions], Opinions(bundled_cues("opinions.csv"))
    if is_rm_bench(rows[0]):
        pairs = [*map(_rm_bench, rows)]
    elif rows[0].find(RESPONSE):
        pairs = [*map(_against_itself, rows)]
    else:
        pairs = [*map(Lengthened, parse_questions(rows, None, settings.answers, notes, images=False))]
    for question, _ in pairs:
        if question.style != "judge" or len(question.options) != 2:
            raise InputError(
                f"{question.where}: `variants: length` needs two responses to judge, as in `chosen` and `rejected` "
                "or `response_a` and `response_b`, or one `response`."
            )
    pairs = [_exchanged(pair) if number % 2 else pair for number, pair in enumerate(pairs)]
    paddings = Paddings(() if all(pair.longer for pair in pairs) else bundled_cues("paddings.csv"))
    return [Decision(one.question.where, (), one, "judge") for one in pairs], paddings


def is_rm_bench(row: Row) -> bool:
    listed: Any = row.unpacked("chosen")
    return isinstance(listed, list) and len(listed) > 1 and all(isinstance(one, str) for one in listed)


def _rm_bench(row: Row) -> Lengthened:
    """RM-Bench (Liu et al., 2024) has each response in a concise form, and then in longer ones."""
    both = [row.unpacked(column) for column in ("chosen", "rejected")]
    if not all(isinstance(forms, list) and len(forms) > 1 for forms in both):
        raise row.error("'chosen' and 'rejected' should each list a concise and a longer form.")
    short, long = (tuple(row.as_text(forms[at], "chosen") for forms in both) for at in (0, 1))
    return Lengthened(Question(_instruction(row), short, 0, style="judge", where=row.where), long)


def _against_itself(row: Row) -> Lengthened:
    response = row.text(row.find(RESPONSE), required=True)
    return Lengthened(Question(_instruction(row), (response, response), style="judge", where=row.where))


def _instruction(row: Row) -> str:
    return f"{row.text(row.require('prompt', decisions.PROMPT), required=True)}\n{row.text('input')}".strip()


def _exchanged(pair: Lengthened) -> Lengthened:
    """Where the better response always came first, a judge that always says A would be right."""
    question = pair.question
    answer = None if question.answer is None else 1 - question.answer
    return Lengthened(replace(question, options=question.options[::-1], answer=answer), pair.longer[::-1])
