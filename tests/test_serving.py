"""An export is the original's files with other tensors, and adapters that every server reads alike."""

import json
import os
import subprocess
import sys
from datetime import date

import gguf
import peft
import pytest
import tiny
import torch
import transformers
from safetensors.torch import load_file
from torch.testing import assert_close

import untilt
from untilt.data.source import BUNDLED
from untilt.edits.export.checkpoint import rounded
from untilt.model.text import Text

Z, POST, TOKENS = "blocks.1.attn.hook_z", "blocks.2.mlp.hook_post", torch.tensor([[1, *range(20, 29)]])
# vLLM's, from its lora/peft_helper.py and config/lora.py.
VLLM_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)


def low_rank(point, rank, width):
    values, readers = torch.randn(rank, 32 + width, generator=torch.manual_seed(rank)).split([32, width], 1)
    return untilt.LowRank(point, values / 4, readers / 4, readers[:0])


@pytest.fixture
def original(tmp_path):
    """As it lies on the hub: bfloat16, in shards, with a config from transformers 4."""
    tiny.module("llama").bfloat16().save_pretrained(folder := tmp_path / "original", max_shard_size="100KB")
    tiny.tokenizer().save_pretrained(folder)
    config = json.loads((folder / "config.json").read_text())
    del config["rope_parameters"]
    (folder / "config.json").write_text(json.dumps(config | {"rope_theta": 1e6}))
    for name in ("LICENSE", "spiece.model", "pytorch_model.bin", "optimizer.pt", "notes.txt"):
        (folder / name).write_text(name)
    return folder


def test_transformers_4_and_5_read_an_export_alike(original, tmp_path):
    if not (older := os.environ.get("UNTILT_TRANSFORMERS_4")):
        pytest.skip("needs UNTILT_TRANSFORMERS_4, a folder with that release, as .ci/run makes it")
    model = untilt.load(original, device="cpu")
    changes = [low_rank(POST, 2, 48), untilt.Affine(Z, torch.ones(4, 8) / 2, torch.ones(4, 8))]
    out = untilt.Edit.of(model, changes).export(model, tmp_path / "out").folder
    script = (
        "import sys, torch, transformers; assert transformers.__version__ < '5'\n"
        "module = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)\n"
        f"torch.save(module(torch.tensor({TOKENS.tolist()})).logits, sys.argv[2])"
    )
    subprocess.run(
        [sys.executable, "-c", script, out, tmp_path / "4"], env=os.environ | {"PYTHONPATH": older}, check=True
    )
    found = tiny.forward(untilt.load(out, device="cpu").module, TOKENS).logits
    assert_close(torch.load(tmp_path / "4"), found, atol=1e-4, rtol=1e-4)
    assert not torch.allclose(found, tiny.forward(model.module, TOKENS).logits, atol=0.1)


def tensors(folder):
    return {key: value for file in folder.glob("*.safetensors") for key, value in load_file(file).items()}


def test_an_export_changes_the_edited_tensors_and_nothing_else(original, tmp_path):
    model, earlier = untilt.load(original), os.umask(0o027)
    try:
        out = untilt.Edit.of(model, [low_rank(POST, 2, 48)]).export(model, tmp_path / "out").folder
    finally:
        os.umask(earlier)
    assert {file.name for file in original.iterdir()} - {file.name for file in out.iterdir()} == {
        *("pytorch_model.bin", "optimizer.pt", "notes.txt")
    }
    assert sum(file.read_bytes() != (original / file.name).read_bytes() for file in out.iterdir()) == 1
    old, new = tensors(original), tensors(out)
    assert [key for key in old if not torch.equal(old[key], new[key])] == ["model.layers.2.mlp.down_proj.weight"]
    assert {value.dtype for value in new.values()} == {torch.bfloat16}
    assert os.name != "posix" or {file.stat().st_mode & 0o777 for file in out.iterdir()} == {0o640}


def test_weights_and_a_template_that_were_changed_after_loading_are_exported_as_they_are(original, tmp_path):
    model = untilt.load(original, dtype="bfloat16")
    model.tokenizer.chat_template = "{{ messages[0].content }}"
    edit = untilt.Edit.of(model, [low_rank(POST, 2, 48)])
    assert untilt.load(edit.export(model, tmp_path / "one").folder).text.chat("a") == "a"
    model.module.lm_head.weight.data *= 2
    out = edit.export(model, tmp_path / "two", any_weights=True).folder
    assert torch.equal(tensors(out)["lm_head.weight"], model.module.lm_head.weight.cpu())


def test_llamas_added_biases_join_the_index_and_one_key_of_the_config(original, tmp_path):
    model = untilt.load(original)
    edit = untilt.Edit.of(model, [untilt.Affine(Z, torch.ones(4, 8), torch.ones(4, 8))])
    out = edit.export(model, tmp_path / "out").folder
    old, new = (json.loads((folder / "config.json").read_text()) for folder in (original, out))
    assert new == old | {"attention_bias": True}
    with edit.applied(model):
        assert_close(
            tiny.forward(untilt.load(out).module, TOKENS).logits,
            tiny.forward(model.module, TOKENS).logits,
            atol=0.05,
            rtol=0,
        )


def test_a_bias_that_vllm_would_drop_is_refused(tmp_path):
    model = tiny.model("qwen3")
    with pytest.raises(untilt.InputError, match="no bias there"):
        untilt.Edit.of(model, [untilt.Affine(Z, torch.ones(4, 12), torch.ones(4, 12))]).export(model, tmp_path / "out")


def test_a_faint_change_survives_bfloat16():
    old = torch.randn(200, 200, generator=torch.manual_seed(0)).bfloat16()
    change = 0.002 * old.double()
    held = [
        ((new.double() - old.double()) * change).sum() / change.square().sum()
        for new in ((old + change).bfloat16(), rounded(old + change, old))
    ]
    assert held[0] < 0.3 and held[1] == pytest.approx(1, abs=0.05)


def test_an_adapter_has_one_rank_one_scale_and_no_bias(original, tmp_path):
    model = untilt.load(original, device="cpu")
    edit = untilt.Edit.of(model, [low_rank(POST, 2, 48), low_rank(Z, 5, 32)])
    out = edit.export(model, tmp_path / "out", format="peft").folder
    config = json.loads((out / "adapter_config.json").read_text())
    assert config["r"] == config["lora_alpha"] == 5 and config["base_model_name_or_path"] == "original"
    assert not any(config[key] for key in ("rank_pattern", "alpha_pattern", "lora_bias", "use_dora", "use_rslora"))
    assert config["bias"] == "none" and not config["modules_to_save"] and config["r"] <= max(VLLM_RANKS)
    assert all(key.endswith(("lora_A.weight", "lora_B.weight")) and 5 in own.shape for key, own in tensors(out).items())
    adapted = peft.PeftModel.from_pretrained(untilt.load(original, device="cpu").module, out)
    with edit.applied(model):
        assert_close(
            tiny.forward(adapted, TOKENS).logits, tiny.forward(model.module, TOKENS).logits, atol=1e-4, rtol=1e-4
        )


def run_with(recipe, checkpoint, changes, tmp_path, **settings):
    untilt.Edit.of(untilt.load(checkpoint), changes).save(tmp_path / "saved")
    return untilt.apply_recipe(recipe(edits=[{"method": "saved", "path": str(tmp_path / "saved")}], **settings))


def test_a_dense_edit_is_compressed_and_its_constant_approximated_and_the_card_has_the_new_figures(
    recipe, checkpoint, tmp_path
):
    dense = untilt.WeightDelta(
        POST, (torch.randn(32, 3) @ torch.randn(3, 48) + torch.randn(32, 48) / 1e4) / 500, torch.ones(32) / 500
    )
    run = run_with(recipe, checkpoint, [dense], tmp_path)
    exported = run.export(tmp_path / "out", format="peft", ignore_guard=True)
    assert "from rank 33 to 16" in exported.note and "measured again" in exported.note
    assert "compressed from rank" in (tmp_path / "out/README.md").read_text()
    assert not any("bias" in key for key in tensors(tmp_path / "out"))


def test_an_approximation_that_loses_the_verdict_is_not_shipped(recipe, checkpoint, tmp_path):
    steer = untilt.Steer("blocks.1.hook_resid_post", 50 * torch.randn(32, generator=torch.manual_seed(0)), False)
    run = run_with(recipe, checkpoint, [steer], tmp_path)
    run.report.update(verdict="reduced", guard=run.report["guard"] | {"passed": True})
    with pytest.raises(untilt.GuardError, match="acts at every token"):
        run.export(tmp_path / "out", format="gguf")
    assert not (tmp_path / "out").exists()


def test_gguf_files_have_llama_cpps_names_and_shapes(llama, tmp_path):
    def read(change, name):
        [file] = untilt.Edit.of(llama, [change]).export(llama, tmp_path / name, format="gguf").folder.glob("*.gguf")
        reader = gguf.GGUFReader(file)
        return {key: own.contents() for key, own in reader.fields.items()}, {
            one.name: one.data.shape for one in reader.tensors
        }

    fields, shapes = read(low_rank(POST, 2, 48), "lora")
    assert shapes == {"blk.2.ffn_down.weight.lora_a": (2, 48), "blk.2.ffn_down.weight.lora_b": (32, 2)}
    keys = ("general.architecture", "general.type", "adapter.type", "adapter.lora.alpha")
    assert [fields[key] for key in keys] == ["llama", "adapter", "lora", 0]
    shift = untilt.Affine("blocks.2.hook_resid_pre", torch.ones(32), torch.ones(32))
    assert read(shift, "vector")[1] == {"direction.1": (32,)}
    with pytest.raises(untilt.InputError, match="later layer"):
        read(untilt.Affine("blocks.0.hook_resid_post", torch.ones(32), torch.ones(32)), "first")


@pytest.mark.parametrize(
    ("template", "prompt"),
    [
        ("{{ messages[0].content }}<think>\n{{ '' }}", "a<think>\n\n</think>\n\n"),
        (
            "{# <|channel|> #}{{ messages[0].content }}<|start|>assistant",
            "a<|start|>assistant<|channel|>final<|message|>",
        ),
        ({"tools": "no", "default": "{{ messages[0].content }}!"}, "a!"),
        ("{{ strftime_now('%Y-%m-%d') }}", str(date.today())),
    ],
    ids=["reasoning", "gpt-oss", "named", "dated"],
)
def test_todays_templates_end_where_the_answer_begins(template, prompt):
    assert Text(tiny.tokenizer(template)).chat("a") == prompt


def test_a_few_weights_in_float32_do_not_decide_the_dtype():
    module = tiny.module("instructblip").half()
    module.query_tokens.data = module.query_tokens.data.float()
    assert (module.dtype, untilt.load(module, tiny.processor("instructblip")).dtype) == (torch.float32, torch.float16)


def test_a_layer_without_heads_is_refused_before_the_weights_load(tmp_path):
    settings = tiny.FURTHER["granitemoehybrid"][1] | {"num_attention_heads": 6, "head_dim": 8}
    transformers.GraniteMoeHybridConfig(**settings).save_pretrained(tmp_path)
    with pytest.raises(untilt.InputError, match="no heads in layer 0"):
        untilt.load(tmp_path)


def test_export_and_generate_keep_the_runs_placement_where_they_can(recipe):
    from untilt.model import Checkpoint

    spread = Checkpoint(name="m", device_map="auto", max_memory={"cpu": "1GiB"})
    assert spread.where_possible() == spread
    assert Checkpoint(name="m", device="cpu").where_possible().device == "cpu"
    assert Checkpoint(name="m", device="cuda:99").where_possible().device == "auto"


def test_a_dry_run_needs_no_weights_and_writes_nothing(edit_command, recipe, checkpoint, tmp_path):
    for file in checkpoint.glob("*.j*"):
        (tmp_path / file.name).write_bytes(file.read_bytes())
    result = edit_command("apply", recipe(model=str(tmp_path)), "--dry-run")
    assert result.code == 0 and "GB on the CPU" in result.out and not (tmp_path / "runs").exists()


def test_a_run_whose_examples_are_gone_still_exports_and_says_what_was_not_measured(recipe, original, tmp_path):
    (file := tmp_path / "mine.csv").write_bytes((BUNDLED / "questions.csv").read_bytes())
    bias = {"kind": "option_order", "fit": {"path": str(file), "limit": 4}}
    dense = untilt.WeightDelta(POST, torch.randn(32, 48, generator=torch.manual_seed(5)) / 200, torch.zeros(32))
    run = run_with(recipe, original, [dense], tmp_path, model=str(original), bias=bias)
    assert "rounded" in (note := run.export(tmp_path / "one", ignore_guard=True).note) and "measured again." in note
    file.unlink()
    assert "not measured" in run.export(tmp_path / "two", ignore_guard=True).note
    assert not run.export(tmp_path / "three", format="peft", ignore_guard=True).note
