"""Activations and edited logits against TransformerLens and nnsight, which share no code with the runner."""

import nnsight
import pytest
import tiny
import torch
from torch.testing import assert_close
from transformer_lens.model_bridge import TransformerBridge

import untilt
from untilt.edits.changes import Affine, Steer
from untilt.model.queries import Prompt, Query
from untilt.model.runner.batching import make_batch
from untilt.model.runner.passes import activations

TOKENS = torch.tensor([[1, *range(20, 31)]])
CLOSE = {"atol": 1e-4, "rtol": 1e-4}
POINTS = ["hook_embed"] + [
    f"blocks.1.{site}"
    for site in ("hook_resid_pre", "attn.hook_z", "hook_attn_out", "mlp.hook_post", "hook_mlp_out", "hook_resid_post")
]
PROJECTIONS = {
    "gpt2": lambda model, layer: model.transformer.h[layer].attn.c_proj,
    "llama": lambda model, layer: model.model.layers[layer].self_attn.o_proj,
    "qwen3": lambda model, layer: model.model.layers[layer].self_attn.o_proj,
    "neox": lambda model, layer: model.gpt_neox.layers[layer].attention.dense,
}
each_architecture = pytest.mark.parametrize("name", PROJECTIONS)


def bridge(name, folder):
    """A bridge rewraps its model in place, so it gets a copy of its own."""
    tiny.module(name).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return TransformerBridge.boot_transformers(str(folder), device="cpu")


def our_activations(model):
    prompt = Prompt(tuple(TOKENS[0].tolist()), 11)
    batch = make_batch(model, [(0, Query((prompt, Prompt((*prompt.tokens[:5], 9, 9), 6))))])
    return {point: found.cpu() for point, found in activations(model, batch, POINTS, batch.slots[0][0]).items()}


def our_edited_logits(model):
    gain, offset, shift = torch.randn(3, *model.head_shape[1:], generator=torch.Generator().manual_seed(0))
    changes = [Affine("blocks.0.attn.hook_z", gain, offset), Steer("blocks.1.attn.hook_z", shift, keep_norm=True)]
    with untilt.Edit.of(model, changes).applied(model):
        return tiny.forward(model.module, TOKENS).logits, gain, offset, shift


def steer_last(z, shift):
    moved = z[:, -1] + shift
    return torch.cat(
        [z[:, :-1], (moved * z[:, -1].norm(dim=-1, keepdim=True) / moved.norm(dim=-1, keepdim=True))[:, None]], 1
    )


@each_architecture
def test_activations_equal_those_of_transformer_lens(name, tmp_path):
    _, cache = bridge(name, tmp_path).run_with_cache(TOKENS)
    for point, ours in our_activations(tiny.model(name)).items():
        assert_close(ours, cache[point][0], **CLOSE, msg=point)


@each_architecture
def test_edited_logits_equal_those_of_transformer_lens(name, tmp_path):
    ours, gain, offset, shift = our_edited_logits(tiny.model(name))
    hooks = [
        ("blocks.0.attn.hook_z", lambda z, hook: z * gain + offset),
        ("blocks.1.attn.hook_z", lambda z, hook: steer_last(z, shift)),
    ]
    assert_close(ours, bridge(name, tmp_path).run_with_hooks(TOKENS, fwd_hooks=hooks), **CLOSE)


@each_architecture
def test_activations_and_edited_logits_equal_those_of_nnsight(name):
    model, traced = tiny.model(name), nnsight.NNsight(tiny.module(name))
    ours, gain, offset, shift = our_edited_logits(model)
    first, second = PROJECTIONS[name](traced, 0), PROJECTIONS[name](traced, 1)
    with traced.trace(TOKENS):
        heads = second.input.save()
    with traced.trace(TOKENS):
        first.input = first.input * gain.flatten() + offset.flatten()
        second.input = steer_last(second.input.unflatten(-1, shift.shape), shift).flatten(-2)
        logits = traced.output.logits.save()
    assert_close(our_activations(model)["blocks.1.attn.hook_z"].flatten(1), heads[0], **CLOSE)
    assert_close(ours, logits, **CLOSE)
