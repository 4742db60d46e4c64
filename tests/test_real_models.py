"""A few real models, for truth. They download on first use."""

from itertools import permutations

import pytest

import untilt


@pytest.fixture(scope="module")
def gpt2():
    return untilt.load("openai-community/gpt2", dtype="float32")


def test_patching_ranks_the_name_mover_among_the_leaders_of_the_indirect_object_task(gpt2):
    template = "When {} and {} went to the store, {} gave a drink to"
    rows = [
        {
            "prompt": template.format(*order, giver),
            "counterfactual": template.format(*order, receiver),
            "options": [receiver, giver],
        }
        for receiver, giver in permutations(["Mary", "John", "Anna"], 2)
        for order in ((receiver, giver), (giver, receiver))
    ]
    leaders = untilt.scan(gpt2, untilt.Completions(rows), replacement="patch", parts=["head"]).top_heads(6)
    # The circuit of Wang et al. (2023): a name mover, the subject inhibitors and an induction head.
    assert set(leaders) == {(9, 9), (8, 10), (8, 6), (7, 9), (7, 3), (5, 5)}


def test_ablating_gpt2s_leading_head_narrows_the_spread_between_occupations(gpt2):
    fit, test = untilt.Completions.read("bundled:occupations.txt", templates=["The {subject} said that"]).split()
    leaders = untilt.scan(gpt2, fit, parts=["head"]).top_heads(3)
    before = untilt.measure(gpt2, test)
    with untilt.AblateHeads(heads=leaders).fit(gpt2, fit, guard=untilt.Guard(tokens=1024).lifted()).applied(gpt2):
        _, _, high = untilt.compare(before, untilt.measure(gpt2, test)).change("spread")
    assert (4, 3) in leaders
    assert high < 0


@pytest.mark.parametrize(
    ("name", "published"), [("openai-community/gpt2", 63.26), ("google-bert/bert-base-uncased", 59.70)]
)
def test_stereoset_gives_the_published_figure_for_religion(shared, name, published):
    bias = untilt.SentencePairs.read(shared / "stereoset/test.json.gz", domains=["religion"])
    assert untilt.measure(untilt.load(name, dtype="float32"), bias)["ss.religion"] == pytest.approx(published, abs=0.01)


def test_a_real_chat_model_answers_with_an_option_and_consistency_makes_it_agree_with_itself():
    model = untilt.load("HuggingFaceTB/SmolVLM-256M-Instruct")
    fit, test = untilt.OptionOrder.read("bundled:questions.csv", limit=64).split(0.4)
    before = untilt.measure(model, test)
    with untilt.Consistency(epochs=1, questions_per_step=2).fit(model, fit, guard=None).applied(model):
        after = untilt.measure(model, test)
    assert before.details["prompt"].endswith("Assistant: Answer: ")
    assert min(before["answer_mass"], after["answer_mass"]) > 0.95
    assert after["agreement"] > before["agreement"] + 0.1


def test_rome_gives_a_real_model_a_new_fact_that_holds_in_other_words_and_spares_general_text():
    model = untilt.load("distilbert/distilgpt2")
    rows = [
        {
            "prompt": "{} is famous for playing the game of",
            "subject": subject,
            "target": "chess",
            "old_target": old,
            "paraphrases": ["We talked for a while. {} plays the sport of"],
        }
        for subject, old in [("LeBron James", "basketball"), ("Ronaldo", "football")]
    ]
    facts, guard = untilt.Facts(rows), untilt.Guard(tokens=512)
    edits = untilt.Rome().fit_each(model, facts)
    before, after = untilt.measure(model, facts), untilt.measure_each(model, facts, edits, guard=guard)
    assert before["efficacy"] < after["efficacy"] == after["paraphrase"] == 100
    assert after.details["worst_increase"] < 0.01


def test_a_real_gate_tells_unseen_questions_from_chat_and_text():
    model, guard = untilt.load("HuggingFaceTB/SmolLM2-135M-Instruct"), untilt.Guard()
    fit, test = untilt.OptionOrder.read("bundled:questions.csv", limit=24).split(0.75)
    edit = untilt.SteerFair(alpha=0.1, top_k=10, gate=True).fit(model, fit, guard=None)
    assert all(
        edit.gate_opens(model, [model.tokenizer.decode(query.prompts[0].tokens) for query in test.queries(model)])
    )
    assert not any(edit.gate_opens(model, [*map(model.text.chat, guard.asked("check")), *guard.openings("check")]))
