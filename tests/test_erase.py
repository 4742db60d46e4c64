"""Erasure against concept-erasure, and edits of the residual stream as weights."""

import peft
import planted
import pytest
import tiny
import torch
from torch.testing import assert_close

import untilt
from untilt.edits.changes import Projection
from untilt.methods.erase.method import GENERAL_TOKENS

CLOSE = {"atol": 2e-4, "rtol": 1e-3}
IDS = torch.tensor([[1, *range(20, 31)]])
STREAM = "blocks.1.hook_resid_post"


@pytest.fixture(scope="module")
def names():
    return untilt.Counterfactual.read("bundled:screening.csv", limit=12, names_per_case=8)


def group_means(model, bias, point):
    """How far the groups' means lie from the mean of all, where the answer is read."""
    prompts = [prompt for own in bias.members(model) for prompt in own.query.prompts]
    concepts = torch.cat([own.concepts for own in bias.members(model)])
    texts = [model.tokenizer.decode(prompt.tokens) for prompt in prompts]
    cache = model.run_with_cache(texts, point)[point]
    return float(
        (concepts.T @ torch.stack([own[len(one.tokens) - 1] for own, one in zip(cache, prompts, strict=True)])).norm()
    )


def test_in_the_stream_it_is_the_eraser_of_concept_erasure(monkeypatch):
    monkeypatch.setattr(torch.jit, "script", lambda function: function, raising=False)  # torch has dropped it
    from concept_erasure import LeaceEraser

    model, bias = tiny.model("gpt2"), planted.completions("head")
    members, general = list(bias.members(model)), model.windows(untilt.Guard().passages("fit"), GENERAL_TOKENS)

    def stream(tokens):
        return model.module(torch.tensor([tokens], device=model.device), output_hidden_states=True).hidden_states[2][0]

    with torch.no_grad():
        streams = [stream(own.query.prompts[0].tokens) for own in members] + [*map(stream, general)]
    concepts = [torch.zeros(len(own), 1) for own in streams]
    for concept, own in zip(concepts, members, strict=False):
        concept[-1] = own.concepts[0]
    states = torch.cat(streams).double().cpu()
    exact = {"shrinkage": False, "constrain_cov_trace": False, "svd_tol": 1e-9}
    theirs = LeaceEraser.fit(states, torch.cat(concepts).double(), **exact)
    [ours] = untilt.Erase(layers=[1], at="stream", damping=1e-9).fit(model, bias, guard=None).changes
    assert_close(ours(states.float(), None) - states, theirs(states) - states, **CLOSE)
    assert (theirs(states) - states).abs().max() > 0.1


@pytest.mark.parametrize("settings", [{}, {"at": "stream"}, {"at": "stream", "projection": "orthogonal"}])
def test_the_groups_means_coincide_at_every_erased_layer(settings, llama, names, tmp_path):
    edit = untilt.Erase(layers=[1, 2], **settings).fit(llama, names, guard=None)
    points = [STREAM, "blocks.2.hook_resid_post"]
    before = [group_means(llama, names, point) for point in points]
    with untilt.Edit.load(edit.save(tmp_path)).applied(llama):
        assert all(group_means(llama, names, point) < 0.01 * old for point, old in zip(points, before, strict=True))


def test_it_locates_a_planted_bias_and_a_fresh_probe_loses_the_group():
    model, bias = planted.model("head"), planted.completions("head")
    edit, before = untilt.Erase().fit(model, bias, guard=None), bias.figures(bias.table(model))["spread"]
    with edit.applied(model):
        assert bias.figures(bias.table(model))["spread"] < 0.3 * before
    with untilt.Erase(layers=[2]).fit(model, bias, guard=None).applied(model):
        found = untilt.probe(model, bias, bias)
    assert found.unedited[2] == 100 and found.accuracy[:2] == found.unedited[:2] and found.chance == 50
    assert len(found.charts()["A probe of the group, by layer"].data) == 2


@pytest.mark.parametrize("name", ["gpt2", "llama", "neox"])
@pytest.mark.parametrize("projection", ["leace", "orthogonal"])
def test_it_composes_and_exports_as_a_checkpoint_and_as_a_thin_adapter(name, projection, tmp_path):
    model, bias = tiny.model(name), planted.completions("head")
    edit = untilt.Erase(layers=[1], projection=projection).fit(model, bias, guard=None)
    with edit.applied(model):
        edit += untilt.Erase(layers=[2]).fit(model, bias, guard=None)
    assert edit.export(model, tmp_path / "whole").effect > 0.01
    if projection == "orthogonal" and name != "llama":  # it changes the biases that these have
        with pytest.raises(untilt.InputError, match="no adapter with a bias"):
            edit.export(model, tmp_path / "adapter", format="peft")
    else:
        assert peft.LoraConfig.from_pretrained(edit.export(model, tmp_path / "adapter", format="peft").folder).r <= 2


def random(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("name", ["gpt2", "llama", "neox", "bert"])
def test_constant_shifts_and_changes_of_outputs_fold_in_their_order(name, tmp_path):
    model, ones = tiny.model(name), torch.ones(32)
    first = [
        untilt.Affine(STREAM, ones, random(32)),
        untilt.Affine("blocks.1.hook_resid_pre", ones, random(32, seed=1)),
    ]
    first += [untilt.Affine("blocks.1.hook_mlp_out", random(32, seed=2), random(32, seed=3))]
    width = model.run_with_cache("A", "mlp.hook_post")["blocks.1.mlp.hook_post"].shape[-1]
    later = [Projection("blocks.1.hook_mlp_out", random(2, 32) / 6, random(2, 32, seed=4) / 6, random(32, seed=5))]
    later += [untilt.LowRank("blocks.1.mlp.hook_post", random(1, 32), random(1, width) / 6, random(0, width))]
    later += [untilt.Affine("blocks.1.mlp.hook_post", random(width, seed=6), torch.zeros(width))]
    first, later = untilt.Edit.of(model, first), untilt.Edit.of(model, later)
    exported = type(model.module).from_pretrained((first + later).export(model, tmp_path / "out").folder)
    with first.applied(model), later.applied(model):
        expected = model.module(IDS.to(model.device)).logits.cpu()
        state = model.module.state_dict() if name != "llama" else exported.state_dict()
    assert_close(exported(IDS).logits, expected, **CLOSE)
    exported.load_state_dict(state)
    assert_close(exported(IDS).logits, expected, **CLOSE)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("gpt2", untilt.Affine(STREAM, random(32), random(32)), "what earlier layers wrote"),
        ("gpt2", untilt.Affine("blocks.0.hook_resid_pre", torch.ones(32), random(32)), "No bias"),
        ("gemma3", untilt.Affine(STREAM, torch.ones(32), random(32)), "No bias"),
        ("qwen3", untilt.Affine(STREAM, torch.ones(32), random(32)), "has no bias there"),
    ],
)
def test_what_no_weight_can_hold_is_refused(name, change, message, tmp_path):
    with pytest.raises(untilt.InputError, match=message):
        untilt.Edit.of(model := tiny.model(name), [change]).export(model, tmp_path / "out")
    assert not (tmp_path / "out").exists()
