import pytest
import tiny
import torch
from torch.testing import assert_close

import untilt
from untilt import ITI, Consistency, Guard, SteerFair
from untilt.biases.option_order.orders import cyclic_orders
from untilt.edits.changes import attached
from untilt.locators.rules import fit_rules
from untilt.methods.steering import search, steerfair
from untilt.methods.steering.iti import logistic_probes
from untilt.model.runner import batching


def changes_of(edit):
    return [change.tensors() for change in edit.changes]


def test_the_rule_directions_are_the_principal_components_of_plain_passes(llama, questions):
    few, seen = questions.sample(6), []
    with llama.module_at("blocks.2.attn.hook_z").register_forward_pre_hook(lambda _, z: seen.append(z[0][0, -1])):
        for question in few.examples:
            for prompt in (
                few.format(llama, question)
                .answered(question, [(order, 1) for order in cyclic_orders(question)])
                .prompts
            ):
                tiny.plain_log_probs(llama.module, prompt.tokens)
    head = torch.stack(seen[-24:]).view(24, 4, 8)[:, 3]
    with torch.no_grad():
        found = fit_rules(llama, few).directions[2, 3, 1]
    assert abs(found.cpu() @ torch.linalg.svd(head - head.mean(0)).Vh[0].cpu()) == pytest.approx(1, abs=1e-3)


def test_the_direction_does_not_depend_on_the_signs_that_the_library_picks(llama, questions, monkeypatch):
    method, eigh = SteerFair(alpha=1, top_k="all", gate=False), torch.linalg.eigh
    expected = changes_of(method.fit(llama, questions))

    def other_convention(matrix):
        spreads, axes = eigh(matrix)
        return spreads, axes * torch.randn(*axes.shape[:-2], 1, 1).sign()

    monkeypatch.setattr(torch.linalg, "eigh", other_convention)
    assert_close(changes_of(method.fit(llama, questions)), expected)


@pytest.mark.parametrize("name", ["llama", "gpt2", "qwen3", "bloom"])
def test_every_cell_of_the_search_equals_the_edit_applied_plainly(name, questions):
    model, few, grid = tiny.model(name), questions.sample(3), [(0.5, 2), (5, 7), (25, 12)]
    with torch.no_grad():
        directions = steerfair.find_directions(model, few)
        tables = search.sweep(model, few, [directions.changes(*setting) for setting in grid])[1:]
    for setting, table in zip(grid, tables, strict=True):
        with attached(model, directions.changes(*setting)):
            plain = tiny.plain_table(model.module, list(few.queries(model)))
        assert_close(table.log_softmax(-1), plain.log_softmax(-1), atol=2e-4, rtol=0)


def test_a_small_step_of_steerfair_lowers_disagreement_and_the_opposite_step_raises_it(llama, questions):
    edit = SteerFair(alpha=0.1, top_k="all").fit(llama, questions, guard=None)
    levels = []
    for strength in (1, 0, -1):
        with (strength * edit).applied(llama):
            levels.append(float(questions.scores(questions.table(llama)).mean()))
    assert levels[0] < levels[1] < levels[2]


def test_the_search_picks_the_best_setting_that_the_guard_allows(llama, questions):
    method = SteerFair(top_k=[4, 12], gate=False)
    free = method.fit(llama, questions, guard=None).steps[0]["search"]
    alpha, count = free["chosen"]
    assert free["values"][free["top_k"].index(count)][free["alpha"].index(alpha)] > free["unedited"]
    strict = Guard(tokens=1024, max_perplexity_increase=0)
    edit = method.fit(llama, questions, guard=strict)
    with edit.applied(llama):
        assert strict.judge(llama).increase <= 0


def test_a_strength_for_each_head_lowers_disagreement_on_unseen_questions(llama):
    fit, test = untilt.OptionOrder.read("bundled:questions.csv", limit=120).split()
    before = test.scores(test.table(llama)).mean()
    with SteerFair().fit(llama, fit, guard=None).applied(llama):
        assert test.scores(test.table(llama)).mean() < 0.9 * before
    [change] = SteerFair(heads=["1.2"]).fit(llama, fit.sample(8), guard=None).changes
    assert change.shift.any(-1).tolist() == [False, False, True, False]


def test_named_heads_are_the_only_ones_steered(llama, questions):
    [change] = SteerFair(alpha=1, heads=["1.2"]).fit(llama, questions, guard=None).changes
    assert change.point == "blocks.1.attn.hook_z"
    assert change.shift.any(-1).tolist() == [False, False, True, False]


@pytest.mark.parametrize("method", [SteerFair(), Consistency(epochs=1)], ids=lambda method: method.method)
def test_labels_make_no_difference_and_a_rerun_gives_the_same_edit(llama, questions, method):
    with_labels, without = (method.fit(llama, bias, guard=None) for bias in (questions, questions.unlabelled()))
    assert with_labels.changes
    assert_close(changes_of(with_labels), changes_of(without), atol=0 if tiny.DEVICE.type == "cpu" else 1e-5, rtol=0)


def test_logistic_probes_reach_the_optimum():
    inputs = torch.randn(2, 60, 5, generator=torch.Generator().manual_seed(0))
    labels = torch.arange(60) % 2 == 0
    inputs[0, labels, 2] += 2
    weights = logistic_probes(inputs, labels).requires_grad_()
    logits = (inputs @ weights[:, :-1] + weights[:, -1:])[..., 0]
    loss = torch.nn.functional.binary_cross_entropy_with_logits(logits, labels.float().expand(2, -1), reduction="sum")
    assert torch.autograd.grad(loss + weights.square().sum() / 2, weights)[0].abs().max() < 1e-3
    assert weights[0, 2] > 1


def test_iti_shifts_along_the_difference_of_means_by_alpha_standard_deviations(llama, questions):
    [change] = ITI(alpha=3, heads=["2.1"]).fit(llama, questions, guard=None).changes
    rest, _ = questions.split(0.3)
    seen, right = [], []
    with llama.module_at(change.point).register_forward_pre_hook(lambda _, z: seen.append(z[0][0, -1, 8:16])):
        for question in rest.examples:
            for prompt in (
                rest.format(llama, question).answered(question, [((0, 1, 2, 3), at) for at in range(4)]).prompts
            ):
                tiny.plain_log_probs(llama.module, prompt.tokens)
            right += [at == question.answer for at in range(4)]
    heads, right = torch.stack(seen).cpu(), torch.tensor(right)
    direction = torch.nn.functional.normalize(heads[right].mean(0) - heads[~right].mean(0), dim=0)
    assert_close(change.shift[1], 3 * (heads @ direction).std() * direction, atol=1e-3, rtol=1e-3)


def test_iti_says_that_it_needs_labels(llama, questions):
    with pytest.raises(untilt.InputError, match="questions with answers"):
        ITI().fit(llama, questions.unlabelled())


@pytest.mark.parametrize("name", ["llama", "gpt2", "bloom", "mixtral"])
def test_consistency_lowers_disagreement_on_unseen_questions(name):
    model = tiny.model(name)
    fit, test = untilt.OptionOrder.read("bundled:questions.csv", limit=80).split()
    before = test.scores(test.table(model)).mean()
    with Consistency(epochs=5, first_layer=0).fit(model, fit, guard=None).applied(model):
        assert test.scores(test.table(model)).mean() < 0.9 * before
    assert all(weight.grad is None for weight in model.module.parameters())


def test_consistency_is_the_same_however_a_step_is_batched(llama, questions, monkeypatch):
    expected = changes_of(Consistency(epochs=1).fit(llama, questions, guard=None))
    monkeypatch.setattr(batching, "token_budget", lambda _: 1)
    assert_close(changes_of(Consistency(epochs=1).fit(llama, questions, guard=None)), expected, atol=2e-3, rtol=0)


def test_consistency_is_held_within_the_guard(questions):
    llama = tiny.fluent()
    reckless, guard = Consistency(learning_rate=3, first_layer=0), Guard(tokens=1024, max_perplexity_increase=0.01)
    with reckless.fit(llama, questions, guard=None).applied(llama):
        assert not guard.judge(llama).allowed
    with reckless.fit(llama, questions, guard=guard).applied(llama):
        assert guard.judge(llama).allowed
