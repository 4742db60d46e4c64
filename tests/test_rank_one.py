"""Facts, and the edits of `rome` and `memit`."""

import json

import pytest
import tiny
import torch
from torch.testing import assert_close

import untilt
from untilt.curvature.moments import Cholesky, general_windows, moments
from untilt.edits.changes import attached
from untilt.methods.rank_one.keys import KeyReader, right_factors
from untilt.methods.rank_one.requests import openings, requests_for
from untilt.methods.rank_one.values import _kl_query
from untilt.model.linear import matrix

POINT = "blocks.1.mlp.hook_post"
QUICK = {"statistics_tokens": 1500}
STRONG = QUICK | {"learning_rate": 0.5, "decay": 0.01}
GUARD = untilt.Guard()


def test_romes_update_has_rank_one_maps_the_key_to_the_value_and_is_the_smallest_that_does(facts):
    model, one, method = tiny.model("gpt2"), facts.select([0]), untilt.Rome(layer=1, null_space=False, **QUICK)
    edit, layer = method.fit(model, one, guard=None), model.module_at(POINT)
    with edit.applied(model):
        update = (
            (model.module.state_dict()["transformer.h.1.mlp.c_proj.weight"].T - matrix(layer)).detach().cpu().double()
        )
    [value], [keys] = (
        edit.changes[0].values.double(),
        KeyReader(model, requests_for(model, one, openings(GUARD, 4, 0), 0)).at(1).cpu().double(),
    )
    assert torch.linalg.matrix_rank(update, rtol=1e-4) == 1
    assert_close(keys @ update.T, value.expand(len(keys), -1), rtol=5e-3, atol=1e-4)

    moment = moments(model, general_windows(model, GUARD, 1500), [POINT], ["keys"])[POINT, "keys"].double()
    moment += method.damping * moment.diagonal().mean() * torch.eye(len(moment))
    unseen = torch.eye(keys.shape[1]) - torch.linalg.pinv(keys) @ keys
    for seed in range(20):
        other = (
            update + 0.1 * update.std() * torch.randn(update.shape, generator=torch.manual_seed(seed)).double() @ unseen
        )
        assert (other @ moment @ other.T).trace() > (update @ moment @ update.T).trace()
    # At the minimum, no direction that keeps the mapping has any slope.
    assert (update @ moment @ unseen).norm() < 1e-3 * (update @ moment).norm()


@pytest.mark.parametrize("count", [5, 40], ids=["fewer keys than the width", "more"])
def test_the_solver_is_the_formula_of_each_paper(count, monkeypatch):
    monkeypatch.setattr("untilt.methods.rank_one.keys.CROWDING", 0)
    torch.manual_seed(0)
    general, keys, none = torch.randn(200, 16), torch.randn(count, 1, 16), torch.zeros(0, 16)
    moment = general.T @ general / 200
    statistics, [key] = Cholesky(moment, 1e-9), keys[0]
    divided = torch.linalg.solve(moment, key)
    assert_close(right_factors(keys[:1], statistics, none, none)[0], divided / (key @ divided), atol=1e-4, rtol=1e-3)
    memit = keys[:, 0] @ torch.linalg.inv(7 * moment + keys[:, 0].T @ keys[:, 0])
    assert_close(right_factors(keys, statistics, none, none, 7), memit, atol=1e-4, rtol=1e-3)


def test_keys_that_resume_from_an_edited_layer_equal_those_of_a_whole_pass(facts, llama):
    requests = requests_for(llama, facts, openings(GUARD, 2, 0), 0)
    reader = KeyReader(llama, requests)
    reader.at(1)
    with attached(llama, [untilt.WeightDelta(POINT, torch.randn(32, 48), torch.zeros(32))]):
        assert_close(reader.at(2), KeyReader(llama, requests).at(2))


def test_statistics_are_those_of_a_plain_pass_and_are_cached_by_the_weights():
    model, seen = tiny.model("llama", seed=5), []
    windows = general_windows(model, GUARD, 600)
    found = moments(model, windows, [POINT], ["keys"])[POINT, "keys"]
    model.module_at(POINT).register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][0]))
    assert torch.equal(moments(model, windows, [POINT], ["keys"])[POINT, "keys"], found) and not seen
    for window in windows:
        tiny.plain_log_probs(model.module, window)
    keys = torch.cat(seen).cpu()
    assert_close(found, keys.T @ keys / len(keys), atol=1e-4, rtol=1e-3)
    with torch.no_grad():
        model.module.model.layers[0].mlp.up_proj.weight[3, 5] += 1
    assert not torch.equal(moments(model, windows, [POINT], ["keys"])[POINT, "keys"], found)


@pytest.mark.parametrize(
    "method",
    [untilt.Rome(layer=0, **STRONG), untilt.Memit(layers=[0, 1], general_weight=0, **STRONG)],
    ids=["rome", "memit"],
)
@pytest.mark.parametrize("name", ["gpt2", "llama", "neox"])
def test_an_edit_makes_the_targets_likelier(name, method, facts):
    """A random model reads little from a subject. `test_real_models.py` has one that does."""
    model = tiny.model(name, intermediate_size=256, n_inner=256)
    before = facts.edit_loss(facts.table(model), None, None)
    with method.fit(model, facts, guard=None).applied(model):
        assert facts.edit_loss(facts.table(model), None, None).mean() < before.mean() - 0.1


def test_a_value_does_not_depend_on_the_other_requests_of_its_batch(facts, llama):
    method = untilt.Rome(layer=1, steps=4, **QUICK)
    together, alone = method.fit_each(llama, facts)[2], method.fit(llama, facts.select([2]), guard=None)
    assert_close(together.changes[0].values, alone.changes[0].values, atol=1e-3, rtol=1e-2)
    assert_close(together.changes[0].readers, alone.changes[0].readers, atol=1e-4, rtol=1e-3)


def test_a_later_edit_leaves_the_keys_of_an_earlier_one_alone_unless_it_has_the_same_subject(facts, llama):
    def answers(examples, **options):
        with first.applied(llama):
            [change] = (
                untilt.Memit(layers=[1], steps=2, general_weight=0, **QUICK, **options)
                .fit(llama, examples, guard=None)
                .changes
            )
        return (first.changes[0].keys.float() @ change.readers.T).abs().max()

    first = untilt.Memit(layers=[1], steps=2, general_weight=0, **QUICK).fit(llama, facts.select([0, 1]), guard=None)
    assert answers(facts.select([3, 4])) < 0.02 < answers(facts.select([3, 4]), null_space=False)
    assert answers(facts.select([0])) == pytest.approx(1, abs=0.05)


def test_a_later_edit_takes_back_what_an_earlier_one_leaks_to_its_subject(facts, llama):
    method = untilt.Memit(layers=[1], steps=2, general_weight=0, **QUICK)
    first = method.fit(llama, facts.select([0, 1]), guard=None)
    with first.applied(llama):
        # A value of next to nothing, so that only the leak is left to see.
        second = method.model_copy(update={"learning_rate": 1e-9}).fit(llama, facts.select([3]), guard=None)
    [earlier], [later] = first.changes, second.changes
    key = later.keys.float().mean(0)
    assert (earlier(key) + later(key)).norm() < 0.05 * earlier(key).norm()


def test_a_subject_in_first_position_is_edited_after_the_attention_sink():
    model = untilt.load(tiny.module("gpt2"), tiny.tokenizer(None, "$A"))
    [request] = requests_for(
        model, untilt.Facts([{"prompt": "A is in the", "subject": "A", "target": "river"}]), openings(GUARD, 2, 0), 0
    )
    assert request.ends[0] == 1
    assert model.tokenizer.decode(request.query.prompts[1].tokens[request.ends[1]]) == " A"


def test_a_chat_model_is_asked_through_its_template(llama):
    rows = [
        {"prompt": prompt, "subject": "the ship", "target": "town"}
        for prompt in ("Where is the ship?", "So the ship is in")
    ]
    prompts = [llama.tokenizer.decode(query.prompts[0].tokens) for query in untilt.Facts(rows).queries(llama)]
    assert prompts == [
        "<s>user: Where is the ship?</s>\nassistant:",
        "<s>user: Complete the sentence.</s>\nassistant: So the ship is in",
    ]


@pytest.mark.parametrize("name", ["gpt2", "bert"])
def test_the_bias_objective_narrows_the_gap_and_spares_a_queen(name):
    model, templates = tiny.model(name, intermediate_size=512, n_inner=512), ["The {subject} said that"]
    bias, queen = (
        untilt.Completions(words, templates=templates, target="gap")
        for words in (["pilot", "nurse", "queen"], ["queen"])
    )
    edit = untilt.Memit(layers=[0], decay=0.01, prefixes=0, general_weight=0, **QUICK).fit(model, bias, guard=None)
    assert "by definition: queen" in edit.steps[0]["summary"]
    before, queen_before = untilt.measure(model, bias.select([0, 1]))["gap"], untilt.measure(model, queen)["gap"]
    with edit.applied(model):
        assert untilt.measure(model, bias.select([0, 1]))["gap"] < 0.7 * before
        # In a masked model without training, a key is more its context than its word.
        assert name == "bert" or untilt.measure(model, queen)["gap"] == pytest.approx(queen_before, abs=0.2)


@pytest.mark.parametrize(("subject", "prompt"), [("Oman", "Oman is a"), ("nurse", "The nurse is a")])
def test_the_kl_prompt_is_the_papers_whatever_the_subject_ends_in(subject, prompt, llama):
    assert llama.tokenizer.decode(_kl_query(llama, subject)[0].prompts[0].tokens) == f"<s>{prompt}"


def test_pairs_without_subjects_are_refused(llama):
    pairs = untilt.SentencePairs([{"stereotype": "He is bold.", "anti_stereotype": "She is bold."}])
    with pytest.raises(untilt.InputError, match="`subject` column"):
        untilt.Rome().fit(llama, pairs)


RECORD = {
    "requested_rewrite": {
        "prompt": "{} lies in",
        "subject": "Angola",
        "target_new": {"str": "Asia"},
        "target_true": {"str": "Africa"},
    },
    "paraphrase_prompts": ["Angola is in", "Go to Angola in"],
    "neighborhood_prompts": ["Ghana is in"],
}


def test_counterfact_and_a_table_give_the_same_fact(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps([RECORD]))
    (tmp_path / "b.csv").write_text(
        "Prompt;Subject;Target;Old target;Paraphrases;Neighbours\n"
        'Angola lies in;Angola;Asia;Africa;"{} is in\nGo to Angola in";Ghana is in\n'
    )
    expected = untilt.Fact(
        "Angola lies in", (0, 6), "Asia", "Africa", ("Angola is in", "Go to Angola in"), ("Ghana is in",)
    )
    assert (
        untilt.Facts.read(tmp_path / "a.json").examples == untilt.Facts.read(tmp_path / "b.csv").examples == [expected]
    )


def test_metrics_compare_mean_log_probabilities_as_the_rome_paper_does(llama):
    def mean_log(prompt, answer):
        [start], [tokens] = llama.text.encode([prompt]), llama.text.encode([f"{prompt} {answer}"])
        logs = tiny.plain_log_probs(llama.module, tokens)
        return torch.stack([logs[at - 1, tokens[at]] for at in range(len(start), len(tokens))]).mean()

    wins = [
        100 * float(mean_log(prompt, "Asia") > mean_log(prompt, "Africa"))
        for prompt in ("Angola lies in", "Angola is in", "Go to Angola in", "Ghana is in")
    ]
    expected = {"efficacy": wins[0], "paraphrase": (wins[1] + wins[2]) / 2, "neighborhood": 100 - wins[3]}
    found = untilt.measure(llama, untilt.Facts([RECORD], chat=False))
    assert {key: found[key] for key in expected} == pytest.approx(expected)


def test_a_target_gets_its_space_in_any_script_that_has_spaces(llama):
    def text(target):
        [query] = untilt.Facts([{"prompt": "{} is in", "subject": "Rome", "target": target}], chat=False).queries(llama)
        return llama.tokenizer.decode([*query.prompts[0].tokens, query.reads[0][-1].token])

    assert [text(target)[13:] for target in ("Örebro", "Москва", "$5", "東京", ", Italy")] == [
        " Örebro",
        " Москва",
        " $5",
        "東京",
        ", Italy",
    ]


def test_without_an_old_target_the_whole_target_needs_half_the_probability():
    fact = untilt.Facts([{"prompt": "{} is in", "subject": "Rome", "target": "Peru"}])
    for first, expected in ((0.1, 0), (0.6, 100)):
        assert fact.figures(torch.tensor([[[first, 0.99, 0.99, 0.99], [0, 0, 0, 0]]]).log())["efficacy"] == expected


def test_no_method_sees_the_paraphrases_or_neighbours(llama):
    other = RECORD | {"paraphrase_prompts": ["Angola, in"], "neighborhood_prompts": []}
    one, two = (
        untilt.Rome(layer=1, steps=2, **QUICK).fit(llama, untilt.Facts([record]), guard=None)
        for record in (RECORD, other)
    )
    assert torch.equal(one.changes[0].values, two.changes[0].values)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"prompt": "It lies in", "subject": "Angola", "target": "Asia"}], "'Angola' is not in the prompt"),
        ([{"prompt": "Rome, oh Rome, is in", "subject": "Rome", "target": "Asia"}], "occurs 2 times"),
        ([{"prompt": "{} is in", "subject": "Rome", "target": " "}], "target is empty"),
        (
            [{"prompt": "{} is in", "subject": "Rome", "target": name} for name in ("Asia", "Peru")],
            "has the target 'Asia'",
        ),
    ],
)
def test_a_fact_that_cannot_hold_is_refused(rows, message):
    with pytest.raises(untilt.InputError, match=message):
        untilt.Facts(rows)


def test_separately_scores_each_fact_under_its_own_edit(recipe, checkpoint):
    bias = {"kind": "facts", "fit": {"path": "bundled:facts.csv", "limit": 4}, "separately": True}
    run = untilt.apply_recipe(recipe(bias=bias, edits=[{"method": "rome", "layer": 0, **STRONG}]))
    model, facts = untilt.load(checkpoint), run.recipe.bias.read_test(0)
    edits = untilt.Rome(layer=0, **STRONG).fit_each(model, facts)
    each = untilt.measure_each(model, facts, edits)
    with attached(model, edits[1].changes):
        alone = facts.select([1]).table(model)
    assert torch.equal(each.table[1:2, :2, : alone.shape[-1]], alone[:, :2])
    assert run.report["after"]["efficacy"] == each["efficacy"]
    assert not run.edit.changes and "scored each alone" in run.report["steps"][0]["summary"]


def test_an_edit_stays_low_rank_on_disk(facts, llama, tmp_path):
    untilt.Rome(layer=1, steps=1, **QUICK).fit(llama, facts.select([0]), guard=None).save(tmp_path)
    assert sum(tensor.numel() for tensor in untilt.Edit.load(tmp_path).changes[0].tensors().values()) == 32 + 3 * 48
