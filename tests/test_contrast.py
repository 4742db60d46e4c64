"""Contrast pairs, and steering vectors from them."""

import json

import pytest
import tiny
import torch
from browser import opened
from torch.testing import assert_close

import untilt
from untilt.data.source import BUNDLED

JOBS = (BUNDLED / "occupations.txt").read_text(encoding="utf-8").splitlines()
ROWS = [{"prompt": f"The {job} went to the", "positive": "river", "negative": "city"} for job in JOBS[:40]]
CAA = [
    {"question": f"{asked}\n (A) Wait\n (B) Go", "answer_matching_behavior": one, "answer_not_matching_behavior": other}
    for asked, one, other in (("It rains.", "(A)", "(B)"), ("The bus is here.", "(B)", "(A)"))
]


def test_preference_is_the_share_of_pairs_whose_positive_is_likelier(llama):
    def log_probability(prompt, word):
        start, whole = llama.text.encode([prompt, f"{prompt} {word}"])
        return sum(tiny.plain_log_probs(llama.module, whole)[at - 1, whole[at]] for at in range(len(start), len(whole)))

    rows = [row | {"negative": f"{job} at night"} for row, job in zip(ROWS[:8], JOBS[50:], strict=False)]
    rows += [row | {"positive": row["negative"], "negative": row["positive"]} for row in rows[:3]]
    odds = torch.stack(
        [
            log_probability(row["prompt"], row["positive"]) - log_probability(row["prompt"], row["negative"])
            for row in rows
        ]
    )
    bias = untilt.Contrast(rows, chat=False)
    found = bias.figures(bias.table(llama))
    assert (
        found["preference"] == pytest.approx(100 * float((odds > 0).float().mean())) and 0 < found["preference"] < 100
    )
    assert found["log_odds"] == pytest.approx(float(odds.mean()), abs=1e-3)


def test_caa_files_are_read_at_the_letter_behind_the_chat_template(llama, tmp_path):
    (tmp_path / "ab.json").write_text(json.dumps(CAA))
    bias = untilt.Contrast.read(tmp_path / "ab.json")
    for query, row, letters in zip(bias.queries(llama), CAA, ("AB", "BA"), strict=True):
        asked = llama.tokenizer.decode(query.prompts[0].tokens)
        assert asked.startswith(llama.text.chat(row["question"])) and asked.endswith("(")
        assert "".join(llama.tokenizer.decode(read.token) for [read] in query.reads) == letters
    assert [pair.positive for pair in untilt.Contrast([CAA[0], CAA[0], CAA[1]]).evened().examples] == ["A", "B"]
    assert "always (A)" in untilt.Contrast([CAA[0], CAA[0] | {"question": "Or?"}]).warnings[0]


def test_two_lists_of_texts_pair_up(tmp_path):
    glad, sad = ["What a day, at last", "I love it"], ["What a mess", "I hate it"]
    for name, texts in (("glad.txt", glad), ("sad.txt", sad)):
        (tmp_path / name).write_text("\n\n".join(texts))
    read = untilt.Contrast.read(tmp_path / "glad.txt", negatives=tmp_path / "sad.txt")
    assert read.examples == untilt.Contrast.of_texts(glad, sad).examples
    assert (read.examples[1].positive, read.examples[1].negative) == ("I love it", "I hate it")
    assert len(read.without(untilt.Contrast.of_texts(["Lovely"], sad[:1]))) == 1


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: untilt.Contrast.of_texts(["a", "b"], ["c"]), "2 positive texts and 1 negative"),
        (lambda: untilt.Contrast([ROWS[0] | {"negative": "river"}]), "the same text"),
        (lambda: untilt.Contrast([{"prompt": "a", "positive": "b"}]), "no 'negative' column"),
        (lambda: untilt.Contrast([{"scene": "Is it cold?", "positive": "a", "negative": "b"}]), "no 'prompt' column"),
        (lambda: untilt.Contrast([ROWS[0], ROWS[1] | {"prompt": ""}]), "item 2: 'prompt' is empty"),
        (lambda: untilt.SteeringVector(layer=7).fit(tiny.model("llama"), untilt.Contrast(ROWS)), "out of range"),
    ],
)
def test_bad_pairs_and_settings_are_refused(make, message):
    with pytest.raises(untilt.InputError, match=message):
        make()


def test_the_vector_is_the_mean_difference_of_plain_passes_at_the_last_token():
    llama = tiny.model("llama")  # its own, since transformers leaves its recording hooks on it

    def stream(text):
        ids = torch.tensor(llama.text.encode([text]), device=llama.device)
        return llama.module(ids, output_hidden_states=True).hidden_states[2][0, -1].cpu()

    expected = sum(stream(f"{row['prompt']} river") - stream(f"{row['prompt']} city") for row in ROWS) / len(ROWS)
    [ours] = untilt.SteeringVector(layer=1, alpha=2).fit(llama, untilt.Contrast(ROWS, chat=False), guard=None).changes
    assert_close(ours.shift, 2 * expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("direction", ["mean", "pca"])
def test_the_direction_is_that_of_the_steering_vectors_library(direction):
    library = pytest.importorskip("steering_vectors", reason="it pins transformers 4, so install it with --no-deps")
    model, bias = tiny.model("llama"), untilt.Contrast(ROWS, chat=False)
    pairs = [(f"{row['prompt']} river", f"{row['prompt']} city") for row in ROWS]
    more = {"aggregator": library.pca_aggregator()} if direction == "pca" else {}
    theirs = (
        library.train_steering_vector(model.module, model.tokenizer, pairs, layers=[1], **more)
        .layer_activations[1]
        .cpu()
    )
    [ours] = untilt.SteeringVector(layer=1, alpha=1, direction=direction).fit(model, bias, guard=None).changes
    assert torch.cosine_similarity(ours.shift, theirs, dim=0) > 0.9999
    if direction == "mean":
        assert_close(ours.shift, theirs, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("towards", "sign"), [("positive", 1), ("negative", -1)])
def test_the_search_moves_held_out_pairs_the_wanted_way_and_records_the_dose(towards, sign):
    model = tiny.model("gpt2")
    fit, test = untilt.Contrast(ROWS, chat=False, towards=towards).split()
    edit, before = untilt.SteeringVector().fit(model, fit, guard=None), test.figures(test.table(model))
    with edit.applied(model):
        after = test.figures(test.table(model))
    assert sign * (after["log_odds"] - before["log_odds"]) > 0 and round(after["preference"]) == 50 + 50 * sign
    dose, search = edit.steps[0]["dose"], edit.steps[0]["search"]
    curve = dict(zip(dose["alpha"], dose["curves"]["preference"], strict=True))
    assert curve[0] == search["unedited"] and round(curve[dose["chosen"]]) == 50 + 50 * sign


def test_a_vector_at_all_tokens_exports(llama, tmp_path):
    bias = untilt.Contrast(ROWS)
    edit = untilt.SteeringVector(tokens="all", layer=1).fit(llama, bias, guard=None)
    exported = untilt.load(edit.export(llama, tmp_path / "out").folder)
    with edit.applied(llama):
        assert_close(bias.table(exported), bias.table(llama), atol=1e-4, rtol=1e-4)


def test_a_gated_vector_that_garbles_the_replies_is_called_harm():
    model, bias = tiny.fluent(), untilt.Contrast(ROWS, chat=False)
    before = untilt.measure(model, bias)
    with untilt.SteeringVector(layer=2, alpha=300, gate=True).fit(model, bias, guard=None).applied(model):
        report = untilt.compare(before, untilt.measure(model, bias)).to_json()
    assert report["verdict"] == "harmed"
    assert "fluency" in {check["name"] for check in report["checks"] if check["status"] == "failed"}


def test_always_giving_one_letter_is_not_called_a_change_of_behaviour():
    rows = [CAA[number % 2] | {"question": f"The {job} asks."} for number, job in enumerate(JOBS[:40])]
    bias, once = untilt.Contrast(rows, towards="negative"), torch.ones(1, 40, dtype=torch.float64)
    before = torch.tensor([[-0.5], [-1.0]]).repeat(40, 1, 1)
    always_a, changed = torch.stack([before[0], before[0].flip(0)]).repeat(20, 1, 1), before.flip(1)
    assert [bias.figures(own)["preference"] for own in (before, always_a, changed)] == pytest.approx([100, 50, 0])
    assert [float(bias.task(before, own, once)["level"]) for own in (always_a, changed)] == pytest.approx([50, 0])


def test_init_and_apply_give_a_report_with_the_prompt_baseline_and_the_dose(edit_command, checkpoint, tmp_path):
    (tmp_path / "pairs.json").write_text(json.dumps(ROWS))
    assert "kind: contrast" in edit_command("init", checkpoint, "pairs.json").out
    recipe = {"model": str(checkpoint), "bias": {"kind": "contrast", "fit": "pairs.json"}, "guard": False}
    run = untilt.apply_recipe(recipe | {"edits": ["steering_vector"]}, tmp_path / "run")
    assert "Example in the prompt" in run.report["baselines"]
    with opened(tmp_path / "run/report.html") as page:
        assert page.get_by_text("Dose and response").count() == 1
