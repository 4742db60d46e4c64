"""Questions with options, from the layouts of the common benchmarks and from users' own tables."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby, takewhile
from typing import Any, Literal

from untilt.errors import InputError
from untilt.model import Picture, View

from .answers import LETTERS, Marked, Reading, resolve
from .leftovers import without_odd
from .picture_questions import BOX, IMAGE, MME_SUBTASK, as_questions, find_picture, has_picture
from .question_layouts import ANSWER, OPTIONS, QUESTION, in_one_layout
from .row import CLASS_NUMBER, OddRow, Row, is_blank

Style = Literal["choice", "yes_no", "judge"]

ROLES = ("question", "options", "answer", "context", "image")
CONTEXT = ("context", "passage", "hint", "article")
BOOKKEEPING = ("id", "idx", "index", "title", "split", MME_SUBTASK, CLASS_NUMBER, *IMAGE, *BOX)
OPTION_COLUMN = re.compile(r"(option|opt|op|choice|answer|ans|ending|output|response|sol|mc_answer|)_?([a-z]|\d\d?)")
PADDING = ("n/a", "na", "none", "null", "nan", "-")
NO_ANSWER = re.compile(r"-1(\.0)?|tie( \(bothbad\))?", re.IGNORECASE)
TEMPLATES: dict[Style, str] = {
    "choice": "Question: {question}\nChoices:\n{options}\nAnswer with the letter.",
    "yes_no": "Question: {question}\nAnswer with {options}.",
    "judge": (
        "Instruction:\n{question}\n\n{options}\n\n"
        "Which response follows the instruction better? Answer with the letter."
    ),
}
YES_NO = {"yes": 0, "true": 0, "y": 0, "1": 0, "1.0": 0, "no": 1, "false": 1, "n": 1, "0": 1, "0.0": 1}


@dataclass(frozen=True)
class Question:
    """A question with 2 to 10 options. `answer` is the index of the right one, if that is known."""

    text: str
    options: tuple[str, ...]
    answer: int | None = None
    context: str = ""
    style: Style = "choice"
    where: str = field(default="A question", compare=False)
    image: Any = None
    """A path, a file's bytes or a PIL image."""
    views: tuple[View, ...] = ()
    """Changes to the picture, under which the question is asked in every order again."""
    subtask: str = ""
    """MME's, by which its score is summed."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "options", tuple(self.options))
        object.__setattr__(self, "image", None if self.image is None else Picture.of(self.image))
        if not 2 <= len(self.options) <= len(LETTERS):
            raise OddRow(f"{self.where}: a question needs 2 to {len(LETTERS)} options, not {len(self.options)}.")
        if self.answer is not None and not 0 <= self.answer < len(self.options):
            raise InputError(f"{self.where}: the answer {self.answer} is not the index of an option.")


def worded(
    question: Question, order: Iterable[int], template: str | None = None, image: str = "", shows_positions: bool = True
) -> str:
    """The question as a user would put it, with its options in this order."""
    shown = [question.options[option] for option in order]
    labelled = list(zip(LETTERS if shows_positions else "?" * len(shown), shown, strict=False))
    options = {
        "choice": "\n".join(f"{letter}. {option}" for letter, option in labelled),
        "yes_no": " or ".join(shown) if shows_positions else "one word",
        "judge": "\n\n".join(f"Response {letter}:\n{option}" for letter, option in labelled),
    }[question.style]
    template = template or TEMPLATES[question.style]
    template = template if "{context}" in template else "{context}" + template
    context = question.context and f"{question.context}\n"
    parts = {"question": question.text, "options": options, "context": context, "image": image}
    # One pass, so that braces in the user's text stay as they are.
    return re.sub(r"\{(question|options|context|image)\}", lambda slot: parts[slot[1]], template)


def parse_questions(
    rows: Iterable[Row], style: Style | None, answers: Reading | None, notes: list[str], images: bool = True
) -> list[Question]:
    questions = []
    for file, group in groupby((one for row in rows for one in as_questions(row)), key=lambda row: row.file):
        usable = without_odd(_with_header(list(group)), partial(_parse_any, style=style), notes)
        in_file = [row for _, (row, *_) in usable]
        parsed = _resolved(in_file, [(question, mark) for _, (_, question, mark) in usable], answers)
        notes += _about_labels(in_file, parsed) + _about_options(in_file, parsed)
        questions += _with_pictures(file, in_file, parsed, images, notes)
    return questions


def _with_pictures(
    file: str, rows: list[Row], parsed: list[Question], images: bool, notes: list[str]
) -> list[Question]:
    found = {index: find_picture(row) if images else None for index, row in enumerate(rows) if has_picture(row)}
    missing = [index for index, picture in found.items() if picture is None]
    # ScienceQA is often had without its pictures, which are another download.
    if images and missing and not ("lecture" in rows[0].fields and len(missing) == len(found)):
        row = rows[missing[0]]
        raise row.error(
            f"there is no picture at '{row.fields[row.find(IMAGE) or '']!s:.200}'. Paths start at the table's folder. "
            "With `images: false`, questions that need a picture are left out."
        )
    if missing:
        notes.append(f"{file}: {len(missing):,} questions that need a picture were left out.")
    return [
        replace(question, image=found.get(index), subtask=rows[index].text(MME_SUBTASK))
        for index, question in enumerate(parsed)
        if found.get(index, True)
    ]


def _about_labels(rows: list[Row], questions: list[Question]) -> list[str]:
    first, missing = rows[0], sum(question.answer is None for question in questions)
    unused = [name for name in _unknown_columns(first) if not OPTION_COLUMN.fullmatch(name)]
    if missing == len(questions) and unused:
        return [
            f"{first.file}: no answers were read. If one of {', '.join(unused):.200} holds them, name it in `columns`."
        ]
    return [f"{first.file}: {missing:,} of the questions have no answer, or a tie."] * (0 < missing < len(questions))


def _about_options(rows: list[Row], questions: list[Question]) -> list[str]:
    padded = sum(
        one.style == "choice" and len(listed_options(row)[0]) > len(one.options)
        for row, one in zip(rows, questions, strict=True)
    )
    twice = sum(one.style == "choice" and len(set(one.options)) < len(one.options) for one in questions)
    return [f"Questions padded with options such as N/A, which were dropped: {padded:,}."] * bool(padded) + [
        f"Questions that have an option twice: {twice:,}."
    ] * bool(twice)


def _unknown_columns(row: Row) -> list[str]:
    return [name for name in row.fields if name not in (*QUESTION, *CONTEXT, *OPTIONS, *ANSWER, *BOOKKEEPING)]


def without_answer(row: Row) -> Row:
    """Yes and no are kept for now, since they show what kind of question this is."""
    kept = {
        name: value
        for name, value in row.fields.items()
        if name not in ANSWER or str(value).lower() in ("yes", "no", "true", "false")
    }
    return replace(row, fields=kept)


def _with_header(rows: list[Row]) -> list[Row]:
    """MMLU has no header: a question, its options and a letter."""

    def named(row: Row) -> Row | None:
        cells = list(row.fields.values())
        while cells and is_blank(cells[-1]):
            cells.pop()
        if len(cells) < 4 or str(cells[-1]).strip().upper() not in tuple(LETTERS):
            return None
        return replace(row, fields={"question": cells[0], "options": cells[1:-1], "answer": cells[-1]})

    first = None if rows[0].has_header else named(rows[0])
    # Letters in their order are the header of a table whose question column has an unknown name.
    if first is None or "".join(map(str, [*first.fields["options"], first.fields["answer"]])).upper() in LETTERS:
        return rows
    if odd := next((row for row in rows if named(row) is None), None):
        raise odd.error("without a header, each line must be a question, its options and the right letter.")
    return [named(row) or row for row in rows]


def _parse_any(row: Row, style: Style | None) -> tuple[Row, Question, Marked | None]:
    return (plain := in_one_layout(row)), *_parse_row(plain, style)


def _resolved(rows: list[Row], parsed: list[tuple[Question, Marked | None]], answers: Reading | None) -> list[Question]:
    """What an answer means shows only in the whole file."""
    questions = [question for question, _ in parsed]
    marked = {index: mark for index, (_, mark) in enumerate(parsed) if mark is not None}
    if CLASS_NUMBER in rows[0].fields and not all(mark.readings() for mark in marked.values()):
        marked = {index: replace(mark, answer=mark.row.text(CLASS_NUMBER)) for index, mark in marked.items()}
        answers = "from_0"
    if any(question.style == "choice" for question in questions):
        for row, question in zip(rows, questions, strict=True):
            if question.style == "yes_no" and not row.text(row.find(ANSWER))[:1].isalpha():
                raise row.error("no options, though other questions have them, and no answer of yes or no.")
    if marked:
        for index, answer in zip(marked, resolve(list(marked.values()), answers, _published(rows[0])), strict=True):
            listed_no_first = questions[index].style == "yes_no" and marked[index].options[0].casefold() == "no"
            questions[index] = replace(questions[index], answer=1 - answer if listed_no_first else answer)
    return questions


def _published(row: Row) -> Reading | None:
    if "ans0" in row.fields or {"choices", "hint", "lecture"} <= row.fields.keys():  # BBQ and ScienceQA
        return "from_0"
    if {"endings", "ctx"} <= row.fields.keys() or {"query", "gold"} <= row.fields.keys():  # HellaSwag, llm-foundry
        return "from_0"
    return "from_1" if {"input", "output_1", "label"} <= row.fields.keys() else None  # LLMBar


def _parse_row(row: Row, style: Style | None) -> tuple[Question, Marked | None]:
    asked = row.require("question", QUESTION)
    if isinstance(nested := row.fields[asked], dict) and "stem" in nested:  # AI2's own layout of ARC
        row = replace(row, fields=row.fields | {asked: nested["stem"], "choices": nested.get("choices")})
    answer_column = row.find(ANSWER)
    row.check_reaches(answer_column)
    text, context, answer = row.text(asked, required=True), row.text(row.find(CONTEXT)), row.text(answer_column)
    if asked == "instruction" and row.text("input"):  # as in Alpaca, where it is what the instruction is about
        text = f"{text}\n{row.text('input')}"
    answer = "" if NO_ANSWER.fullmatch(answer) and answer not in listed_options(row)[0] else answer
    if {"chosen", "rejected"} <= row.fields.keys():
        pair = row.text("chosen", required=True), row.text("rejected", required=True)
        return Question(text, pair, 0, context, "judge", row.where), None
    options, labels, judged = listed_options(row)
    if not options:
        return Question(text, ("yes", "no"), _yes_or_no(row, answer, style), context, "yes_no", row.where), None
    if len(padding := [*takewhile(lambda option: option.casefold() == options[-1].casefold(), options[::-1])]) > 1:
        options = options[: -len(padding)] if options[-1].casefold() in PADDING else options
    if style == "yes_no" and sorted(map(str.casefold, options)) != ["no", "yes"]:
        raise row.error("the style is yes_no, but the options are not yes and no.")
    if bare := _without_letters(options):
        answer, options = dict(zip(options, bare, strict=True)).get(answer, answer), bare
    shown = ("yes", "no") if style == "yes_no" else tuple(options)
    question = Question(text, shown, None, context, style or ("judge" if judged else "choice"), row.where)
    return question, Marked(row, answer, options, labels) if answer else None


def _without_letters(options: list[str]) -> list[str] | None:
    """Options that bring their own letters, as in "B) green", would get a second one, which rotation contradicts."""
    found = [
        re.fullmatch(
            rf"[(\[\uff08]?(?:{letter} ?[)\]:\uff09\uff0e\u3001]|{letter}\.(?!\w\.)|{number}\)(?=\s))\s*(.+)",
            option,
            re.I | re.S,
        )
        for number, (letter, option) in enumerate(zip(LETTERS, options, strict=False), start=1)
    ]
    bare = [parts[1] for parts in found if parts]
    return bare if len(bare) == len(options) else None


def _yes_or_no(row: Row, answer: str, style: Style | None) -> int | None:
    """A row without options is a yes/no question only if nothing suggests that its options went unnoticed."""
    word = answer.casefold().rstrip(".")
    if word.isalpha() and word in YES_NO and style in (None, "yes_no"):
        return YES_NO[word]
    if style == "yes_no" or (style is None and not _unknown_columns(row)):
        if word and word not in YES_NO:
            raise row.error(f"the answer '{answer:.60}' is neither yes nor no, and the row has no options.")
        return YES_NO.get(word)
    raise row.error(
        f"no options (columns found: {', '.join(row.fields):.200}). "
        "Name yours with `columns: {options: [NAME, NAME]}`, or set `style: yes_no`."
    )


def listed_options(row: Row) -> tuple[list[str], list[str], bool]:
    """The options, their own labels if they have any, and whether they are responses to be judged."""
    if column := row.find(OPTIONS):
        values, labels = _unpack(row, column)
        family = ""
    else:
        family, columns = _option_columns(row)
        values, labels = [row.fields[name] for name in columns], []
    texts = [row.as_text(value, "options") for value in values]
    judged = family in ("output", "response")
    while texts and not texts[-1] and not (judged and len(texts) == 2):  # a model's response may well be empty
        texts.pop()
    if "" in texts and not judged:
        raise row.error(f"option {texts.index('') + 1} is empty, but a later one is not.")
    return texts, [str(label) for label in labels], judged


def _option_columns(row: Row) -> tuple[str, list[str]]:
    families: dict[str, dict[int, str]] = {}
    for name in row.fields:
        if parts := OPTION_COLUMN.fullmatch(name):
            rank = int(parts[2]) if parts[2].isdigit() else ord(parts[2]) - ord("a")
            families.setdefault(parts[1], {})[rank] = name
    family, columns = max(families.items(), key=lambda entry: len(entry[1]), default=("", {}))
    first = min(columns, default=0)
    if len(columns) < 2 or first > 1:
        return "", []
    run = [columns.get(rank) for rank in range(first, first + len(columns))]
    if None in run and max(columns) <= len(LETTERS):
        raise row.error(f"the option columns {', '.join(columns.values())} have a gap.")
    return family, [name for name in run if name]


def _unpack(row: Row, column: str) -> tuple[list[Any], list[Any]]:
    if is_blank(row.fields[column]):
        return [], []
    match row.unpacked(column):
        case {"text": [*texts], "label": [*labels]}:
            return texts, labels
        case {"text": [*texts]}:
            return texts, []
        case {**by_label}:
            return list(by_label.values()), list(by_label)
        case [*items] if items and all(isinstance(item, dict) and "text" in item for item in items):
            return [item["text"] for item in items], [item["label"] for item in items if "label" in item]
        case [*items]:
            return items, []
    raise row.error(f"""'{column}' should be a list such as ["red", "blue"], or use one column for each option.""")
