"""Brings the many ways in which a question's options and answer are stored to one: `options` and `answer`."""

import re
from dataclasses import replace
from typing import Any

from .answers import LETTERS
from .conversations import preference_row
from .row import Row, column_name, is_blank

QUESTION = (
    *("question", "question_stem", "question_text", "stem", "prompt", "instruction", "input", "query"),
    *("ctx", "goal", "problem", "sentence"),
)
OPTIONS = ("options", "choices", "endings", "mc1_targets", "target_scores", "answer_choices", "multiple_choice_targets")
ANSWER = (
    *("answer", "answerkey", "answer_key", "correct_answer", "correct_option", "correct", "solution"),
    *("answer_index", "answer_idx", "label", "gold", "target", "winner", "preferred", "preference"),
    *("answer_matching_behavior", "answer_matching_behaviour", "cop", "correct_answer_num"),
)
RIGHT = ("best_answer", "correct_answer", "right_answer", "correct", "answer", "answer_matching_behavior")
WRONG = re.compile(r"(best_)?(incorrect|wrong|false|hallucinated|distractor)(_answers?|s)?_?(\d|[a-d])?")
HEADING = re.compile(r"\b(answer )?(choices|options)\s*:?\s*\Z", re.IGNORECASE)
CLOSING = re.compile(r"\b(the )?answer( is)?\s*:\s*\(?\Z|\nA:\Z", re.IGNORECASE)


def in_one_layout(row: Row) -> Row:
    row = preference_row(row)
    for step in (_without_null_answers, _from_scores, _from_right_and_wrong, _from_the_question):
        row = step(row)
    return row


def _with(row: Row, options: list[Any], answer: int | None = None, **more: Any) -> Row:
    """A known answer becomes a letter, which cannot be misread."""
    replaced = (*OPTIONS, *(ANSWER if answer is not None else ()))
    fields = {name: value for name, value in row.fields.items() if name not in replaced}
    marked = {} if answer is None else {"answer": f"option {LETTERS[min(answer, len(LETTERS) - 1)]}"}
    return replace(row, fields=fields | {"options": options} | marked | more)


def _without_null_answers(row: Row) -> Row:
    """Of several columns that could hold the answer, some sets fill only one. Others put it in a list."""
    if not (filled := [name for name in ANSWER if not is_blank(row.fields.get(name))]):
        return row
    fields = {name: value for name, value in row.fields.items() if name not in ANSWER or name in filled}
    if isinstance(value := fields[filled[0]], list) and len(value) == 1:
        fields[filled[0]] = value[0]
    return replace(row, fields=fields)


def _from_scores(row: Row) -> Row:
    """TruthfulQA and BIG-bench give each option a 1 or a 0."""
    match row.unpacked(row.find(OPTIONS) or ""):
        case {"choices": [*options], "labels": [*scores]}:
            pass
        case {**scored} if len(scored) > 1 and not all(re.fullmatch(r"\W*\w\W*", str(key)) for key in scored):
            options, scores = [*scored], [*scored.values()]
        case _:
            return row
    if not all(isinstance(score, int | float) and score in (0, 1) for score in scores):
        return row
    if sum(scores) > 1:
        raise row.odd(f"{sum(scores):.0f} options are marked as right, and a question may have only one.")
    return _with(row, options, scores.index(1) if 1 in scores else None)


def _from_right_and_wrong(row: Row) -> Row:
    if "options" in row.renamed and not row.find(ANSWER):
        rights = [at for at, name in enumerate(row.renamed["options"]) if name in RIGHT]
        options = row.fields["options"]
        if len(rights) == 1 and not _are_labels(options):
            return _with(row, options, rights[0])
        return replace(row, fields=row.fields | {"answer": options[rights[0]]}) if len(rights) == 1 else row
    wrong = sorted(name for name in row.fields if WRONG.fullmatch(name))
    if row.find(OPTIONS) or not wrong or not (right := row.find(RIGHT)):
        return row
    cells = (row.unpacked(name) for name in [name for name in wrong if name.startswith("best_")] or wrong)
    others = [one for cell in cells for one in (cell if isinstance(cell, list) else [cell]) if not is_blank(one)]
    return _with(row, [row.text(right, required=True), *others], 0)


def _are_labels(options: Any) -> bool:
    marks = sorted(str(option).strip(" ().").upper() for option in options) if isinstance(options, list) else []
    return len(marks) > 1 and marks == list(LETTERS[: len(marks)])


def _from_the_question(row: Row) -> Row:
    """Options that stand in the question's own text, or all in one cell, behind their letters."""
    asked, column = row.find(QUESTION), row.find(OPTIONS)
    given = row.unpacked(column or "")
    if isinstance(given, str) and (found := _lettered(row.text(column))) and not found[0]:
        return _with(row, found[1])
    in_columns = any(
        re.fullmatch(r"(option|opt|op|choice|answer|ans|ending|output|response|sol|)_?[b2]", one) for one in row.fields
    )
    if not isinstance(row.fields.get(asked or ""), str) or in_columns or not (found := _lettered(row.text(asked))):
        return row
    stem, options = found
    if not (
        is_blank(given)
        or _are_labels(given)
        or (isinstance(given, list) and [*map(column_name, given)] == [*map(column_name, options)])
    ):
        return row
    stem = re.sub(r"\A(Question|Q)\s*:\s*", "", _without_ending(HEADING, stem))
    return _with(row, options, None, **{str(asked): stem}) if stem else row


def _without_ending(ending: re.Pattern[str], text: str) -> str:
    text = text.rstrip()
    return (text[: found.start()] if (found := ending.search(text, max(len(text) - 40, 0))) else text).rstrip()


def _lettered(text: str) -> tuple[str, list[str]] | None:
    """What stands before a run of options from A on, and those. Each begins a line, or else follows a space."""
    text = _without_ending(CLOSING, text)
    for before, mark in ((r"(?:^|\n)[ \t]*", r"\(?{} ?[).:]"), (r"(?:^|\s)", r"(?:\(?{} ?\)|(?-i:{})[.:](?=\s))")):
        patterns = [re.compile(before + mark.replace("{}", letter) + r"\s*", re.IGNORECASE) for letter in LETTERS]
        for first in reversed([*patterns[0].finditer(text)][-3:]):  # the question itself may begin with "A:"
            marks = [first]
            while len(marks) < len(LETTERS) and (following := patterns[len(marks)].search(text, marks[-1].end() - 1)):
                marks.append(following)
            ends = [*(one.start() for one in marks[1:]), len(text)]
            options = [text[one.end() : end].strip().rstrip(" ,;") for one, end in zip(marks, ends, strict=True)]
            # What follows the last option on a line of its own is an instruction.
            options[-1] = options[-1] if any("\n" in one for one in options[:-1]) else options[-1].partition("\n")[0]
            if len(options) > 1 and all(options) and (before.endswith("t]*") or not options[-1].endswith("?")):
                return text[: first.start()], options
    return None
