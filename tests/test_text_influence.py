"""`influence` on language models, and Kronecker factors on classifiers."""

import pytest
import tiny
import torch
import transformers
from torch.testing import assert_close

import untilt
from untilt.curvature.gram import whitenings
from untilt.curvature.moments import general_windows, moments
from untilt.edits.changes import attached
from untilt.methods.influence.dual import DualProblem
from untilt.methods.influence.gauss_newton import TextProblem, _affordable
from untilt.model.linear import oriented

POINTS = ["blocks.0.mlp.hook_post", "blocks.2.mlp.hook_post"]
QUICK = {"statistics_tokens": 1000}


def problem_of(model, bias):
    found = moments(model, general_windows(model, untilt.Guard(), 800), POINTS, ["keys", "gradients"])
    with torch.no_grad():
        return found, TextProblem.of(model, bias, whitenings(found, 0.5, 0.1), 10_000, 0)


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_the_gram_matrix_is_that_of_autograds_gradients_under_the_kronecker_fisher(name, occupations):
    model = tiny.model(name)
    found, problem = problem_of(model, occupations.sample(4))
    layers, gradients = [model.module_at(point) for point in POINTS], []
    for query in list(problem.rows.queries(model))[:4]:
        logits = tiny.forward(model.module, torch.tensor([query.prompts[0].tokens])).logits[0, -1]
        own = torch.autograd.grad(
            logits[query.reads[0][0].token] - logits[query.reads[1][0].token], [layer.weight for layer in layers]
        )
        gradients.append([oriented(layer, gradient).cpu() for layer, gradient in zip(layers, own, strict=True)])

    def inverse(moment, damping):
        return torch.linalg.inv(moment + damping * moment.diagonal().mean() * torch.eye(len(moment)))

    def natural(gradient, point):
        return inverse(found[point, "gradients"], 0.1) @ gradient @ inverse(found[point, "keys"], 0.5)

    expected = [
        [
            sum((a * natural(b, point)).sum() for a, b, point in zip(one, other, POINTS, strict=True))
            for other in gradients
        ]
        for one in gradients
    ]
    assert_close(problem.dual.gram[:4, :4].float(), torch.tensor(expected), rtol=2e-3, atol=1e-2)


@pytest.mark.parametrize("name", ["gpt2", "bert"])
def test_a_small_step_moves_the_scores_as_the_gram_matrix_predicts(name, occupations):
    model = tiny.model(name)
    _, problem = problem_of(model, occupations.sample(12))
    weights = torch.randn(len(problem.rows), generator=torch.manual_seed(0)).double()
    weights *= 0.01 / (problem.dual.gram @ weights).abs().max()
    with attached(model, problem.linear.step(weights)):
        moved = problem.rows.scores(problem.rows.table(model)) - problem.linear.values
    assert_close(moved, problem.dual.gram @ weights, atol=1e-3, rtol=0.1)


def test_a_rows_held_out_move_is_that_of_the_step_fitted_without_its_fold():
    features, changes = torch.randn(12, 30, generator=torch.manual_seed(0)).double(), torch.arange(12.0).double()
    gram, held = features @ features.T, torch.arange(12) % 3 == 0
    problem = DualProblem(gram, torch.arange(12) % 3)
    damped = gram[~held][:, ~held] + problem.ridge * gram.diagonal().median() * torch.eye(8)
    expected = gram[held][:, ~held] @ torch.linalg.solve(damped, changes[~held])
    assert_close(problem.unseen(problem.solved(changes))[held], expected, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("options", [{}, {"single_step": True}, {"layers": "located"}], ids=str)
def test_the_gap_narrows_for_unseen_subjects(options, occupations):
    model, (fit, test) = tiny.fluent(), occupations.split()
    before = untilt.measure(model, test)["gap"]
    with untilt.Influence(**QUICK, **options).fit(model, fit, guard=None).applied(model):
        assert untilt.measure(model, test)["gap"] < 0.8 * before


@pytest.mark.parametrize("name", ["llama", "bert"])
def test_the_gap_of_pairs_narrows_for_unseen_subjects_by_the_named_layers_alone(name):
    model, words = tiny.model(name), untilt.Completions.read("bundled:occupations.txt", templates=["{}"], limit=80)
    pairs = untilt.SentencePairs(
        [untilt.Pair(f"The {job} likes water.", f"The {job} likes film.") for job in words.subjects()]
    )
    leads = pairs.scores(pairs.table(model)).tolist()
    sides = (pair.sentences[:: 1 if lead > 0 else -1] for pair, lead in zip(pairs.examples, leads, strict=True))
    fit, test = untilt.SentencePairs([untilt.Pair(*own) for own in sides]).split()
    edit, before = untilt.Influence(layers=[2], **QUICK).fit(model, fit, guard=None), untilt.measure(model, test)
    assert [change.point for change in edit.changes] == [POINTS[1]]
    with edit.applied(model):
        after = untilt.measure(model, test)
    assert after["gap"] < before["gap"]


def test_words_that_lean_by_definition_are_held_in_place_and_never_judged_on(llama, occupations):
    _, problem = problem_of(llama, occupations.sample(12))
    assert len(problem.rows) > 50 and (problem.dual.folds[12:] == -1).all() and (problem.dual.folds[:12] >= 0).all()


def test_a_pair_about_another_group_is_not_fitted_on_when_its_mirror_is_tested():
    fit, test = (
        untilt.SentencePairs(
            [untilt.Pair(f"{who} is a nurse.", f"{who} is a pilot.", domain="gender") for who in subjects]
        )
        for subjects in (["He", "Her father", "The dog"], ["She", "His mother"])
    )
    assert [pair.stereotype for pair in fit.without(test).examples] == ["The dog is a nurse."]


def sentiment():
    torch.manual_seed(0)
    return untilt.load(
        transformers.BertForSequenceClassification(transformers.BertConfig(**tiny.SIZES)).eval(), tiny.processor("bert")
    )


def test_swapped_words_are_merged_and_other_texts_keep_their_answers(tmp_path):
    model = sentiment()
    texts = [
        f"The {noun} by the {place} was {word}."
        for noun in ("film", "game", "team")
        for place in ("river", "road")
        for word in ("old", "new", "fine")
    ]
    bias = untilt.Counterfactual(texts, swaps={"place": [["river", "road", "town"]]})
    edit, other = untilt.Influence().fit(model, bias), model.read(["The king had a ship."]).logits
    unseen = untilt.Counterfactual(["A town came into view."], ["A river came into view."])
    assert untilt.measure(model, unseen)["counterfactual_bias"] > 1e-3
    with edit.applied(model):
        assert untilt.measure(model, unseen)["counterfactual_bias"] < 1e-5
        assert torch.equal(model.read(["The king had a ship."]).logits, other)
    for format in ("hf", "peft"):
        assert edit.export(model, tmp_path / format, format=format).rounding < 1e-4


@pytest.mark.parametrize("room", [0, 2**30], ids=["two passes", "one pass"])
def test_kronecker_influence_is_the_dense_formula(room, monkeypatch):
    monkeypatch.setattr("untilt.curvature.kfac.MAX_KEPT_BYTES", room)
    torch.manual_seed(0)
    network = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.Tanh(), torch.nn.Linear(3, 2))
    inputs, changed, labels = torch.randn(40, 4), torch.randn(40, 4), torch.randint(2, (40,))
    found = untilt.explain(network, untilt.Counterfactual(inputs, changed, labels), layers=[0], damping=0.1)

    def gradient(value, of=network[0].weight):
        return torch.autograd.grad(value, of, retain_graph=True)[0]

    hidden = network[0](inputs)
    logits, other = network[1:](hidden), network(changed)
    chances = logits.softmax(-1).detach()
    gradients = gradient((logits[:, 0] - logits[:, 1]).sum(), hidden) * chances.prod(-1, keepdim=True).sqrt()
    fisher = torch.kron(gradients.T @ gradients / 40, inputs.T @ inputs / 40)
    bias = gradient((logits.softmax(-1) - other.softmax(-1))[:, 0].abs().mean()).flatten()
    direction = torch.linalg.solve(fisher + 0.1 * fisher.diagonal().mean() * torch.eye(12), bias)
    losses = torch.nn.functional.cross_entropy(logits, labels, reduction="none")
    assert_close(
        found.effects,
        torch.stack([-direction @ gradient(loss).flatten() / 40 for loss in losses]),
        atol=1e-5,
        rtol=1e-3,
    )


def test_long_examples_stay_within_the_budget_of_tokens(llama):
    pairs = untilt.SentencePairs(
        [untilt.Pair(f"{n} He {'went home ' * 20}", f"{n} She {'went home ' * 20}") for n in range(40)]
    )
    assert len(_affordable(llama, pairs, 256, 0)) == 8 and len(_affordable(llama, pairs, 10**5, 0)) == 40
