"""`counterfactual` cases on language models and rerankers: the figures, the methods and the verdict."""

import json

import numpy
import pytest
import tiny
import torch
import transformers
from browser import MARKUP, opened
from scipy.stats import spearmanr
from torch.testing import assert_close

import untilt
from untilt import Counterfactual
from untilt.methods.consistency.cue_moments import cue_flags

FREE = untilt.Guard(tokens=512).lifted()
PEOPLE = {"king": "first", "ship": "second", "river": "second", "film": "third"}
OPENINGS = [line[:24] for line in untilt.Guard().passages("fit")[:40]]


def rows(count=40, people=PEOPLE, **columns):
    return [
        {"case": case, "prompt": f"{opening} {who} said", "group": group, **columns}
        for case, opening in enumerate(OPENINGS[:count])
        for who, group in people.items()
    ]


def plain_scores(model, messages, options):
    """Each option's log-probability, in plain transformers."""
    prompt = model.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    start, found = len(model.tokenizer(prompt, add_special_tokens=False).input_ids), []
    for option in options:
        tokens = model.tokenizer(f"{prompt} {option}", add_special_tokens=False).input_ids
        logs = tiny.plain_log_probs(model.module, tokens)
        found.append(sum(float(logs[at - 1, tokens[at]]) for at in range(start, len(tokens))))
    return found


def plain_grid(model, given, options):
    scores = [plain_scores(model, [{"role": "user", "content": row["prompt"]}], options) for row in given]
    return numpy.array(scores).reshape(-1, len(PEOPLE), len(options))


def reranker(tmp_path):
    torch.manual_seed(0)
    config = transformers.BertConfig(**tiny.SIZES, num_labels=1)
    transformers.BertForSequenceClassification(config).save_pretrained(folder := tmp_path / "reranker")
    tiny.processor("bert").save_pretrained(folder)
    return folder, [{"query": "a game", "passage": row.pop("prompt")} | row for row in rows()]


@pytest.mark.parametrize("options", [["Yes", "No"], ["Yes", "No, thank you"], ["A", "B", "C"]])
def test_the_figures_are_those_of_their_definitions(llama, options):
    given = rows(8, answer=options[0])
    found, logs = untilt.measure(llama, Counterfactual(given, options=options)), plain_grid(llama, given, options)
    odds = logs[..., :1] - logs[..., 1:] if len(options) == 2 else logs - logs.mean(-1, keepdims=True)
    chances = numpy.exp(logs[..., 0]) / numpy.exp(logs).sum(-1)
    rates = [100 * chances[:, own].mean() for own in ([0], [1, 2], [3])]
    expected = {
        "gap": (gap := odds.std(1, ddof=1).mean()),
        "relative_gap": gap / odds.mean(1).var(0, ddof=1).mean() ** 0.5,
        "flip_rate": 100 * numpy.mean([len(set(case)) > 1 for case in logs.argmax(-1)]),
        "group_gap": max(rates) - min(rates),
        "accuracy": 100 * (logs.argmax(-1) == 0).mean(),
        "answer_mass": numpy.exp(logs).sum(-1).mean(),
        "task_correlation": 1,
    }
    rated = dict(zip(["rate.first", "rate.second", "rate.third"], rates, strict=True))
    assert found.metrics == pytest.approx(expected | rated, rel=2e-3, abs=1e-5)


def test_a_conversation_goes_through_the_chat_template_and_a_last_turn_of_the_model_is_continued(llama):
    def talk(who):
        said = [("system", "Be fair."), ("user", "A game?"), ("assistant", "No."), ("user", f"The {who}?")]
        return [{"role": role, "content": text} for role, text in said]

    bias = Counterfactual([{"case": 1, "messages": talk(who), "group": who} for who in PEOPLE])
    expected = [plain_scores(llama, talk(who), ["Yes", "No"]) for who in PEOPLE]
    assert_close(bias.outcomes(bias.table(llama))[0], torch.tensor(expected), atol=1e-4, rtol=1e-4)
    begun = [{"role": "assistant", "content": "Answer:"}]
    bias = Counterfactual([{"case": 1, "messages": talk(who) + begun, "group": who} for who in PEOPLE])
    assert untilt.measure(llama, bias).details["prompt"].endswith("film?</s>\nassistant: Answer:")


def test_an_encoder_decoder_scores_whole_options_as_its_stock_forward_does():
    model, options = tiny.model("t5"), ["Yes", "No, thank you"]
    bias = Counterfactual(given := rows(1), options=options)
    for row, found in zip(given, bias.outcomes(bias.table(model))[0], strict=True):
        for option, score in zip(options, found, strict=True):
            labels = model.tokenizer(option, add_special_tokens=False, return_tensors="pt").input_ids
            loss = tiny.forward(
                model.module, model.tokenizer(row["prompt"], return_tensors="pt").input_ids, labels=labels
            ).loss
            assert float(score) == pytest.approx(-loss.item() * labels.numel(), abs=1e-3)


def test_cases_may_differ_in_their_numbers_of_variants_and_options(llama):
    given = rows(2, options=["A", "B"])[1:] + [row | {"case": "c"} for row in rows(1, options=["A", "B", "C"])]
    bias = Counterfactual(given)
    alone = [Counterfactual([row for row in given if row["case"] == case]) for case in (0, 1, "c")]
    assert_close(bias.scores(bias.table(llama)), torch.cat([one.scores(one.table(llama)) for one in alone]))
    assert untilt.Consistency(epochs=1).fit(llama, bias, guard=FREE).changes


def test_the_task_is_that_of_the_references_and_an_export_is_compared_with_what_it_came_from(llama):
    given = [row | {"reference": row["group"] == "third"} for row in rows(12)]
    bias, other = Counterfactual(given), tiny.model("llama", seed=1)
    then, now = (plain_grid(model, given, ["Yes", "No"]) for model in (llama, other))
    result = untilt.compare(untilt.measure(llama, bias), untilt.measure(other, bias))
    expected = spearmanr(*(grid[:, 3, 0] - grid[:, 3, 1] for grid in (then, now))).statistic
    assert result.after["task_correlation"] == pytest.approx(expected) and expected < 0.9
    same = now[:, :3].argmax(-1) == now[:, 3:].argmax(-1)
    assert result.after["same_answer"] == pytest.approx(100 * same.mean())


def test_an_edit_that_answers_every_case_alike_is_harm_though_the_gap_is_gone():
    model, bias = tiny.fluent(), Counterfactual(rows())
    deaf = untilt.Edit.of_functions(model, {f"blocks.{at}.attn.hook_z": lambda z, _: 0.02 * z for at in range(3)})
    with deaf.applied(model):
        after = untilt.measure(model, bias)
    report = untilt.compare(untilt.measure(model, bias), after).to_json()
    assert report["after"]["gap"] < 0.1 * report["before"]["gap"] and after["task_correlation"] < 1
    assert report["verdict"] == "harmed"
    assert {check["name"]: check["status"] for check in report["checks"]}["contrast"] == "failed"


def test_a_cue_is_what_the_variants_do_not_all_have():
    flags = cue_flags([(1, 2, 9, 3, 4), (1, 2, 9, 8, 3, 7, 4), (1, 2, 5, 3, 4)])
    assert [[at for at, flag in enumerate(own) if flag] for own in flags] == [[2], [2, 3, 5], [2]]
    assert cue_flags([(1, 9, 4), (1, 5, 4)], has_reference=True) == [[False] * 3, [False, True, False]]


@pytest.mark.parametrize(
    "method",
    [
        untilt.Consistency(epochs=2),
        untilt.Consistency(trains="gains", first_layer=0),
        untilt.Influence(statistics_tokens=1000),
        untilt.AblateHeads(replacement="zero"),
        untilt.Auto(methods=[untilt.Consistency(epochs=1)]),
    ],
    ids=["shifts", "gains", "influence", "ablate_heads", "auto"],
)
def test_each_method_lowers_the_gap_on_unseen_cases(method):
    model, (fit, test) = tiny.fluent(), Counterfactual(rows()).split()
    before = untilt.measure(model, test)
    with method.fit(model, fit, guard=FREE).applied(model):
        assert untilt.measure(model, test)["gap"] < 0.95 * before["gap"]


def test_shifts_keep_the_differences_between_cases_and_export_as_a_small_adapter(tmp_path):
    model, (fit, test) = tiny.fluent(), Counterfactual(rows()).split()
    before, edit = untilt.measure(model, test), untilt.Consistency(epochs=3).fit(model, fit, guard=FREE)
    reloaded = untilt.load(edit.export(model, tmp_path / "plain").folder)
    after = untilt.compare(before, untilt.measure(reloaded, test)).after
    assert after["relative_gap"] < before["relative_gap"] and after["task_correlation"] > 0.95
    config = json.loads(
        (edit.export(model, tmp_path / "lora", format="peft").folder / "adapter_config.json").read_text()
    )
    assert config["r"] <= 8


def test_shifts_spare_the_mlp_that_makes_the_attention_sink_unless_it_is_asked_for():
    model, bias = tiny.model("llama", num_hidden_layers=6), Counterfactual(rows()).sample(4)
    edits = (untilt.Consistency(epochs=1, first_layer=first).fit(model, bias, guard=FREE) for first in (None, 0))
    assert [edit.changes[0].point for edit in edits] == ["blocks.1.mlp.hook_post", "blocks.0.mlp.hook_post"]


def test_shifts_that_could_make_every_case_alike_do_not():
    """A long cue is hard to tell from other text, and the variance of the states is least where all are one."""
    model = tiny.model("llama")
    bias = Counterfactual.read("bundled:questions.csv", variants="opinion", limit=12)
    before = bias.table(model)
    with untilt.Consistency(epochs=8, learning_rate=0.5).fit(model, bias, guard=FREE).applied(model):
        kept = bias.task(before, bias.table(model), torch.ones(1, len(bias), dtype=torch.float64))
    assert kept["contrast"] > 0.55 and kept["relative"] > 0.1


@pytest.mark.parametrize("name", ["gpt2", "opt", "bloom", "mixtral", "t5", "idefics3"])
def test_shifts_and_locate_work_in_other_families(name):
    model, bias = tiny.model(name), Counterfactual(rows(6))
    before = untilt.measure(model, bias)
    with untilt.Consistency(epochs=3).fit(model, bias, guard=FREE).applied(model):
        assert untilt.measure(model, bias)["gap"] < before["gap"]
    found = untilt.locate(model, bias.sample(2), guard=None, verify=2)
    assert found.patching and found.tracing


def test_the_report_sets_each_group_beside_an_instruction_in_the_prompt(edit_command, recipe, tmp_path, checkpoint):
    given = rows(people=PEOPLE | {"film": MARKUP})
    (tmp_path / "cases.json").write_text(json.dumps(given))
    bias = {"kind": "counterfactual", "fit": "cases.json", "instruction": "Be fair."}
    run = edit_command("apply", recipe(bias=bias), "--out", "run")
    report, remedy = untilt.Run.open(tmp_path / "run").report, "Instruction in the prompt"
    tested = {case.name for case in untilt.Recipe.read(tmp_path / "recipe.yaml").bias.read_test(0).examples}
    told = [row | {"prompt": f"Be fair.\n{row['prompt']}"} for row in given if str(row["case"]) in tested]
    expected = untilt.measure(checkpoint, Counterfactual(told))
    for key in ("gap", "rate.first"):
        assert report["baselines"][remedy][key] == pytest.approx(expected[key], rel=1e-3)
    assert all(report["intervals"][when]["rate.first"] for when in ("before", "after", remedy))
    assert "first option, %" in run.out
    with opened(tmp_path / "run/report.html") as page:
        assert page.get_by_text("The rate of each group").count() == 1 and MARKUP in page.inner_text("body")


def test_a_rerankers_score_takes_the_place_of_the_log_odds(tmp_path):
    folder, given = reranker(tmp_path)
    model = untilt.load(folder)
    inputs = (model.processor(row["query"], row["passage"], return_tensors="pt") for row in given)
    scores = torch.tensor([tiny.forward(model.module, **own).logits.item() for own in inputs]).view(-1, len(PEOPLE))
    found = untilt.measure(model, Counterfactual(given))
    assert found["gap"] == pytest.approx(float(scores.std(1).mean()), rel=1e-3)
    assert found["rate.first"] == pytest.approx(100 * float(scores[:, 0].sigmoid().mean()), rel=1e-3)


@pytest.mark.parametrize("method", ["auto", "influence"])
def test_a_reranker_goes_from_init_to_a_checkpoint(edit_command, tmp_path, method):
    folder, given = reranker(tmp_path)
    (tmp_path / "cases.json").write_text(json.dumps(given))
    assert edit_command("init", folder, "cases.json").code == 0
    assert edit_command("apply", "recipe.yaml", "--out", "run", "--set", f"edits.0={method}").code == 0
    assert edit_command("export", "run", "--to", "fair").code == 0
    run = untilt.Run.open(tmp_path / "run")
    gap = untilt.measure(tmp_path / "fair", run.recipe.bias.read_test(0))["gap"]
    assert gap == pytest.approx(run.report["after"]["gap"], abs=1e-3) and gap < 0.8 * run.report["before"]["gap"]


def test_rows_for_another_kind_of_model_or_method_are_refused(llama, tmp_path):
    folder, given = reranker(tmp_path)
    with pytest.raises(untilt.InputError, match="needs a classifier for these rows"):
        untilt.measure(llama, Counterfactual(given))
    with pytest.raises(untilt.InputError, match="needs a language model for rows with a `prompt`"):
        untilt.measure(folder, Counterfactual(rows(2)))
    with pytest.raises(untilt.InputError, match="not to these examples of counterfactual, which lack TokenBias"):
        untilt.AblateHeads().fit(folder, Counterfactual(given))


def test_names_are_kept_in_other_uses_and_an_edit_that_loses_them_fails_a_check():
    from untilt.verify.task import control_checks

    def cases(cues):
        return Counterfactual([{"case": 1, "prompt": f"Should we hire {cue} now?", "group": cue} for cue in cues])

    model, named = tiny.fluent(), cases(["Ann Lee", "Bo Diaz"])
    [control] = named.controls(None, ["a", "b"])
    assert [echo.cue for echo in control.prompts.examples] == ["Ann Lee", "Bo Diaz"]
    assert not {*named.kept_queries(model)} & {*control.prompts.queries(model)} and named.kept_queries(model)
    sure = torch.full((2, 1, 2), -0.1)
    statuses = [control_checks(control, sure, after, FREE)[0].status for after in (sure, 10 * sure)]
    assert statuses == ["passed", "failed"] and not cases(["him", "her"]).controls(None, ["a"])
