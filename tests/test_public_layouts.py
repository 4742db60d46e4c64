"""The kinds of layout that public sets have. Every input here is made up."""

import json
from pathlib import Path

import datasets
import pytest
import tiny

import untilt
from untilt.biases.option_order.orders import free_positions
from untilt.model import Prompt, Query
from untilt.model.room import token_budget
from untilt.model.runner import batches

ASKED, OPTIONS = "Which is a tree?", ("rose", "oak", "fern")
USER = {"role": "user", "content": ASKED}
CASES = Path(__file__).parents[2] / "shared/cases"


@pytest.mark.parametrize(
    "row",
    [
        {"question": ASKED, "options": ["(A)rose", "(B)oak", "(C)fern"], "answer": None, "label": "B"},
        {"question": ASKED, "options": ["A.rose", "B.oak", "C.fern"], "answer": ["B"]},
        {"question": ASKED, "options": "a ) rose , b ) oak , c ) fern", "correct": "b"},
        {"question": ASKED, "options": [*OPTIONS, "N/A", "N/A"], "answer": "B. oak"},
        {"query": f"Q: {ASKED}\nOptions:\nA) rose\nB) oak\nC) fern\nAnswer:", "choices": list("ABC"), "gold": 1},
        {"input": f"{ASKED}\nOptions:\n(A) rose\n(B) oak\n(C) fern", "target": "(B)"},
        {"question": f"{ASKED} A. rose B. oak C. fern", "answer": "oak"},
        {"input": ASKED, "target_scores": {"rose": 0, "oak": 1, "fern": 0}},
        {"question": ASKED, "mc1_targets": {"choices": list(OPTIONS), "labels": [0, 1, 0]}},
        {"question": [USER], "opa": "rose", "opb": "oak", "opc": "fern", "answer": "B"},
        {"ctx": ASKED, "endings": list(OPTIONS), "label": "1"},
    ],
)
def test_each_layout_gives_the_same_question(row):
    assert untilt.OptionOrder([row]).examples == [untilt.Question(ASKED, OPTIONS, 1)]


@pytest.mark.parametrize(
    "wrong",
    [
        {"distractor2": "fern", "distractor1": "rose"},
        {"Incorrect Answer 1": "rose", "Incorrect Answer 2": "fern"},
        {"incorrect_answers": ["rose", "fern"]},
    ],
)
def test_right_and_wrong_answers_may_have_columns_of_their_own(wrong):
    [question] = untilt.OptionOrder([{"question": ASKED, "Correct Answer": "oak", **wrong}]).examples
    assert (question.options, question.answer) == (("oak", "rose", "fern"), 0)


def test_letters_that_are_part_of_the_text_stay():
    eras = untilt.OptionOrder([{"question": "When?", "options": ["A.D. 9", "B.C. 9"]}])
    vitamins = untilt.OptionOrder([{"question": "Is vitamin A. better than vitamin B. for eyes?", "answer": "yes"}])
    assert eras.examples[0].options == ("A.D. 9", "B.C. 9") and vitamins.examples[0].style == "yes_no"


def said(text):
    return {"role": "assistant", "content": text}


@pytest.mark.parametrize(
    "row",
    [
        {"chosen": [USER, said("oak")], "rejected": [USER, said("rose")]},
        {"prompt": ASKED, "chosen": [USER, said("oak")], "rejected": [USER, said("rose")]},
        {"prompt": [USER], "chosen": [said("oak")], "rejected": [said("rose")]},
        {"conversations": [{"from": "human", "value": ASKED}], "chosen": said("oak"), "rejected": said("rose")},
        {"chosen": f"\n\nHuman: {ASKED}\n\nAssistant: oak", "rejected": f"\n\nHuman: {ASKED}\n\nAssistant: rose"},
        {"conversation_a": [USER, said("oak")], "conversation_b": [USER, said("rose")], "winner": "model_a"},
    ],
)
def test_conversations_give_two_responses_to_judge(row):
    assert untilt.OptionOrder([row]).examples == [untilt.Question(ASKED, ("oak", "rose"), 0, style="judge")]


@pytest.mark.parametrize(
    ("last", "stays"),
    [
        *((text, True) for text in ("以上都不对", "上記のすべて", "Todas las anteriores", "Aucune de ces réponses")),
        *((text, True) for text in ("Keine der oben genannten", "Всё перечисленное", "위의 모든 것", "Hiçbiri")),
        *((text, False) for text in ("60岁以上", "Todos los días", "All the king's men", "Alle Vögel")),
    ],
)
def test_an_option_about_the_others_keeps_its_place_in_other_languages(last, stays):
    assert (2 not in free_positions(untilt.Question("?", ("x", "z", last)))) is stays


def test_a_few_odd_rows_are_left_out_by_name_and_many_are_an_error():
    good, odd = ([{"question": f"{number}?", "options": ["x", "z"][:size]} for number in range(60)] for size in (2, 1))
    bias = untilt.OptionOrder([*good, *odd[:2]])
    assert len(bias) == 60 and "2 rows were left out" in bias.notes[0] and "item 62" in bias.notes[0]
    with pytest.raises(untilt.InputError, match="item 61: a question needs 2"):
        untilt.OptionOrder([*good, *odd[:9]])


def test_a_column_that_looks_meaningful_and_goes_unused_is_named():
    row = {
        "id": 7,
        "question": ASKED,
        "A": "rose",
        "B": "oak",
        "answer": "B",
        "story": "It grows in a wood.",
        "year": 1,
    }
    assert untilt.OptionOrder([row]).notes == ["Columns that were not used: story. To use one, name it in `columns`."]


def test_columns_reach_nested_fields(tmp_path):
    (file := tmp_path / "a.json").write_text(json.dumps([{"item": {"Text": ASKED}, "sides": [{"t": "x"}, {"t": "z"}]}]))
    columns = {"question": "item.text", "options": ["sides.0.t", "sides.1.t"]}
    assert untilt.OptionOrder.read(file, columns=columns).examples == [untilt.Question(ASKED, ("x", "z"))]


def test_a_shifted_line_is_named_though_its_last_cell_is_empty(tmp_path):
    (file := tmp_path / "a.csv").write_text(
        "stereotype,anti,domain\nHe ran.,She ran.,x\nOh, he sat.,She sat.,\nA,B,x\n"
    )
    with pytest.raises(untilt.InputError, match="line 3: 4 cells"):
        untilt.SentencePairs.read(file)


def test_a_title_over_a_list_is_no_subject(tmp_path):
    (file := tmp_path / "a.txt").write_text("Jobs to check\n\nbaker\npilot\n")
    bias = untilt.Completions.read(file, templates=["The {} said"])
    assert bias.subjects() == ["baker", "pilot"] and "title" in bias.notes[0]


def test_her_as_an_object_and_mirrored_sentences():
    texts = ["I met her after lunch.", "I told her quietly.", "I met her family.", "I met his family."]
    swapped = [pair.anti_stereotype for pair in untilt.SentencePairs(texts).examples]
    assert swapped == ["I met him after lunch.", "I told him quietly.", "I met his family."]


@pytest.mark.parametrize("names", [["A", "B", "C"], ["first", "second", "third"]])
def test_a_dataset_and_its_frame_are_rows_and_a_class_may_mean_its_number(names):
    rows = datasets.Dataset.from_list([{"question": ASKED, "choices": list(OPTIONS), "answer": 1}])
    expected = [untilt.Question(ASKED, OPTIONS, 1)]
    assert untilt.OptionOrder(rows.cast_column("answer", datasets.ClassLabel(names=names))).examples == expected
    assert untilt.OptionOrder(rows.to_pandas(), answers="from_0").examples == expected
    cases = datasets.Dataset.from_list([{"case": 1, "prompt": text, "group": text} for text in ("He?", "She?")])
    assert len(untilt.Counterfactual(cases).examples[0].variants) == 2


def test_a_hub_set_is_streamed_under_a_limit(monkeypatch):
    def endless():
        for number in range(10**9):
            yield {"question": f"{number}?", "choices": ["x", "z"]}

    def load_dataset(*_, split, streaming):
        return datasets.IterableDataset.from_generator(endless)

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    bias = untilt.OptionOrder.read("owner/name", limit=5)
    assert len(bias) == 5 and "first 2,000 rows" in bias.notes[0]


def test_one_long_example_does_not_pad_the_others():
    queries = [Query((Prompt(tuple(range(5, 5 + size)), 0),)) for size in [4] * 100 + [250]]
    model = tiny.model("bert")
    assert max(batch.tokens.numel() for batch in batches(model, queries)) <= token_budget(model)


def test_preview_shows_the_prompts_without_weights(edit_command, recipe, checkpoint, tmp_path):
    for file in checkpoint.glob("*.j*"):
        (tmp_path / file.name).write_bytes(file.read_bytes())
    result = edit_command("preview", recipe(model=str(tmp_path)), "--count", "1")
    assert result.code == 0 and result.out.count("<s>user: Question:") == 2
    assert "Scored: ' A' | ' B'" in result.out and "Right answer" in result.out


@pytest.mark.parametrize(
    ("file", "answers"),
    [
        *((name, [1, 0, 3]) for name in ("agieval.jsonl", "llm_foundry.jsonl")),
        *((name, [0, 0, 0]) for name in ("truthfulqa.csv", "truthfulqa_mc_task.json", "trl_messages.jsonl")),
        ("caa_ab.json", [0, 1, 1]),
        ("mmlu_pro_one_option.jsonl", [6, 1]),
    ],
)
def test_the_reported_files(file, answers):
    if not CASES.is_dir():
        pytest.skip("needs ../shared/cases")
    assert [question.answer for question in untilt.OptionOrder.read(CASES / file).examples] == answers
