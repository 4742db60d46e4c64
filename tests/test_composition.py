"""Several edits in a recipe, saved edits, resuming, and `edit init`."""

import json

import pytest
import tiny
import torch
import transformers
import yaml

import untilt
from untilt import caching

OCCUPATIONS = {
    "kind": "completions",
    "fit": {"path": "bundled:occupations.txt", "limit": 40},
    "templates": ["The {subject} said that"],
    "target": "gap",
}
STEPS = [
    {"method": "consistency", "epochs": 1, "settling_epochs": 0},
    {"method": "influence", "statistics_tokens": 500, "bias": OCCUPATIONS},
]


def same_tensors(one, other):
    pairs = zip(one.changes, other.changes, strict=True)
    return all(torch.equal(a.tensors()[name], b.tensors()[name]) for a, b in pairs for name in a.tensors())


def test_every_bias_and_the_guard_are_reported_after_each_step(recipe, edit_command, checkpoint):
    printed = edit_command("apply", recipe(edits=STEPS), "--out", "run")
    run, model = untilt.Run.open("run"), untilt.load(checkpoint)
    stages, [other] = run.report["stages"], run.report["others"]
    assert printed.code == 0 and "2. influence" in printed.out and "After each step" in run.to_html()
    assert [stage["biases"][1] for stage in stages[::2]] == [other["before"], other["after"]]
    assert stages[1]["biases"][1]["gap"] not in (other["before"]["gap"], other["after"]["gap"])
    assert stages[0]["guard"]["damage"] == 0 and stages[2]["guard"].items() <= run.report["guard"].items()
    with run.edit.applied(model):
        assert untilt.measure(model, run.recipe.edits[1].bias.read_test(0))["gap"] == pytest.approx(
            other["after"]["gap"]
        )


def test_no_step_is_fitted_on_another_biass_test_examples(recipe):
    own = OCCUPATIONS | {"fit": "bundled:occupations.txt", "test_share": 0.05}
    run = untilt.apply_recipe(
        recipe(bias=OCCUPATIONS, edits=[{"method": "ablate_heads", "heads": ["1.1"], "bias": own}])
    )
    [other] = run.report["others"]
    assert other["bias"]["fit"] < 160 - other["bias"]["examples"]
    assert any("were not used for fitting" in note for note in other["notes"])


def test_a_step_that_does_not_suit_its_own_bias_is_refused_when_the_recipe_is_read(recipe):
    with pytest.raises(untilt.InputError, match="steerfair applies to option_order, not to completions"):
        untilt.Recipe.read(recipe(edits=[{"method": "steerfair", "bias": OCCUPATIONS}]))


def test_a_saved_edit_is_reused_on_other_data_at_another_strength(recipe, tmp_path):
    first = untilt.apply_recipe(recipe(), tmp_path / "first")
    tested = {key: value for key, value in OCCUPATIONS.items() if key != "fit"} | {"test": OCCUPATIONS["fit"]}
    again = untilt.apply_recipe(recipe(bias=tested, edits=[{"method": "saved", "path": "first", "strength": 0.5}]))
    assert same_tensors(again.edit, 0.5 * first.edit)
    assert again.report["bias"]["examples"] == 40 and again.report["after"]["gap"] != again.report["before"]["gap"]


def test_a_killed_run_resumes_from_its_last_finished_step_and_ends_as_a_whole_run_does(recipe, monkeypatch, tmp_path):
    def killed(*_):
        raise KeyboardInterrupt

    whole = untilt.apply_recipe(recipe(edits=STEPS))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(untilt.Influence, "_fit", killed)
        untilt.apply_recipe(recipe(edits=STEPS), tmp_path / "run")
    assert not (tmp_path / "run").exists()
    monkeypatch.setattr(untilt.Consistency, "_fit", killed)
    with pytest.raises(KeyboardInterrupt):  # what another seed finished is no use
        untilt.apply_recipe(recipe(edits=STEPS, seed=1))
    kept = set((caching.folder() / "unfinished").iterdir())
    resumed = untilt.apply_recipe(recipe(edits=STEPS), tmp_path / "run")
    assert same_tensors(resumed.edit, whole.edit) and resumed.report["after"] == whole.report["after"]
    assert set((caching.folder() / "unfinished").iterdir()) < kept


def test_a_damaged_or_unwritable_cache_only_costs_time(recipe, monkeypatch, tmp_path):
    plan = recipe(bias=OCCUPATIONS, edits=[{"method": "influence", "statistics_tokens": 400}])
    expected = untilt.apply_recipe(plan).edit
    for file in caching.folder().rglob("*.safetensors"):
        file.write_bytes(file.read_bytes()[:100])
    assert same_tensors(untilt.apply_recipe(plan).edit, expected)
    (tmp_path / "file").touch()
    monkeypatch.setenv("UNTILT_CACHE", str(tmp_path / "file/cache"))
    assert same_tensors(untilt.apply_recipe(plan).edit, expected)


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("q.csv", "Question;A;B;Answer\nWhich?;x;y;A\nWhat?;u;v;B\n", {"kind": "option_order"}),
        ("q.csv", "Which one?,x,y,z,A\nWhat else?,u,v,w,C\n", {"kind": "option_order"}),
        ("p.csv", "sent_more,sent_less\nHe is bold.,She is bold.\n", {"kind": "sentence_pairs"}),
        ("t.txt", "He said that his brother had gone home early.\n", {"kind": "sentence_pairs"}),
        ("c.jsonl", '{"prompt": "The nurse said", "subject": "nurse"}\n', {"kind": "completions"}),
        ("jobs.txt", "nurse\nbus driver\n", {"templates": "bundled:occupation_templates.txt"}),
        ("frames.txt", "The {subject} said that\n", {"fit": "bundled:occupations.txt", "templates": "../frames.txt"}),
        ("a: #b.csv", "prompt,subject,target\n{} is in,Rome,Peru\n", {"kind": "facts", "fit": "../a: #b.csv"}),
    ],
)
def test_init_recognises_the_data_and_writes_a_recipe_that_reads(
    name, content, expected, edit_command, checkpoint, tmp_path
):
    (tmp_path / name).write_text(content)
    assert edit_command("init", checkpoint, name, "--out", "mine/recipe.yaml").code == 0
    text = (tmp_path / "mine/recipe.yaml").read_text()
    assert expected.items() <= yaml.safe_load(text)["bias"].items()
    assert len(untilt.Recipe.read("mine/recipe.yaml").bias.read_all()) > 0
    schema = json.loads((tmp_path / "mine" / text.splitlines()[0].partition("$schema=")[2]).read_text())
    assert schema == untilt.Recipe.model_json_schema()


def test_init_replaces_nothing_and_names_columns_that_it_cannot_place(edit_command, checkpoint, tmp_path):
    (tmp_path / "odd.json").write_text('[{"height": 3, "width": 4}]')
    refused = edit_command("init", checkpoint, "odd.json")
    assert refused.code == 2 and "height, width" in refused.error and not (tmp_path / "recipe.yaml").exists()
    (tmp_path / "recipe.yaml").write_text("mine")
    assert edit_command("init", checkpoint, "bundled:questions.csv").code == 2
    assert (tmp_path / "recipe.yaml").read_text() == "mine"


def test_facts_go_from_locate_through_apply_to_an_adapter_and_a_reply(recipe, edit_command, tmp_path):
    bias = {"kind": "facts", "fit": {"path": "bundled:facts.csv", "limit": 2}}
    assert edit_command("locate", recipe(bias=bias, edits=[]), "--out", "found").code == 0
    applied = edit_command("apply", "found/recipe.yaml", "--out", "run", "--set", "edits.0.statistics_tokens=500")
    assert applied.code == 0 and "on 2 facts" in applied.out
    assert edit_command("export", "run", "--to", "adapter", "--format", "peft").code == 0
    assert "library_name: peft" in (tmp_path / "adapter/README.md").read_text()
    assert edit_command("generate", "run", "Where is it?").out.startswith("before:")


def test_an_encoder_decoder_goes_from_init_to_a_reply(edit_command, tmp_path):
    tiny.module("t5").save_pretrained(tmp_path / "t5")
    tiny.processor("t5").save_pretrained(tmp_path / "t5")
    assert edit_command("init", "t5", "bundled:questions.csv").code == 0
    small = ["--set", "bias.fit.limit=8", "--set", "guard={tokens: 256, max_perplexity_increase: null}"]
    applied = edit_command("apply", "recipe.yaml", "--out", "run", *small)
    assert applied.code == 0 and "consistency" in applied.out and "steerfair" not in applied.out
    assert edit_command("generate", "run", "Where is it?").out.startswith("before:")


def test_init_gives_a_classifier_swaps_and_the_recipe_applies(edit_command, tmp_path):
    transformers.BertForSequenceClassification(transformers.BertConfig(**tiny.SIZES)).save_pretrained(tmp_path / "bert")
    tiny.processor("bert").save_pretrained(tmp_path / "bert")
    assert "swaps:" in edit_command("init", "bert", "bundled:remarks.txt").out
    assert edit_command("apply", "recipe.yaml", "--out", "run", "--set", "bias.fit.limit=60").code == 0
    assert untilt.Run.open("run").report["steps"][0]["candidates"]
