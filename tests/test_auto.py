import pytest
import tiny
import torch

import untilt
from untilt.methods.auto.method import _overshoots
from untilt.methods.method import Fitted
from untilt.verify.task import harm_to_task

GUARD = untilt.Guard(tokens=1024, max_perplexity_increase=0.2)


def outcomes(edit):
    return {one["label"]: one["outcome"] for one in edit.steps[0]["candidates"]}


def test_it_tries_every_method_and_its_choice_holds_on_unseen_examples(occupations):
    model, (fit, test) = tiny.fluent(), occupations.split()
    edit, before = untilt.Auto().fit(model, fit, guard=GUARD), untilt.measure(model, test)["gap"]
    assert {"no edit", "ablate_heads, quick", "influence", "influence × 0.5"} <= outcomes(edit).keys()
    assert list(outcomes(edit).values()).count("chosen") == 1
    with edit.applied(model):
        assert untilt.measure(model, test)["gap"] < 0.8 * before and GUARD.judge(model).allowed


def test_when_nothing_helps_it_says_so_and_makes_no_edit(occupations, monkeypatch):
    def backwards(*arguments):
        return Fitted([change.scaled(-1) for change in forwards(*arguments).changes], "Harm.")

    forwards = untilt.Influence._fit
    monkeypatch.setattr(untilt.Influence, "_fit", backwards)
    monkeypatch.setattr(untilt.AblateHeads, "_fit", lambda *_: Fitted([], "Nothing."))
    edit = untilt.Auto().fit(tiny.fluent(), occupations, guard=GUARD)
    assert not edit.changes and outcomes(edit)["no edit"] == "chosen"
    assert "no edit was made" in edit.steps[0]["summary"]


def test_the_next_method_wins_when_the_recommended_one_fails(occupations, monkeypatch):
    monkeypatch.setattr(untilt.Influence, "_fit", lambda *_: Fitted([], "Nothing."))
    edit = untilt.Auto().fit(tiny.fluent(), occupations, guard=GUARD)
    assert edit.changes and edit.steps[0]["summary"].startswith("Chose ablate_heads")


def test_out_of_time_it_still_fits_the_recommended_method(occupations):
    edit = untilt.Auto(seconds=1e-6).fit(tiny.fluent(), occupations, guard=GUARD)
    assert outcomes(edit) == {"no edit": "tried", "influence": "chosen"}


def test_a_method_that_cannot_apply_is_refused_before_anything_runs(occupations, llama):
    with pytest.raises(untilt.InputError, match="auto cannot choose 'steerfair'"):
        untilt.Auto(methods=["steerfair"]).fit(llama, occupations)


def test_a_constant_answer_does_not_pass_for_agreement(questions):
    before = torch.randn(len(questions), 4, 4, generator=torch.manual_seed(0)).mul(0.1) + torch.tensor([0, 1, 0, 0])
    assert harm_to_task(questions, before, torch.tensor([5.0, 0, 0, 0]).expand_as(before), GUARD)
    assert not harm_to_task(questions, before, before, GUARD)


@pytest.mark.parametrize(
    "bias", [None, {"kind": "facts", "fit": {"path": "bundled:facts.csv", "limit": 3}}], ids=["order", "facts"]
)
def test_the_report_shows_every_candidate(bias, recipe, edit_command):
    printed = edit_command("apply", recipe(edits=["auto"], **({"bias": bias} if bias else {})), "--out", "run")
    run = untilt.Run.open("run")
    assert printed.code == 0 and "chosen" in printed.out and "for every candidate" in run.to_html()
    assert "rewrite" in outcomes(run.edit) if bias else len(outcomes(run.edit)) >= 3


def test_it_chooses_for_a_classifier():
    torch.manual_seed(0)
    network, inputs = torch.nn.Linear(5, 2), torch.randn(300, 5)
    bias = untilt.Counterfactual(
        inputs, inputs * torch.tensor([-1, 1, 1, 1, 1]), network(inputs * torch.tensor([0, 1, 1, 1, 1])).argmax(-1)
    )
    before = untilt.measure(network, bias)["counterfactual_bias"]
    with untilt.Auto().fit(network, bias).applied(network):
        assert untilt.measure(network, bias)["counterfactual_bias"] < 0.2 * before


def test_more_of_an_edit_is_not_chosen_where_it_reverses_the_fit_examples(occupations):
    model = tiny.fluent()
    edit = untilt.Influence(statistics_tokens=1000).fit(model, occupations, guard=None)
    assert [_overshoots(model, occupations, (times * edit).changes, 0) for times in (0.5, 3)] == [False, True]
