import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
import transformers

import untilt
from untilt.data.source import BUNDLED
from untilt.model.loading import Checkpoint

QUESTIONS = {"kind": "option_order", "fit": "bundled:questions.csv"}


def report_of(folder):
    return json.loads((folder / "report.json").read_text())


def test_apply_export_and_generate_go_from_a_recipe_to_a_checkpoint(edit_command, recipe, tmp_path):
    applied = edit_command("apply", recipe(), "--out", "run")
    assert applied.code == 0
    assert "agreement" in applied.out and "PriDe" in applied.out
    assert {file.name for file in (tmp_path / "run").iterdir()} == {
        "edit.safetensors",
        "recipe.yaml",
        "report.html",
        "report.json",
    }
    report = report_of(tmp_path / "run")
    assert report["before"].keys() == report["after"].keys() >= {"accuracy", "order_std", "agreement", "perplexity"}
    assert report["before"] != report["after"]

    assert edit_command("export", "run", "--to", "edited").code == 0
    assert str(tmp_path.parent) not in (tmp_path / "edited" / "README.md").read_text()
    assert (
        edit_command(
            "measure", "run/recipe.yaml", "--set", "model=edited", "--set", "bias.opening=Answer:", "--out", "exported"
        ).code
        == 0
    )
    test = untilt.Recipe.read(recipe(), ["bias.opening=Answer:"]).bias.read_test(0)
    run = untilt.Run.open(tmp_path / "run")
    with run.edit.applied(run.load_model()) as model:
        expected = untilt.measure(model, test, guard=run.recipe.guard).metrics
    assert report_of(tmp_path / "exported")["before"] == pytest.approx(expected, rel=1e-3)

    generated = edit_command("generate", "run", "Say [bold]something[/bold]", "--max-new-tokens", "3")
    assert generated.code == 0
    assert generated.out.startswith("before:") and "\nafter:" in generated.out


def test_the_resolved_recipe_gives_the_same_run_from_another_folder(edit_command, recipe, tmp_path):
    (tmp_path / "data").mkdir()
    shutil.copy(BUNDLED / "questions.csv", tmp_path / "data" / "mine.csv")
    first = recipe(
        bias={"kind": "option_order", "fit": "data/mine.csv"}, edits=["steerfair", {"method": "iti", "labels": 8}]
    )
    assert edit_command("apply", first, "--set", "bias.fit.limit=12", "--set", "edits.0.alpha=2").code == 0
    assert edit_command("apply", "runs/recipe/recipe.yaml").code == 0
    one, other = report_of(tmp_path / "runs/recipe"), report_of(tmp_path / "runs/recipe-2")
    assert (one["after"], one["steps"]) == (other["after"], other["steps"])
    assert (one["bias"]["fit"], one["steps"][0]["settings"]["alpha"]) == (12, 2)


def test_test_examples_are_removed_from_fit_and_the_report_says_so(recipe):
    test = {"path": "bundled:questions.csv", "limit": 390}
    report = untilt.apply_recipe(recipe(bias=QUESTIONS | {"test": test})).report
    assert report["bias"]["fit"] == 10
    assert any("390 fit examples are test examples too" in note for note in report["notes"])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"gaurd": {}}, "unknown key 'gaurd'. Did you mean 'guard'?"),
        ({"edits": [{"method": "steerfair", "alhpa": 1}]}, "edits.0: unknown key 'alhpa'. Did you mean 'alpha'?"),
        ({"edits": [{"method": "consistancy"}]}, "unknown method 'consistancy'. Did you mean 'consistency'?"),
        ({"edits": [{"method": "consistency", "epochs": 0}]}, "edits.0.epochs: Input should be greater than 0"),
        ({"edits": [{"method": "steerfair", "heads": [1.4]}]}, "Head 1.4 is out of range"),
        ({"edits": []}, "no `edits`"),
        ({"bias": {"fit": "x.csv"}}, "bias: the key 'kind' is missing"),
        ({"bias": QUESTIONS | {"fit": "missing.csv"}}, "No such file or folder"),
        ({"bias": QUESTIONS | {"fit": {"path": "bundled:questions.csv", "limt": 3}}}, "bias.fit: unknown key 'limt'"),
        (
            {"bias": QUESTIONS | {"fit": {"path": "bundled:questions.csv", "columns": {"question": "q"}}}},
            "no column 'q'",
        ),
        ({"bias": QUESTIONS | {"test": "bundled:questions.csv"}}, "Every fit example is a test example"),
        ({"bias": QUESTIONS | {"template": "Pick: {options}"}}, "must contain {question}"),
        ({"bias": QUESTIONS | {"template": "{question} {options}" + " word" * 300}}, "reads at most 256"),
        ({"guard": {"max_perplexity_increase": 2}}, "2% is 0.02"),
        ({"edits": ["rome"]}, "sentence_pairs, completions, facts, not to option_order"),
        ({"model": "./nowhere"}, "Cannot load the model"),
        ({"model": {"name": "x", "dtype": "int3"}}, "model.dtype"),
        ({"guard": {"text": "missing.txt"}}, "No such file or folder"),
    ],
)
def test_bad_input_gets_one_message_and_exit_code_2_before_any_weights_load(
    edit_command, recipe, monkeypatch, tmp_path, changes, message
):
    monkeypatch.setattr(Checkpoint, "load", lambda *_: pytest.fail("the weights were loaded"))
    result = edit_command("apply", recipe(**changes), "--out", "run")
    assert result.code == 2
    assert message in result.error
    assert len(result.error.splitlines()) == 1
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("model: [", "line 1"),
        ("- a list", "not a recipe"),
        ("seed: 1\nseed: 2", "line 2: the key 'seed' is given twice"),
        ("model: !!python/object/apply:os.getcwd []", "could not determine a constructor"),
        ("a: " + "[" * 2000, "nested more than"),
        ("a: &a [*a]", "nested more than"),
        (
            "a0: &a0 [1, 1]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(9)),
            "more than 20,000 values",
        ),
        ("#" * 200_000, "more than 100,000 characters"),
    ],
    ids=range(8),
)
def test_a_file_that_is_no_recipe_is_refused(tmp_path, text, message):
    (tmp_path / "bad.yaml").write_text(text)
    with pytest.raises(untilt.InputError, match=message):
        untilt.Recipe.read(tmp_path / "bad.yaml")


def test_head_ten_is_not_head_one(tmp_path):
    (tmp_path / "r.yaml").write_text(
        "model: m\nbias: {kind: option_order, fit: f.csv}\nedits: [{method: iti, heads: [4.10, 4.1]}]"
    )
    recipe = untilt.Recipe.read(tmp_path / "r.yaml")
    (tmp_path / "again.yaml").write_text(recipe.to_yaml())
    assert recipe.edits[0].heads == [(4, 10), (4, 1)]
    assert untilt.Recipe.read(tmp_path / "again.yaml") == recipe


def test_a_model_with_missing_weights_or_no_support_is_refused(tmp_path):
    tiny.module("llama").model.save_pretrained(tmp_path / "headless")
    transformers.MambaConfig().save_pretrained(tmp_path / "mamba")
    with pytest.raises(untilt.InputError, match="lacks 1 of its weights"):
        untilt.load(tmp_path / "headless")
    with pytest.raises(untilt.InputError, match="MambaForCausalLM is not supported"):
        untilt.load(tmp_path / "mamba")


def test_a_folder_with_only_the_users_own_recipe_is_not_taken_for_a_run(edit_command, recipe):
    written = recipe().read_text()
    assert edit_command("measure", "recipe.yaml", "--out", ".", "--force").code == 2
    assert recipe().read_text() == written


def test_prose_can_be_set_from_the_command_line_without_yaml_quoting(recipe):
    bias = untilt.Recipe.read(recipe(), [r"bias.template={question}\nPick: {options}", "bias.opening=Answer:"]).bias
    assert (bias.template, bias.opening) == ("{question}\nPick: {options}", "Answer:")


def test_a_run_folder_is_replaced_only_when_asked_and_other_folders_never(edit_command, recipe, tmp_path):
    assert edit_command("measure", recipe(), "--out", "run").code == 0
    assert edit_command("apply", recipe(), "--out", "run").code == 2
    assert "after" not in report_of(tmp_path / "run")
    assert edit_command("apply", recipe(), "--out", "run", "--force").code == 0
    assert "after" in report_of(tmp_path / "run")
    (tmp_path / "run" / "thesis.tex").write_text("mine")
    assert edit_command("apply", recipe(), "--out", "run", "--force").code == 2
    assert edit_command("export", "run", "--to", "run").code == 2
    assert (tmp_path / "run" / "thesis.tex").read_text() == "mine"


@pytest.mark.parametrize("failure", [KeyboardInterrupt(), OSError(28, "No space left on device")])
def test_a_run_that_dies_while_writing_leaves_the_earlier_one_whole(
    edit_command, recipe, tmp_path, monkeypatch, failure
):
    def die(*_):
        raise failure

    edit_command("measure", recipe(), "--out", "run")
    earlier = report_of(tmp_path / "run")
    monkeypatch.setattr(untilt.Edit, "save", die)
    assert edit_command("apply", recipe(), "--out", "run", "--force").code in (1, 130)
    assert edit_command("apply", recipe(), "--out", "other").code in (1, 130)
    assert report_of(tmp_path / "run") == earlier
    assert {entry.name for entry in tmp_path.iterdir()} == {"recipe.yaml", "run"}


def test_a_failed_guard_exits_with_3_and_blocks_the_export(edit_command, recipe, tmp_path):
    harsh = recipe(
        edits=[{"method": "iti", "alpha": 50, "top_k": "all"}], guard={"tokens": 1024, "max_perplexity_increase": 0}
    )
    result = edit_command("apply", harsh, "--out", "run")
    assert result.code == 3
    assert "guard failed" in result.error
    assert not report_of(tmp_path / "run")["guard"]["passed"]
    assert edit_command("export", "run", "--to", "edited").code == 3


def test_the_schema_names_every_method_and_forbids_unknown_keys(edit_command):
    schema = json.loads(edit_command("schema").out)
    assert {"Consistency", "SteerFair", "ITI", "OptionOrder"} <= schema["$defs"].keys()
    assert all(part["additionalProperties"] is False for part in [schema, *schema["$defs"].values()])


def test_reading_a_recipe_does_not_import_torch(recipe):
    script = f"import sys, untilt.cli; untilt.Recipe.read({str(recipe())!r}); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_help_imports_none_of_the_library_and_every_public_name_can_be_had():
    script = "import sys, untilt.cli; sys.exit('pydantic' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
    assert all(callable(getattr(untilt, name)) for name in untilt.__all__)


@pytest.mark.parametrize(
    "path", sorted((Path(__file__).parents[1] / "recipes").rglob("*.yaml")), ids=lambda path: path.name
)
def test_every_shipped_recipe_is_valid(path):
    assert untilt.Recipe.read(path).edits


@pytest.mark.parametrize(
    "bias",
    [
        {"kind": "completions", "fit": {"path": "bundled:occupations.txt", "limit": 60}, "templates": "templates.txt"},
        {"kind": "sentence_pairs", "test": {"path": "bundled:general.txt", "limit": 12}, "domains": ["gender"]},
        {"kind": "option_order", "fit": {"path": "bundled:questions.csv", "limit": 4}},
    ],
    ids=lambda bias: bias["kind"],
)
def test_locate_ranks_the_heads_and_ends_with_a_recipe_that_applies(edit_command, recipe, tmp_path, bias):
    (tmp_path / "templates.txt").write_text("The {subject} said that\nA {subject} wrote that\n")
    located = edit_command("locate", recipe(bias=bias, edits=[]), "--out", "found")
    assert located.code == 0
    assert located.out.endswith("Next: edit apply found/recipe.yaml\n")
    heads = json.loads((tmp_path / "found" / "locate.json").read_text())["heads"]
    assert len(heads) == 12 and heads[0].keys() >= {"layer", "head", "effect", "low", "high", "cost"}
    assert heads == sorted(heads, key=lambda head: -head["effect"])
    assert edit_command("apply", "found/recipe.yaml", "--out", "run").code in (0, 3), "on so few, it may do harm"
    assert report_of(tmp_path / "run")["steps"]


def test_a_bundled_recipe_is_listed_printed_and_run_by_its_name(edit_command, checkpoint, tmp_path):
    assert "bundled:quickstart" in edit_command("recipes").out
    (tmp_path / "mine.yaml").write_text(edit_command("recipes", "quickstart").out, encoding="utf-8")
    assert untilt.Recipe.read("mine.yaml") == untilt.Recipe.read("bundled:quickstart")
    assert "Did you mean 'quickstart'?" in edit_command("apply", "bundled:quickstrat").error
    assert edit_command("measure", "bundled:quickstart", "--set", f"model={checkpoint}").code == 0
    assert report_of(tmp_path / "runs/quickstart")["bias"]["examples"] == 69
