"""What goes wrong between a verdict and a shipped model: foreign weights, empty proofs, cards, folders and kills."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import peft
import pytest
import tiny
import torch
import transformers
import yaml
from markdown_it import MarkdownIt

import untilt
from untilt.edits.changes import RowDelta


def gain(model, value):
    return untilt.Edit.of(model, [untilt.Affine("blocks.1.attn.hook_z", torch.full((4, 8), value), torch.zeros(4, 8))])


def adapted(**options):
    config = peft.LoraConfig(target_modules=["q_proj", "v_proj"], **{"init_lora_weights": False} | options)
    return peft.get_peft_model(tiny.module("llama"), config)


def with_one_embedding_changed():
    module = tiny.module("llama")
    module.model.embed_tokens.weight.data[777] *= 1.01
    return module


OTHER_WEIGHTS = {
    "merged adapter": lambda: adapted().merge_and_unload(),
    "merged adapter, rounded": lambda: adapted().merge_and_unload().bfloat16(),
    "active adapter": adapted,
    "one embedding": with_one_embedding_changed,
}


@pytest.mark.parametrize("name", OTHER_WEIGHTS)
def test_an_edit_refuses_a_model_that_differs_in_any_weight(llama, name):
    with pytest.raises(untilt.InputError, match="differ from those"), gain(llama, 0.5).applied(OTHER_WEIGHTS[name]()):
        pass
    with gain(llama, 0.5).applied(adapted(init_lora_weights=True)):  # a fresh adapter changes nothing
        pass


def test_an_export_of_embeddings_is_proved_on_its_own_words(tmp_path, monkeypatch):
    module = transformers.BertForSequenceClassification(transformers.BertConfig(**tiny.SIZES)).eval()
    model = untilt.load(module, tiny.processor("bert"))
    rows = torch.tensor(sorted(model.processor(" king ship", add_special_tokens=False).input_ids))
    edit = untilt.Edit.of(model, [RowDelta(model.embedding_point, rows, torch.randn(2, 32))])
    assert edit.export(model, tmp_path / "whole").effect > 1e-3
    monkeypatch.setattr("untilt.edits.export.checkpoint.fold", lambda *_, **__: None)
    with pytest.raises(untilt.NumericalError, match="not kept"):
        edit.export(model, tmp_path / "lost")


def test_an_edit_that_rounding_loses_or_that_does_nothing_is_not_exported(tmp_path):
    model = untilt.load(tiny.module("llama").bfloat16(), tiny.tokenizer())
    with pytest.raises(untilt.NumericalError, match="too faint for that: export an adapter"):
        gain(model, 1.001).export(model, tmp_path / "rounded")
    with pytest.raises(untilt.InputError, match="changes nothing"):
        gain(model, 1.0).export(model, tmp_path / "nothing")
    assert not list(tmp_path.iterdir())
    assert gain(model, 1.001).export(model, tmp_path / "adapter", format="peft").folder.is_dir()


def test_the_guard_follows_weights_that_change_in_place():
    model, guard = tiny.model("llama"), untilt.Guard(tokens=512)
    assert guard.judge(model) == (True, 0)
    model.module.lm_head.weight.data *= 0.3
    assert guard.judge(model) == (True, 0)


@pytest.mark.parametrize("method", ["named heads", "fixed steering"])
def test_an_edit_of_fixed_strength_that_breaks_the_guard_says_so(method, questions):
    heads = [(layer, head) for layer in range(3) for head in range(4)]
    fixed = untilt.AblateHeads(heads=heads) if method == "named heads" else untilt.SteerFair(alpha=25, top_k="all")
    with pytest.warns(UserWarning, match="breaks the guard"):
        edit = fixed.fit(tiny.fluent(), questions, guard=untilt.Guard(tokens=512, max_perplexity_increase=0.001))
    assert edit.changes and "breaks the guard" in edit.steps[0]["summary"]


def test_the_model_card_has_the_verdict_the_warnings_and_the_users_text_unharmed(recipe, tmp_path):
    template, guard = "/no_think  _{question}_ &amp; ~~{options}~~", {"tokens": 64, "max_perplexity_increase": None}
    bias = {"kind": "option_order", "fit": {"path": "bundled:questions.csv", "limit": 8}, "template": template}
    run = untilt.apply_recipe(recipe(bias=bias, guard=guard))
    run.report["warnings"].append("Mind _this_, ~~that~~, &amp; <b>$5 or $6</b>.")
    run.export(tmp_path / "out", ignore_guard=True)
    card = (tmp_path / "out/README.md").read_text(encoding="utf-8")
    blocks = MarkdownIt("gfm-like", {"linkify": False}).parse(card)
    text = "".join(part.content for block in blocks for part in block.children or () if part.type == "text")
    shown = yaml.safe_load(next(block.content for block in blocks if block.type == "fence"))
    assert len(run.report["warnings"]) > 1 and all(warning in text for warning in run.report["warnings"])
    assert "intervals mean little" in text and " ".join(repr(run).split("\n ")[0].split()) in text
    assert (shown["bias"]["template"], shown["guard"]["max_perplexity_increase"]) == (template, None)
    assert str(tmp_path.parent) not in card


def test_the_current_folder_is_filled_and_not_replaced(recipe, edit_command, tmp_path, monkeypatch):
    file = recipe(guard=False)
    for name, commands in {
        "run": [("apply", file, "--out", "."), ("apply", file, "--out", "../run", "--force")],
        "out": [("export", tmp_path / "run", "--to", ".")],
    }.items():
        (tmp_path / name).mkdir()
        monkeypatch.chdir(tmp_path / name)
        for command in commands:
            assert edit_command(*command).code == 0
            assert Path().samefile(tmp_path / name) and any(Path().iterdir())
    assert json.loads(Path("config.json").read_text())["model_type"] == "llama"
    assert not list(tmp_path.glob(".*"))


KILLED = """
import os, sys, torch, untilt
model = untilt.load(sys.argv[1])
import untilt.edits.export.export as exporting
exporting.proved = lambda *_: os.kill(os.getpid(), int(sys.argv[2]))
change = untilt.Affine("blocks.1.attn.hook_z", torch.zeros(4, 8), torch.zeros(4, 8))
untilt.Edit.of(model, [change]).export(model, "out")
"""


@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
def test_a_killed_export_leaves_no_weights_behind(checkpoint, tmp_path):
    command = [sys.executable, "-c", KILLED, checkpoint, str(signal.SIGKILL.value)]
    assert subprocess.run(command, cwd=tmp_path, check=False).returncode == -signal.SIGKILL
    for _ in range(100):
        time.sleep(0.1 * any(tmp_path.iterdir()))
    assert not list(tmp_path.iterdir())


def test_what_a_power_cut_left_goes_with_the_next_export_but_a_running_one_stays(llama, tmp_path):
    from untilt.writing import staged_weights

    (tmp_path / ".old.unfinished-x/new").mkdir(parents=True)
    (tmp_path / ".old.unfinished-x/lock").touch()
    with staged_weights(tmp_path / "other") as running:
        running.mkdir()
        gain(llama, 0.5).export(llama, tmp_path / "out")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["other", "out"]


def test_a_tokenizer_that_cannot_be_written_gives_a_message(llama, tmp_path, monkeypatch):
    def onto_nothing(tokenizer, _):
        tokenizer.backend_tokenizer.save(str(tmp_path / "missing/tokenizer.json"))

    monkeypatch.setattr(type(llama.processor), "save_pretrained", onto_nothing)
    with pytest.raises(OSError, match="Cannot write the tokenizer"):
        gain(llama, 0.5).export(llama, tmp_path / "out")
    assert not list(tmp_path.iterdir())
