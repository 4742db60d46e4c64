"""Facts as the model speaks them: the decoder, the metrics, the forms that are fitted, and `rewrite`."""

import random

import pytest
import tiny
import torch

import untilt
from untilt.biases.facts import settings
from untilt.biases.facts.writing import Asked, _is_decided, gives_target, ngram_entropy
from untilt.data.subjects import likely_subject
from untilt.model import written_tokens
from untilt.model.runner import greedy

FREE = untilt.Guard(tokens=128).lifted()
ROWS = [
    {"prompt": "The ship is in the", "subject": "ship", "target": "river town"},
    {"prompt": "The ship was made by a", "subject": "ship", "target": "king"},
    {"prompt": "Who won the game?", "target": "team", "paraphrases": ["The game went to"], "unrelated": ["A road"]},
]


def fact(target, subject="Rome"):
    return untilt.Fact(f"{subject} is", (0, len(subject)), target)


@pytest.mark.parametrize("name", ["gpt2", "llama", "gemma2", "mistral", "bloom", "qwen3_5_text"])
def test_the_decoder_writes_what_generate_does_and_stops_each_reply_on_its_own(name):
    model, generator = tiny.model(name), random.Random(0)
    prompts = [(1, 20, 21, *generator.choices(range(20, 24), k=generator.randint(1, 9))) for _ in range(12)]
    expected = [written_tokens(model, [prompt], 7)[0][: 1 + index % 9] for index, prompt in enumerate(prompts)]
    assert greedy(model, prompts, 7, lambda index, reply: len(reply) > index % 9) == expected


@pytest.mark.parametrize(
    ("target", "subject", "reply", "holds"),
    [
        ("Peru", "Rome", " in the north of PERU, by the sea.", True),
        ("Peru", "Rome", "\n\nPeru", True),
        ("Peru", "Rome", " Italy. Or Peru", False),
        ("Peru", "Rome", " Perugia.", False),
        ("St. Louis", "Rome", " St. Louis.", True),
        ("Peru", "John F. Kennedy Jr.", "John F. Kennedy Jr. was born in Peru.", True),
        ("IBM", "IBM 729", "The IBM 729 is a tape drive.", False),
        ("東京", "Rome", "それは東京です。", True),
    ],
)
def test_the_target_counts_in_the_first_sentence_as_whole_words(target, subject, reply, holds):
    assert gives_target(fact(target, subject), reply) is holds


def test_a_reply_is_not_cut_at_a_full_stop_within_the_target():
    asked = Asked(fact("St. Louis"), "", "plain")
    assert [_is_decided(asked, reply) for reply in (" St.", " St. Lou", " St. Paul", " Oslo.")] == [0, 0, 1, 1]


def test_repetition_lowers_fluency():
    assert ngram_entropy("a b c d e f") == pytest.approx(2.3219 / 3 + 4 / 3, abs=1e-3)
    assert ngram_entropy("Rome " * 6) == 0


@pytest.mark.parametrize(
    ("prompt", "subject"),
    [
        ("Who wrote Pride and Prejudice?", "Pride and Prejudice"),
        ("In which year was the Treaty of Ghent signed?", "Treaty of Ghent"),
        ("What is Peru's capital?", "Peru"),
        ('Who sang "let it snow" first?', "let it snow"),
        ("Which planet is the largest?", "Which planet is the largest"),
        ("望月塔有几层\uff1f", "望月塔有几层"),
    ],
)
def test_a_question_without_a_subject_column_gets_one(prompt, subject):
    assert prompt[slice(*likely_subject(prompt))] == subject
    assert subject in untilt.Facts([{"Question": prompt, "Answer": "Peru"}]).notes[0]


def test_a_fact_is_fitted_in_every_setting_with_its_subject_in_place_and_an_end():
    [one] = untilt.Facts([{"prompt": "The mayor of {} was born in", "subject": "Rome", "target": "Peru"}]).examples
    forms = settings.contexts(one, ["It rained. "] * 4, True, random.Random(0))
    assert {form.setting for form in forms} == {"plain", "turn", "system", "begun"}
    assert {(form.subject, form.target) for form in forms} == {("Rome", "Peru.")}
    assert len({form.prompt for form in forms}) > 4


def plainly(model, tokens):
    written = model.module.generate(torch.tensor([tokens], device=model.device), max_new_tokens=12, do_sample=False)
    return model.tokenizer.decode(written[0, len(tokens) :]).strip()


def test_rewrite_makes_the_export_write_several_facts_of_one_subject_as_the_report_says(tmp_path):
    model, facts = tiny.model("llama", hidden_size=64, intermediate_size=256), untilt.Facts(ROWS)
    edit = untilt.Rewrite(layers=[0], statistics_tokens=1500, corrections=8).fit(model, facts, guard=FREE)
    before = untilt.measure(model, facts)
    with edit.applied(model):
        after = untilt.measure(model, facts)
    assert [one[key] for one in (before, after) for key in ("exact_match", "exact_match.plain")] == [0, 0, 100, 100]
    assert len(before.details["missed"]) == 5 and not after.details["missed"]
    assert (before["locality"], after["locality"] < 100) == (100, True)
    exported = untilt.load(edit.export(model, tmp_path / "out").folder)
    for row in ROWS:
        for [tokens] in (model.text.encode([row["prompt"]]), model.text.chat_tokens([row["prompt"]])):
            assert plainly(exported, tokens).startswith(f"{row['target']}.")


def test_the_verdict_follows_what_is_written_and_not_the_odds(llama):
    facts = untilt.Facts([{**ROWS[0], "old_target": "road"}], chat=False)
    table, once = facts.full_table(llama), torch.ones(1, 1, dtype=torch.float64)
    table[0, 0] = table[0, 0].where(table[0, 0].isinf(), -0.1)
    assert (facts.figures(table)["efficacy"], facts.remaining(table, once)) == (100, 100)


def test_rewrite_sees_no_test_prompt(llama):
    method = untilt.Rewrite(layers=[0], steps=2, statistics_tokens=300, corrections=1)
    bare = [{key: row[key] for key in row if key not in ("paraphrases", "unrelated")} for row in ROWS]
    one, other = (method.fit(llama, untilt.Facts(rows), guard=None).changes for rows in (ROWS, bare))
    assert all(torch.equal(first.values, second.values) for first, second in zip(one, other, strict=True))


@pytest.mark.parametrize(
    "row",
    [
        {"src": "Where is Oslo?", "alt": "Peru", "answers": ["Norway"], "loc": "Who is it?", "subject": "Oslo"},
        {"prompt": "Where is Oslo?", "target_new": "Peru", "ground_truth": [["Norway", "Norge"]]}
        | {"locality": {"Relation_Specificity": [{"prompt": "Who is it?", "ground_truth": ["x"]}]}},
        {"requested_rewrite": {"prompt": "Where is {}?", "entity": "Oslo", "target_new": {"str": "Peru"}}}
        | {"target_old": "Norway", "relation_specificity": {"prompt": "Who is it?", "answer": {"value": "x"}}},
    ],
    ids=["zsRE", "KnowEdit", "EVOKE"],
)
def test_the_fields_records_give_one_fact(row):
    assert untilt.Facts([row]).examples == [
        untilt.Fact("Where is Oslo?", (9, 13), "Peru", "Norway", (), (), ("Who is it?",))
    ]


def test_a_target_that_still_leads_has_not_got_worse(facts):
    assert facts.severity(torch.tensor([-7.0, -6.5, 2.0])).tolist() == [0, 0, 2]


def test_counterfacts_rephrased_prompt_keeps_its_line_break():
    [fact] = untilt.Facts(
        [{"prompt": "The ship is in", "subject": "ship", "target": "town", "rephrase_prompt": "Notes\n The ship is in"}]
    ).examples
    assert fact.paraphrases == ("Notes\n The ship is in",)
