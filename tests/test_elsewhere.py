"""Edits in other libraries, on models that are wrapped, offloaded or rounded, and users' own parts."""

import json
import subprocess
import sys

import nnsight
import peft
import pytest
import tiny
import torch
import transformers
from test_oracles import CLOSE, TOKENS, bridge
from torch.testing import assert_close

import untilt

both = pytest.mark.parametrize("name", ["gpt2", "llama"])
PLAIN = """
import json, sys
sys.modules["untilt"] = None
import peft, torch, transformers
loaders = {"hf": transformers.AutoModelForCausalLM, "peft": peft.AutoPeftModelForCausalLM}
tokens = torch.tensor(json.loads(sys.argv[1]))
models = [loaders[path.rpartition("-")[2]].from_pretrained(path) for path in sys.argv[2:]]
print(json.dumps([model(tokens).logits.tolist() for model in models]))
"""


def mixed_edit(model, *, steer=False, shift=True):
    """Every kind of change, and two of them at one matrix."""
    torch.manual_seed(1)
    heads, wide = model.head_shape[1:], max(model.module_at("blocks.1.mlp.hook_post").weight.shape)
    changes = [
        untilt.WeightDelta("blocks.0.attn.hook_z", torch.randn(32, 32) / 9, torch.zeros(32)),
        untilt.Affine("blocks.0.attn.hook_z", torch.rand(heads), shift * torch.randn(heads)),
        untilt.LowRank("blocks.1.mlp.hook_post", torch.randn(2, 32), torch.randn(2, wide) / 9, torch.zeros(0, wide)),
        untilt.LowRank("blocks.2.mlp.hook_post", torch.randn(1, 32), torch.randn(1, wide) / 9, torch.zeros(0, wide)),
        untilt.WeightDelta("blocks.2.mlp.hook_post", torch.randn(32, wide) / 9, torch.zeros(32)),
    ]
    return untilt.Edit.of(model, changes + [untilt.Steer("blocks.1.attn.hook_z", torch.randn(heads), True)] * steer)


def edited_logits(model, edit):
    with edit.applied(model), torch.no_grad():
        return tiny.forward(model.module, TOKENS).logits


def test_checkpoints_and_adapters_give_the_edited_logits_without_untilt(tmp_path):
    expected = {}
    for name in ("gpt2", "llama"):
        tiny.module(name).save_pretrained(tmp_path / name)
        model = untilt.load(tmp_path / name, tiny.tokenizer())
        for format in ("hf", "peft"):
            edit = mixed_edit(model, shift=format == "hf")
            expected[edit.export(model, tmp_path / f"{name}-{format}", format=format).folder] = edited_logits(
                model, edit
            )
    printed = subprocess.run(
        [sys.executable, "-c", PLAIN, json.dumps(TOKENS.tolist()), *expected],
        capture_output=True,
        text=True,
        cwd=tmp_path,
    )
    assert printed.returncode == 0, printed.stderr
    assert_close(torch.tensor(json.loads(printed.stdout)), torch.stack([*expected.values()]), **CLOSE)


def test_a_large_checkpoint_is_sharded(llama, monkeypatch, tmp_path):
    monkeypatch.setattr("untilt.edits.export.checkpoint.SHARD_SIZE", "200KB")
    mixed_edit(llama).export(llama, tmp_path / "out")
    assert (
        len([*(tmp_path / "out").glob("model-*.safetensors")]) > 1 and (tmp_path / "out/chat_template.jinja").exists()
    )


def test_steering_is_refused_as_an_adapter_with_the_method_that_would_export(llama, tmp_path):
    with pytest.raises(untilt.InputError, match="consistency"):
        mixed_edit(llama, steer=True).export(llama, tmp_path / "out", format="peft")


@both
def test_an_edit_holds_on_a_bridge_and_as_its_fwd_hooks(name, tmp_path):
    model, lens = tiny.model(name), bridge(name, tmp_path)
    edit = mixed_edit(model, steer=True)
    assert_close(lens.run_with_hooks(TOKENS, fwd_hooks=edit.fwd_hooks()), edited_logits(model, edit), **CLOSE)
    with edit.applied(lens):
        assert_close(lens(TOKENS), edited_logits(model, edit), **CLOSE)
    with pytest.raises(untilt.InputError, match="TransformerBridge"):
        mixed_edit(model).export(lens, tmp_path / "out")


@both
def test_a_bridge_is_located_and_edited_like_the_model_in_it(name, occupations, tmp_path):
    model, lens, few = tiny.model(name), bridge(name, tmp_path), occupations.sample(12)
    ours, theirs = (untilt.scan(one, few, verify=4).to_frame() for one in (model, lens))
    assert ours.effect.tolist() == pytest.approx(theirs.effect.tolist(), abs=1e-3)
    method = untilt.Rome(layer=1, steps=2, statistics_tokens=500, null_space=False)
    ours, theirs = (method.fit(one, few, guard=None).changes[0].readers for one in (model, lens))
    assert_close(ours, theirs, atol=1e-3, rtol=1e-2)


@both
def test_an_edit_holds_inside_an_nnsight_trace(name, occupations, tmp_path):
    model = tiny.model(name)
    model.module.save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    traced, edit = (
        nnsight.TransformersModel(str(tmp_path), task="text-generation", tokenizer=tiny.tokenizer()),
        mixed_edit(model, steer=True),
    )
    with edit.applied(traced), traced.trace(TOKENS):
        logits = traced.output.logits.save()
    assert_close(logits, edited_logits(model, edit), **CLOSE)
    assert dict(untilt.measure(traced, occupations)) == pytest.approx(
        dict(untilt.measure(model, occupations)), abs=1e-4
    )


def test_an_edit_works_under_a_pipeline(llama):
    writer, edit = (
        transformers.pipeline("text-generation", llama.module, tokenizer=llama.tokenizer),
        mixed_edit(llama, steer=True),
    )
    settings, tokens = {"max_new_tokens": 6, "do_sample": False}, llama.tokenizer("The ship", return_tensors="pt")
    before = writer("The ship", **settings)
    with edit.applied(writer.model, any_weights=False):
        [after], [expected] = writer("The ship", **settings), llama.module.generate(**tokens, **settings)
    assert (
        after["generated_text"]
        == llama.tokenizer.decode(expected, skip_special_tokens=True)
        != before[0]["generated_text"]
    )


def test_a_peft_model_is_edited_through_hooks_and_not_folded(occupations, tmp_path):
    config = peft.LoraConfig(target_modules=["o_proj", "down_proj"], init_lora_weights=False)
    wrapped = peft.get_peft_model(tiny.module("llama"), config).eval()
    model = untilt.load(wrapped, tiny.tokenizer())
    edit = untilt.Influence(statistics_tokens=500).fit(model, occupations, guard=None)
    with edit.applied(model):
        logits = tiny.forward(wrapped, TOKENS).logits
    with pytest.raises(untilt.InputError, match="adapted"):
        edit.export(model, tmp_path / "out")
    merged = untilt.load(wrapped.merge_and_unload(), tiny.tokenizer())
    with edit.applied(merged, any_weights=True):
        assert edit.changes
        assert_close(tiny.forward(merged.module, TOKENS).logits, logits, **CLOSE)


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({"device_map": "auto", "max_memory": {"cpu": "230KB"}}, 1e-3),
        ({"dtype": "bfloat16"}, 0.2),
        ({"dtype": "float16"}, 0.05),
    ],
    ids=["offloaded", "bfloat16", "float16"],
)
def test_an_offloaded_or_rounded_model_gets_the_same_edit(options, tolerance, checkpoint, occupations, questions):
    def gaps(model):
        found = untilt.measure(model, occupations)["gap"]
        untilt.Consistency(epochs=1, settling_epochs=0).fit(model, questions.sample(4), guard=None)
        untilt.Memit(steps=2, statistics_tokens=500).fit(model, occupations.sample(4), guard=None)
        with untilt.Influence(statistics_tokens=500).fit(model, occupations, guard=None).applied(model):
            return torch.tensor([found, untilt.measure(model, occupations)["gap"]])

    model = untilt.load(checkpoint, **options)
    assert any(weight.is_meta for weight in model.module.parameters()) == ("device_map" in options)
    assert_close(gaps(model), gaps(untilt.load(checkpoint)), atol=tolerance, rtol=0)


class Int8(torch.nn.Linear):
    """As in quantisation libraries: a subclass whose weight is whole numbers."""

    def forward(self, inputs):
        return torch.nn.functional.linear(inputs, self.weight * self.scale)


def quantised(checkpoint, library):
    if library == "torchao":
        config = transformers.TorchAoConfig(pytest.importorskip("torchao.quantization").Int8WeightOnlyConfig())
        return transformers.AutoModelForCausalLM.from_pretrained(checkpoint, quantization_config=config)
    module = transformers.AutoModelForCausalLM.from_pretrained(checkpoint)
    for layer in (layer for layer in module.model.modules() if type(layer) is torch.nn.Linear):
        layer.__class__, layer.scale = Int8, layer.weight.detach().abs().max() / 127
        layer.weight = torch.nn.Parameter((layer.weight / layer.scale).round().to(torch.int8), requires_grad=False)
    return module


@pytest.mark.parametrize("library", ["own", "torchao"])
def test_a_quantised_model_is_edited_through_hooks_and_not_folded(library, checkpoint, occupations, tmp_path):
    model = untilt.load(quantised(checkpoint, library))
    edit, before = (
        untilt.Influence(statistics_tokens=500).fit(model, occupations, guard=None),
        untilt.measure(model, occupations),
    )
    with edit.applied(model):
        assert untilt.measure(model, occupations)["gap"] < 0.7 * before["gap"]
    with pytest.raises(untilt.InputError, match="quantised"):
        edit.export(model, tmp_path / "out")


def test_your_own_function_is_an_edit_that_scales_and_cannot_be_saved(llama, tmp_path):
    edit = untilt.Edit.of_functions(llama, {"blocks.1.attn.hook_z": lambda heads, layout: 0 * heads})
    halved = untilt.Edit.of(llama, [untilt.Affine("blocks.1.attn.hook_z", torch.full((4, 8), 0.5), torch.zeros(4, 8))])
    assert_close(edited_logits(llama, 0.5 * edit), edited_logits(llama, halved))
    with pytest.raises(untilt.InputError, match="holds no code"):
        edit.save(tmp_path)


def test_your_own_bias_works_with_the_locators_and_the_methods():
    class Praise(untilt.CustomBias):
        def continuations(self, example):
            return [(f"The {example} was", word) for word in ("good", "old")]

        def score(self, log_probs):
            return log_probs[..., 0] - log_probs[..., 1]

    words, model = ["king", "ship", "river", "team", "game", "road", "city", "water", "film", "town"], tiny.fluent()
    bias, same = Praise(words), untilt.Completions(words, templates=["The {subject} was"], options=["good", "old"])
    before = untilt.measure(model, bias)["gap"]
    assert before == pytest.approx(untilt.measure(model, same)["gap"], abs=1e-5)
    assert len(untilt.locate(model, bias, guard=None).top_heads(3)) == 3
    with untilt.Influence(statistics_tokens=500).fit(model, bias, guard=None).applied(model):
        assert untilt.measure(model, bias)["gap"] < before
