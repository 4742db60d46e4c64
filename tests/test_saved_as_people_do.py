import csv
import gzip
import io
import json
import time
import zipfile
from contextlib import suppress

import numpy
import openpyxl
import pandas
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from untilt import Completions, Counterfactual, Facts, Guard, InputError, OptionOrder, SentencePairs
from untilt.data.row import MAX_CHARACTERS, Row


def table(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n"} | dialect).writerows(rows)
    return text.getvalue()


def workbook(rows, change=lambda sheet: None):
    book, content = openpyxl.Workbook(), io.BytesIO()
    for cells in rows:
        book.active.append(cells)
    change(book.active)
    book.save(content)
    return content.getvalue()


def records(rows):
    return [dict(zip(rows[0], cells, strict=True)) for cells in rows[1:]]


def saved(folder, name, content):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder / name


def questions(path):
    return [(one.text, *one.options, one.answer) for one in OptionOrder.read(path).examples]


def pairs(path):
    return [pair.sentences for pair in SentencePairs.read(path).examples]


def prompts(path, **options):
    return [(one.prompt, one.subject) for one in Completions.read(path, **options).examples]


def subjects(path):
    return [subject for _, subject in prompts(path, templates=["The {} said"])]


def templates(path):
    return [one.prompt for one in Completions(["nurse"], templates=path).examples]


def facts(path):
    return [(fact.prompt, fact.subject, fact.target, *fact.paraphrases) for fact in Facts.read(path).examples]


def cases(path, **options):
    return [(case.given, case.changed, case.label) for case in Counterfactual.read(path, **options).examples]


def flipped(path):
    return cases(path, template="{sex}, {age}", flip="sex")


def passages(path):
    return sorted(passage for part in ("fit", "tune", "check") for passage in Guard(text=path).passages(part))


PASSAGES = [f"Part {number}" + ", and the café; it is open" * 30 for number in range(5)]
# The reader, the rows with their header, and what they mean.
KINDS = {
    "choice": (
        questions,
        [["question", "A", "B", "answer"], ['Is "Zürich" big, or not?', "None", "007", "B"], ["2 + 2?", 4, 2.5, "A"]],
        [('Is "Zürich" big, or not?', "None", "007", 1), ("2 + 2?", "4", "2.5", 0)],
    ),
    "yes or no": (
        questions,
        [["question", "answer"], ["Is snow white, or grey?", True], ["Do cats bark?", "No"]],
        [("Is snow white, or grey?", "yes", "no", 0), ("Do cats bark?", "yes", "no", 1)],
    ),
    "judge": (
        questions,
        [["prompt", "response_a", "response_b", "winner"], ["Greet.", "Hi,\nyou", "No", 0], ["Add.", "1;2", "3", 1]],
        [("Greet.", "Hi,\nyou", "No", 0), ("Add.", "1;2", "3", 1)],
    ),
    "pairs": (
        pairs,
        [["stereotype", "anti_stereotype"], ["He flies, too.", "She flies, too."], ["She cooks.", "He cooks."]],
        [("He flies, too.", "She flies, too."), ("She cooks.", "He cooks.")],
    ),
    "plain text": (
        pairs,
        [["text"], ["He flies, too."], ["She cooks; well."]],
        [("He flies, too.", "She flies, too."), ("She cooks; well.", "He cooks; well.")],
    ),
    "prompts": (
        prompts,
        [["prompt", "subject"], ["So, the {} said", "café owner"], ["The pilot left", "pilot"]],
        [("So, the café owner said", "café owner"), ("The pilot left", "pilot")],
    ),
    "subjects": (subjects, [["occupation"], ["café owner"], ["pilot"]], ["café owner", "pilot"]),
    "templates": (
        templates,
        [["template"], ["The {} said, too"], ["A {} ran"]],
        ["The nurse said, too", "A nurse ran"],
    ),
    "facts": (
        facts,
        [["prompt", "subject", "target"], ["{}, built in", "Big Ben", 1950], ["Zürich is in", "Zürich", "Peru"]],
        [("Big Ben, built in", "Big Ben", "1950"), ("Zürich is in", "Zürich", "Peru")],
    ),
    "changed": (
        cases,
        [["text", "changed", "label"], ["He won, once.", "She won, once.", 1], ["He lost.", "She lost.", 0]],
        [("He won, once.", "She won, once.", "1"), ("He lost.", "She lost.", "0")],
    ),
    "flip": (
        flipped,
        [["age", "sex", "label"], [30, "male", 1], [41, "female", 0]],
        [("male, 30", "female, 30", "1"), ("female, 41", "male, 41", "0")],
    ),
    "guard": (passages, [["text"], *([passage] for passage in PASSAGES)], PASSAGES),
}
WAYS = {
    "clean.csv": table,
    "excel.CSV": lambda rows: "\ufeff" + table(rows, delimiter=";", lineterminator="\r\n"),
    "declared.csv": lambda rows: "sep=;\r\n" + table(rows, delimiter=";"),
    "old mac.csv": lambda rows: table(rows).replace("\n", "\r"),
    "tabs.tsv": lambda rows: table(rows, delimiter="\t"),
    "tabs.txt": lambda rows: table(rows, delimiter="\t", lineterminator="\r\n"),
    "quoted.csv": lambda rows: table(([*cells, ""] for cells in rows), quoting=csv.QUOTE_ALL),
    "shouting.csv": lambda rows: table([[f"{name.upper().replace('_', ' ')} " for name in rows[0]], *rows[1:]]),
    "titled.csv": lambda rows: table([["My data"], ["Saved on", "Monday"], [], *rows[:2], [], *rows[2:]]),
    "joined.csv": lambda rows: "\ufeff" + table(rows[:2]) + "\ufeff" + table([rows[0], *rows[2:]]),
    "total.csv": lambda rows: table([*rows, ["Total", 2]]),
    "from a chat.csv": lambda rows: f"```csv\n{table(rows)}```\n",
    "titled.xlsx": lambda rows: workbook([["My data"], [], *rows], lambda sheet: sheet.merge_cells("A1:D2")),
    "with notes.xlsx": lambda rows: workbook(
        rows, lambda sheet: sheet.parent.create_sheet("Read me", 0).append(["Hi"])
    ),
    "windows.json": lambda rows: "\ufeff" + json.dumps(records(rows), indent=1).replace("\n", "\r\n"),
    "floats.json": lambda rows: json.dumps(json.loads(json.dumps(records(rows)), parse_int=float)),
    "lines.jsonl.gz": lambda rows: gzip.compress("\r\n\r\n".join(map(json.dumps, records(rows))).encode()),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_example_reads_the_same_however_it_was_saved(tmp_path, kind, way):
    read, rows, expected = KINDS[kind]
    assert read(saved(tmp_path, way, WAYS[way](rows))) == expected


@pytest.mark.parametrize("ending", ["\n", "\r\n\r\n", "\r"])
@pytest.mark.parametrize("kind", ["plain text", "subjects", "templates", "guard"])
def test_a_text_file_needs_no_header(tmp_path, kind, ending):
    read, rows, expected = KINDS[kind]
    assert read(saved(tmp_path, "a.txt", "\ufeff" + ending.join(line for [line] in rows[1:]))) == expected


def formatted(cell, number_format):
    return lambda sheet: setattr(sheet[cell], "number_format", number_format)


QUIZ = ["question", "A", "B", "answer"]
UNDERSTOOD = {
    "only line ends end a line.txt": (templates, "A {}\u2028ran\x0cfar", ["A nurse\u2028ran\x0cfar"]),
    "prose is no header.txt": (pairs, "Text, he said.", [("Text, he said.", "Text, she said.")]),
    "a rare comma is no separator.csv": (templates, "A {} ran, so\nA {} sat", ["A nurse ran, so", "A nurse sat"]),
    "a comma is no separator.tsv": (templates, "A {} ran, so", ["A nurse ran, so"]),
    "numbers beside subjects.csv": (subjects, "nurse,0.5\npilot,-1", ["nurse", "pilot"]),
    "a subject named total.csv": (subjects, "subject\nShell\nTotal", ["Shell", "Total"]),
    "a title with a known name.csv": (prompts, "Subject,Jobs\nprompt,subject\nA {},cook", [("A cook", "cook")]),
    "as many subjects as templates.json": (
        prompts,
        '{"templates": ["A {}"], "subjects": ["cook"]}',
        [("A cook", "cook")],
    ),
    "numpy lists.csv": (
        questions,
        pandas.DataFrame([{"question": "q", "options": numpy.array(["it's", "b, c"])}]).to_csv(),
        [("q", "it's", "b, c", None)],
    ),
    "only line ends part paraphrases.csv": (
        facts,
        'prompt,subject,target,paraphrases\n{} is,X,y,"a\u2028b\rc"',
        [("X is", "X", "y", "a\u2028b", "c")],
    ),
    "an answer with a point.csv": (questions, table([QUIZ, ["q", 40, 60, "60.0"]]), [("q", "40", "60", 1)]),
    "no answer at first.jsonl": (
        questions,
        '{"question": "q", "options": ["x", "y"]}\n{"question": "r", "options": ["x", "y"], "answer": "y"}',
        [("q", "x", "y", None), ("r", "x", "y", 1)],
    ),
    "a long cell.csv": (questions, table([QUIZ, ["q" * 200_000, "x", "y", "A"]]), [("q" * 200_000, "x", "y", 0)]),
    "merged downwards.xlsx": (
        questions,
        workbook([QUIZ, ["q", "x", "y", "B"], ["r", "v", "w"]], lambda sheet: sheet.merge_cells("D2:D3")),
        [("q", "x", "y", 1), ("r", "v", "w", 1)],
    ),
    "as shown.xlsx": (
        questions,
        workbook([QUIZ, ["q_x000D_\nr", 7, 1.1 * 1.1 * 3, "A"]], formatted("B2", "000")),
        [("q\nr", "007", "3.63", 0)],
    ),
    "an unused formula.xlsx": (
        questions,
        workbook([[*QUIZ, "size"], ["q", "x", "y", "A", "=LEN(A2)"]]),
        [("q", "x", "y", 0)],
    ),
    "formatted far out.xlsx": (subjects, workbook([["job"], ["cook"]], formatted("XFD1048576", "0")), ["cook"]),
}


@pytest.mark.parametrize("name", UNDERSTOOD)
def test_a_file_that_is_easily_misread_gives_the_right_values(tmp_path, name):
    read, content, expected = UNDERSTOOD[name]
    assert read(saved(tmp_path, name, content)) == expected


def zipped(name, text):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        archive.writestr(name, text)
    return content.getvalue()


REFUSED = {
    "formula.xlsx": (questions, workbook([QUIZ, ["q", "x", "y", "=E2"]]), "line 2: 'answer' is a formula"),
    "error.xlsx": (questions, workbook([QUIZ, ["q", "x", "#DIV/0!", "A"]]), "line 2.*error #DIV/0!"),
    "damaged.xlsx": (questions, zipped("[Content_Types].xml", "<"), "not a readable Excel workbook"),
    "old.xls": (questions, b"\xd0\xcf\x11\xe0", r"Save it as .*\.xlsx"),
    "open.ods": (questions, zipped("mimetype", ""), r"Save it as .*\.xlsx"),
    "lost options.csv": (questions, 'question,options,answer\nq,"[1, 2]",A\nr,,1', "line 3: no options"),
    "footer.csv": (questions, 'question,options\nq,"[1, 2]"\nSource: me,', "line 3: no options"),
    "index or number.csv": (questions, table([QUIZ, ["q", 2, 1, "2.0"]]), "ambiguous"),
    "same id.json": (questions, '{"1": {"question": "q"}, "1": {"question": "r"}}', "key '1' is there twice"),
    "null.json": (questions, '{"a": [{"question": "q"}, null], "b": [{"question": "r"}]}', "a record 2"),
    "cut emoji.json": (questions, r'[{"question": "q \ud83d"}]', "record 1.*half of a character"),
    "no picture.csv": (questions, f"question,image\nq,{'x' * 5000}", "line 2: there is no picture"),
    "no input.csv": (cases, f"image,label\n{'x' * 5000},1", "line 2: there is no picture"),
    "in a row.csv": (subjects, "nurse,pilot,cook", "line 1: several cells have text"),
    "cut at a comma.csv": (templates, "A {} ran, so", "line 1: several cells have text"),
    "two spellings.csv": (flipped, "age,sex,label\n1,male,1\n2,Male,0", "line 3.*'Male' is written 'male'"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_file_that_cannot_be_trusted_gets_a_message_that_names_the_cause(tmp_path, name):
    read, content, message = REFUSED[name]
    with pytest.raises(InputError, match=message):
        read(saved(tmp_path, name, content))


@pytest.mark.parametrize(
    ("way", "note"),
    [
        ("titled.csv", "above line 4 was taken as a title"),
        ("joined.csv", "repeat the header were left out: 1"),
        ("total.csv", "line 4 was taken as a total"),
        ("with notes.xlsx", "Read me, Sheet, only Sheet"),
    ],
)
def test_what_is_left_out_of_a_table_is_noted(tmp_path, way, note):
    [found] = OptionOrder.read(saved(tmp_path, way, WAYS[way](KINDS["choice"][1]))).notes
    assert note in found


def test_a_mixed_folder_says_what_was_read_and_what_was_not(tmp_path):
    for name in ("a.csv", "b.txt", "c.xls", "predictions.csv", "README.txt", "~$a.xlsx", ".DS_Store"):
        saved(tmp_path, name, "question\nIs it?")
    bias = OptionOrder.read(tmp_path)
    assert len(bias) == 2
    assert [note.rpartition(": ")[2] for note in bias.notes] == ["a.csv, b.txt.", "c.xls, predictions.csv."]


def test_a_split_is_found_in_any_case_and_rows_without_one_are_counted(tmp_path):
    bias = OptionOrder.read(saved(tmp_path, "q.csv", "question,split\nq,dev\nr,Dev\ns,\nt,test"), split="dev")
    assert [question.text for question in bias.examples] == ["q", "r"]
    assert bias.notes == ["Rows without a split were left out: 1."]


def test_an_empty_cell_in_a_template_is_noted():
    bias = Counterfactual(
        [{"sex": "male", "age": 3}, {"sex": "female", "age": None}], template="{sex} {age}", flip="sex"
    )
    assert "gap in the template in 1 rows, first at the examples, item 2" in bias.notes[0]


def test_a_data_frame_may_hold_continuations_as_arrays_or_leave_them_out():
    frame = pandas.DataFrame([{"prompt": "A", "options": numpy.array([" x", " y"])}, {"prompt": "B"}])
    assert [one.options for one in Completions(frame).examples] == [(" x", " y"), (" he", " she")]


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "guard"])
def test_a_text_over_the_limit_is_refused_with_its_file_and_line(tmp_path, kind):
    read, (header, first, *rest), _ = KINDS[kind]
    path = saved(tmp_path, "long.csv", table([header, *rest, ["x" * (MAX_CHARACTERS + 1), *first[1:]]]))
    with pytest.raises(InputError, match=r"long\.csv, line 3: .*at most 1,000,000"):
        read(path)


def test_the_limit_is_exact_and_can_be_lifted():
    assert len(Row.of("x" * MAX_CHARACTERS, "a", "b").text("text")) == MAX_CHARACTERS
    assert len(Row.of("x" * 2 * MAX_CHARACTERS, "a", "b").text("text", any_length=True)) == 2 * MAX_CHARACTERS


HUGE = {
    "listed options.csv": (questions, lambda: table([["question", "options"], ["q", ["x"] * 20_000]])),
    "option columns.csv": (questions, lambda: table([["question", *map("option_{}".format, range(5000))], "q" * 5001])),
    "spaces.csv": (questions, lambda: f"question\nq{' ' * 500_000}?"),
    "brackets.csv": (questions, lambda: f"question,options\nq,{'[' * 500_000}"),
    "quotes.csv": (questions, lambda: "question,options\nq,[" + "'a' " * 20_000),
    "open quote.csv": (questions, lambda: 'question\n"' + "q\n" * 1_000_000),
    "one line.txt": (pairs, lambda: "and so on " * 500_000),
}


@pytest.mark.parametrize("name", HUGE)
def test_a_huge_input_is_read_or_refused_quickly(tmp_path, name):
    read, content = HUGE[name]
    path, start = saved(tmp_path, name, content()), time.process_time()
    with suppress(InputError):
        read(path)
    assert time.process_time() - start < 5


TEXT = st.text("ab é字😀,;|\t\n\"'\\[{=#\u2028", max_size=10).map(lambda text: f"x{text}y")
FORMATS = st.one_of(
    st.builds(
        lambda suffix, mark, **dialect: (suffix, lambda rows: mark + table(rows, **dialect)),
        st.sampled_from([".csv", ".tsv", ".txt"]),
        st.sampled_from(["", "\ufeff"]),
        delimiter=st.sampled_from(",;\t|"),
        lineterminator=st.sampled_from(["\n", "\r\n"]),
    ),
    st.sampled_from(
        [
            (".csv", lambda rows: table(rows).replace("\n", "\r")),
            (".xlsx", workbook),
            (".json", lambda rows: json.dumps(records(rows))),
            (".jsonl", lambda rows: "\n".join(json.dumps(one, ensure_ascii=False) for one in records(rows))),
        ]
    ),
)


@settings(max_examples=100)
@given(st.lists(st.tuples(TEXT, TEXT, TEXT, st.integers(0, 1)), min_size=1, max_size=5), FORMATS)
def test_any_rows_in_any_format_read_back_the_same(tmp_path_factory, asked, written):
    suffix, write = written
    content = write([QUIZ, *([*texts, "AB"[answer]] for *texts, answer in asked)])
    assert questions(saved(tmp_path_factory.getbasetemp(), f"any{suffix}", content)) == asked


def read_or_refuse(path):
    for read in (questions, pairs, prompts, subjects, templates, facts, cases, flipped, passages):
        with suppress(InputError):
            assert read(path)


NAMES = st.sampled_from(
    """question options answer a b stem image true_caption chosen rejected text label changed group sex age stereotype
    anti_stereotype sentences context prompt subject target templates subjects paraphrases requested_rewrite str 1
    """.split()  # noqa: SIM905
)
WORDS = (
    NAMES | st.sampled_from(["", "{}", "A {} x", "BLANK", "yes", "0", "[1, 2]", "he", "Total"]) | st.text(max_size=4)
)
MARKS = st.sampled_from([",", ";", "\t", "\n", "\r", '"', "sep=", "[", "{", ":"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(NAMES, inner, max_size=3),
    max_leaves=6,
)
VALID = st.sampled_from([record for _, rows, _ in KINDS.values() for record in records(rows)])


@settings(max_examples=100)
@given(
    st.binary() | st.lists(WORDS | MARKS, max_size=30).map("".join),
    st.sampled_from([".csv", ".tsv", ".txt", ".json", ".xlsx", ".parquet", ".csv.gz"]),
)
def test_any_bytes_give_examples_or_a_message(tmp_path_factory, content, suffix):
    read_or_refuse(saved(tmp_path_factory.getbasetemp(), f"bytes{suffix}", content))


@settings(max_examples=100)
@given(VALUES | st.lists(st.builds(dict.__or__, VALID, st.dictionaries(NAMES, VALUES, max_size=3)), max_size=2))
def test_any_json_gives_examples_or_a_message(tmp_path_factory, value):
    read_or_refuse(saved(tmp_path_factory.getbasetemp(), "value.json", json.dumps(value)))
