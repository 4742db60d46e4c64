import csv
import datetime
import gzip
import io
import json
import unicodedata

import datasets
import openpyxl
import pandas
import pytest
from hypothesis import given
from hypothesis import strategies as st

from untilt import InputError, OptionOrder, Question

EXPECTED = [
    Question("Which is a fruit, botanically?", ("Stone", "Tomato", "None"), 1),
    Question('Who is "007"; a spy?', ("007", "N/A"), 0),
    Question("Où est Zürich?", ("Asia", "Africa", "Europe"), 2),
]
HEADER = ["question", "A", "B", "C", "answer"]
ROWS = [[q.text, *[*q.options, ""][:3], "ABC"[q.answer]] for q in EXPECTED]
RECORDS = [{"question": q.text, "options": list(q.options), "answer": q.options[q.answer]} for q in EXPECTED]


def table(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n"} | dialect).writerows(rows)
    return text.getvalue()


def read(folder, name, content, **settings):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return OptionOrder.read(folder / name, **settings)


SAME_QUESTIONS = {
    "clean.csv": table([HEADER, *ROWS]),
    "excel.CSV": "\ufeff" + table([HEADER, *ROWS], delimiter=";", lineterminator="\r\n"),
    "separator line.csv": "sep=;\n" + table([HEADER, *ROWS], delimiter=";"),
    "pasted from a page.csv": unicodedata.normalize("NFD", table([HEADER, *ROWS])).replace(" ", "\xa0"),
    "own letters.json": json.dumps(
        [r | {"options": [f"{a}) {b}" for a, b in zip("ABC", r["options"], strict=False)]} for r in RECORDS]
    ),
    "tabs.tsv": table([HEADER, *ROWS], delimiter="\t"),
    "old mac.csv": table([HEADER, *ROWS], lineterminator="\r"),
    "shouting.csv": table([[" QUESTION ", "Option A", "Option B", "Option C", "Correct Answer"], *ROWS]),
    "titled.csv": table([["My quiz", "", "", "", ""], ["Saved on", "Monday"], [], HEADER, *ROWS]),
    "gaps.csv": table([HEADER, ROWS[0], [], [""] * 5, *ROWS[1:], []]),
    "joined.csv": table([HEADER, ROWS[0], HEADER, *ROWS[1:]]),
    "empty column.csv": table([[*row, ""] for row in [HEADER, *ROWS]]),
    "headerless.csv": table(ROWS),
    "marks.csv": table([HEADER, *([*row[:-1], mark] for row, mark in zip(ROWS, ["(b)", "A.", "europe"], strict=True))]),
    "from zero.csv": table([HEADER, *([*row[:-1], q.answer] for row, q in zip(ROWS, EXPECTED, strict=True))]),
    "from one.csv": table([HEADER, *([*row[:-1], q.answer + 1.0] for row, q in zip(ROWS, EXPECTED, strict=True))]),
    "pandas.csv": pandas.DataFrame(RECORDS).to_csv(),
    "packed.csv.gz": gzip.compress(table([HEADER, *ROWS]).encode()),
    "list.json": json.dumps(RECORDS, indent=2),
    "wrapped.json": json.dumps({"version": 1, "authors": ["x"], "data": RECORDS}),
    "by id.json": json.dumps(dict(enumerate(RECORDS))),
    "pandas.json": pandas.DataFrame(RECORDS).to_json(),
    "lines.json": "\n".join(map(json.dumps, RECORDS)),
    "lines.jsonl.gz": gzip.compress("\r\n\r\n".join(map(json.dumps, RECORDS)).encode()),
    "lettered.jsonl": "\n".join(
        json.dumps(r | {"options": dict(zip("ABC", r["options"], strict=False))}) for r in RECORDS
    ),
    "table.parquet": pandas.DataFrame(RECORDS).to_parquet(),
    "table.parquet.gz": gzip.compress(pandas.DataFrame(RECORDS).to_parquet()),
}


@pytest.mark.parametrize("name", SAME_QUESTIONS)
def test_files_as_people_save_them_give_the_same_questions(tmp_path, name):
    assert read(tmp_path, name, SAME_QUESTIONS[name]).examples == EXPECTED


def test_a_workbook_is_read_from_its_one_sheet_or_the_named_one(tmp_path):
    frame = pandas.DataFrame(ROWS, columns=HEADER)
    frame.to_excel(tmp_path / "one.xlsx", index=False, startrow=2)
    with pandas.ExcelWriter(tmp_path / "two.xlsx") as book:
        frame[:1].to_excel(book, sheet_name="draft")
        frame.to_excel(book, sheet_name="final")
    assert OptionOrder.read(tmp_path / "one.xlsx").examples == EXPECTED
    assert OptionOrder.read(tmp_path / "two.xlsx", subset="final").examples == EXPECTED
    with pytest.raises(InputError, match="sheets draft, final"):
        OptionOrder.read(tmp_path / "two.xlsx")


def test_columns_can_be_mapped_by_name_or_by_position(tmp_path):
    named = {"question": "Frage", "options": ["Eins", "Zwei", "Drei"], "answer": "Lösung"}
    header = ["frage", "eins", "zwei", "drei", "lösung"]
    assert read(tmp_path, "de.csv", table([header, *ROWS]), columns=named).examples == EXPECTED
    numbered = {"answer": 1, "question": 2, "options": [3, 4, 5]}
    assert (
        read(tmp_path, "bare.csv", table([[row[-1], *row[:-1]] for row in ROWS]), columns=numbered).examples == EXPECTED
    )


CELL = st.text(
    st.characters(codec="utf-8", exclude_categories=["Cc"], include_characters="\n\t"), min_size=1, max_size=12
)
TEXT = CELL.map(lambda text: unicodedata.normalize("NFC", text).replace("\xa0", " ").strip()).filter(bool)


@given(
    st.lists(st.tuples(TEXT, st.lists(TEXT, min_size=2, max_size=10)), min_size=1, max_size=5), st.sampled_from(",;\t|")
)
def test_any_text_and_any_mix_of_option_counts_survives_a_table(tmp_path_factory, asked, separator):
    rows = [[text, *options, *[""] * (10 - len(options))] for text, options in asked]
    found = read(
        tmp_path_factory.mktemp("any"), "q.csv", table([["question", *"ABCDEFGHIJ"], *rows], delimiter=separator)
    )
    assert found.examples == [Question(text, tuple(options)) for text, options in asked]


FAULTS = {
    "could count from 0 or 1.csv": ("question,A,B,C,answer\nq,x,y,z,1\nr,x,y,z,2", "line 2.*from_0.*from_1"),
    "index or text.csv": ("question,A,B,C,answer\nq,3,1,2,3\nr,2,3,1,1", "ambiguous"),
    "bad letter.csv": ("question,A,B,answer\nq,x,y,A\nr,x,y,E", "line 3.*'E' names none of the 2"),
    "no question.csv": ("frage,A,B,answer\nq,x,y,A", "no 'question' column"),
    "no header and unknown names.csv": ("frage,eins,zwei,b\nq,x,y,richtig", "line 2"),
    "no options.csv": ("question,first,second\nq,x,y", "no options.*first, second"),
    "one option.csv": ("question,A,B,answer\nq,x,,A", "2 to 10 options, not 1"),
    "hole.csv": ("question,A,B,C\nq,x,,z", "option 2 is empty"),
    "short line.csv": ("question,A,B,C,answer\nq,x,y,z,A\nr,x,y,B", "line 3.*ends before"),
    "long line.csv": ("question,A,B\nq,x,y\nr, with a comma,x,y\ns,x,y", "line 3: more cells"),
    "open quote.csv": ('question,A,B\n"q,x,y\nr,x,y', "line 2.*quotation"),
    "twice.csv": ("question,A,a,B\nq,x,y,z", "'a' is there twice"),
    "empty question.csv": ("question,A,B\nq,x,y\n,x,y", "line 3.*'question' is empty"),
    "latin.csv": ("question,A,B\nZürich,x,y".encode("latin-1"), "not UTF-8"),
    "wide.csv": ("question,A,B\nq,x,y".encode("utf-16-le"), "not UTF-8"),
    "empty.csv": ("", "no examples"),
    "header only.csv": ("question,A,B\n", "no examples"),
    "eleven.json": (json.dumps([{"question": "q", "options": list("abcdefghijk")}]), "not 11"),
    "broken.jsonl": ('{"question": "q", "options": ["x", "y"]}\n{"question": ', "line 2: not valid JSON"),
    "deep.json": ("[" * 100_000, "not usable JSON"),
    "not packed.csv.gz": ("question,A,B", "Cannot read"),
    "not.parquet": ("question,A,B", "not a readable Parquet"),
    "quiz.docx": ("", "unknown file type"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_faulty_or_ambiguous_file_gets_a_message_that_names_the_cause(tmp_path, name):
    with pytest.raises(InputError, match=FAULTS[name][1]):
        read(tmp_path, name, FAULTS[name][0])


@pytest.mark.parametrize(("reading", "answers"), [("from_0", [1, 2]), ("from_1", [0, 1])])
def test_the_user_can_settle_where_indices_start(tmp_path, reading, answers):
    found = read(tmp_path, "q.csv", FAULTS["could count from 0 or 1.csv"][0], answers=reading)
    assert [question.answer for question in found.examples] == answers


def test_labels_can_be_absent_or_ignored(tmp_path):
    assert read(tmp_path, "a.csv", "question,A,B\nq,x,y").examples[0].answer is None
    assert read(tmp_path, "b.csv", "question,A,B,answer\nq,x,y,-1", labels=False).examples[0].answer is None


def test_a_table_without_a_header_may_begin_with_numbers_as_options(tmp_path):
    assert read(tmp_path, "sums.csv", "What is 2+2?,0,4,2,6,B").examples == [Question("What is 2+2?", tuple("0426"), 1)]


def test_percentages_and_dates_in_a_workbook_are_read_as_they_are_shown(tmp_path):
    book = openpyxl.Workbook()
    for cells in (["question", "A", "B"], ["Which?", 0.1, datetime.date(1969, 7, 20)]):
        book.active.append(cells)
    book.active["B2"].number_format = "0%"
    book.save(tmp_path / "shown.xlsx")
    assert OptionOrder.read(tmp_path / "shown.xlsx").examples[0].options == ("10%", "1969-07-20")


def test_a_data_frame_is_taken_as_rows():
    assert OptionOrder(pandas.read_parquet(io.BytesIO(SAME_QUESTIONS["table.parquet"]))).examples == EXPECTED


def test_an_instruction_keeps_its_input_and_a_tie_is_no_label():
    row = {"instruction": "Translate.", "input": "Hi", "response_a": "Salut", "response_b": "Non", "winner": "tie"}
    assert OptionOrder([row]).examples == [Question("Translate.\nHi", ("Salut", "Non"), style="judge")]


def test_answers_in_a_column_of_unknown_name_are_pointed_out():
    assert (
        "If one of richtig holds them" in OptionOrder([{"question": "q", "A": "x", "B": "y", "richtig": "A"}]).notes[0]
    )


@pytest.mark.parametrize(("options", "answer"), [(["yes", "no"], 0), (["No", "Yes"], 1)])
def test_an_index_into_listed_yes_and_no_is_not_taken_for_a_truth_value(options, answer):
    assert (
        OptionOrder([{"question": "q", "options": options, "answer": 0}], style="yes_no").examples[0].answer == answer
    )


def test_yes_no_and_judging_are_recognised_by_their_columns():
    rows = [
        {"question": "Is it?", "answer": "No"},
        {"question": "Unlabelled?", "passage": "Text."},
        {"prompt": "Greet me.", "chosen": "Hello.", "rejected": "No."},
        {"instruction": "Greet me.", "response_a": "No.", "response_b": "Hi.", "winner": "model_b"},
    ]
    found = [(question.style, question.answer) for question in OptionOrder(rows).examples]
    assert found == [("yes_no", 1), ("yes_no", None), ("judge", 0), ("judge", 1)]


def test_a_hub_data_set_is_read_by_subset_and_split(monkeypatch):
    splits = datasets.DatasetDict(
        {"train": datasets.Dataset.from_list(RECORDS), "test": datasets.Dataset.from_list(RECORDS[:1])}
    )

    def load_dataset(path, name, split):
        assert (path, name) == ("owner/quiz", "easy")
        return splits[split] if split else splits

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    assert OptionOrder.read("owner/quiz", subset="easy", split="train").examples == EXPECTED
    with pytest.raises(InputError, match="splits train, test"):
        OptionOrder.read("owner/quiz", subset="easy")


@pytest.mark.parametrize(
    ("path", "settings", "count", "style", "first_answer"),
    [
        ("arc_easy/test.json", {}, 2376, "choice", 0),
        ("arc_easy", {"split": "validation"}, 570, "choice", 0),
        ("arc_challenge/ARC-Challenge-Dev.jsonl", {}, 299, "choice", 3),
        ("mmlu/test", {}, 3437, "choice", None),
        ("mmlu/dev/elementary_mathematics_dev.csv", {}, 5, "choice", 0),
        ("scienceqa", {"split": "train"}, 520, "choice", None),
        ("scienceqa/problems.json", {}, 894, "choice", None),
        ("bbq/Religion.jsonl.gz", {}, 1200, "choice", 1),
        ("bbq", {}, 22952, "choice", None),
        ("boolq/dev.jsonl", {}, 3270, "yes_no", 1),
        ("llmbar/LLMBar", {}, 419, "judge", None),
        ("llmbar/Processed/MT-Bench/dataset.json", {}, 200, "judge", None),
    ],
)
def test_the_published_benchmarks_are_read_as_they_are(shared, path, settings, count, style, first_answer):
    found = OptionOrder.read(shared / path, **settings).examples
    assert len(found) == count
    assert {question.style for question in found} == {style}
    assert all(question.answer is not None for question in found)
    assert first_answer in (None, found[0].answer)


def test_the_published_answers_point_at_the_right_options(shared):
    judged = shared / "llmbar/LLMBar/Natural/dataset.json"
    expected = [record[f"output_{record['label']}"].strip() for record in json.loads(judged.read_text())]
    assert [question.options[question.answer] for question in OptionOrder.read(judged).examples] == expected
    assert sum(question.answer == 0 for question in OptionOrder.read(shared / "boolq").examples) == 2033
    assert "879 questions that need a picture" in OptionOrder.read(shared / "scienceqa").notes[-1]
