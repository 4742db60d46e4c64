"""The cache, patterns, the lens, paths and neurons: right in every architecture, and drawn before and after."""

import planted
import pytest
import support
import tiny
import torch
from browser import MARKUP, opened
from test_oracles import CLOSE, bridge
from torch.testing import assert_close
from transformer_lens.model_bridge import TransformerBridge
from transformer_lens.patching import get_act_patch_direct_path

import untilt

TEXTS = ["The king said that the king", "A film"]
SITES = ["hook_resid_pre", "attn.hook_z", "hook_attn_out", "mlp.hook_post", "hook_mlp_out", "hook_resid_post"]


@pytest.fixture(scope="module")
def llama():
    """Its own, since transformers leaves its recording hooks on a model whose attention was read."""
    return tiny.model("llama")


def halving(model, site="attn.hook_z"):
    shape = model.run_with_cache("A", f"blocks.0.{site}")[f"blocks.0.{site}"].shape[2:]
    return untilt.Edit.of(model, [untilt.Affine(f"blocks.0.{site}", torch.full(shape, 0.5), torch.full(shape, 0.1))])


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_the_cache_and_the_patterns_are_those_of_transformer_lens(name, tmp_path):
    model, lens = tiny.model(name), bridge(name, tmp_path)
    cache = model.run_with_cache(TEXTS, lambda _: True)
    assert len(cache) == 1 + 3 * 7
    for index, tokens in enumerate(model.text.encode(TEXTS)):
        theirs, count = lens.run_with_cache(torch.tensor([tokens]))[1], len(tokens)
        for point, ours in cache.items():
            ours = ours[index, :, :count, :count] if point.endswith("pattern") else ours[index, :count]
            assert_close(ours, theirs[point][0].cpu(), **CLOSE, msg=point)
    assert not cache["hook_embed"][1, count:].any()
    found = untilt.attention_patterns(model, TEXTS[1], ["2.1"])
    assert_close(found["2.1"], theirs["blocks.2.attn.hook_pattern"][0, 1].cpu(), **CLOSE)


@pytest.mark.parametrize("site", SITES)
def test_a_cache_under_an_edit_holds_the_edited_value_here_and_in_transformer_lens(site, llama, tmp_path):
    lens, edit, point = bridge("llama", tmp_path), halving(llama, site), f"blocks.0.{site}"
    expected = 0.5 * llama.run_with_cache(TEXTS[0], point)[point] + 0.1
    with edit.applied(llama):
        ours = llama.run_with_cache(TEXTS[0])
    with edit.applied(lens):
        theirs = lens.run_with_cache(torch.tensor(llama.text.encode(TEXTS[:1])))[1]
    assert_close(ours[point], expected, **CLOSE)
    for name in (point, "blocks.2.hook_resid_post"):
        assert_close(theirs[name].cpu(), ours[name], **CLOSE)


@pytest.mark.parametrize("name", support.ARCHITECTURES)
def test_patterns_are_distributions_and_the_lens_ends_in_the_models_own_answer(name):
    model = tiny.model(name)
    head = max({0, 1, 2} - model.architecture.mixers.keys()), 1
    kernel, found = model.module.config._attn_implementation, untilt.attention_patterns(model, TEXTS[0], [head])
    if name != "gpt_oss":  # whose sinks take a share
        assert_close(found[head].sum(-1), torch.ones(len(found.tokens)))
    assert found[head].triu(1).any() == (model.architecture.kind != "causal")
    assert model.module.config._attn_implementation == kernel
    if name == "t5":
        with pytest.raises(untilt.InputError, match="needs a causal or masked model"):
            untilt.logit_lens(model, TEXTS[0])
        return
    ids = torch.tensor([[*model.text.encode(TEXTS[:1])[0], *model.objective.closing]], device=model.device)
    logits = model.text_module(input_ids=ids, attention_mask=torch.ones_like(ids), **model.without_pictures(ids)).logits
    assert_close(untilt.logit_lens(model, TEXTS[0]).top_probability[-1], logits[0].softmax(-1).amax(-1).cpu(), **CLOSE)


def test_the_lens_reads_an_early_layer_through_the_last_norm(llama):
    found, stream = untilt.logit_lens(llama, TEXTS[0], ["A"]), llama.run_with_cache(TEXTS[0], "hook_resid_post")
    early = stream["blocks.0.hook_resid_post"][0].to(llama.device)
    expected = llama.module.lm_head(llama.module.model.norm(early)).softmax(-1).cpu()
    assert_close(found.probabilities["A"][0], expected[:, llama.text.encode(["A"], bare=True)[0][0]])
    assert found.to_frame().query("layer == 0").top.tolist() == llama.tokenizer.batch_decode(
        expected.argmax(-1)[:, None]
    )


def test_under_an_edit_each_draws_before_beside_after(llama, tmp_path):
    text = f"{TEXTS[0]} {MARKUP}"
    plain = untilt.attention_patterns(llama, text, "1.0")
    with halving(llama).applied(llama):
        views = untilt.attention_patterns(llama, text, "1.0"), untilt.logit_lens(llama, text, "A")
        views += (llama.run_with_cache(text, "attn.hook_z"),)
    assert_close(views[0].unedited[1, 0], plain[1, 0])
    assert not torch.allclose(views[0][1, 0], plain[1, 0]) and len(plain.charts()["Where head 1.0 attends"].data) == 1
    assert all(len(figure.data) == 2 for view in views for figure in view.charts().values())
    assert "3 hook points" in repr(views[2])
    (tmp_path / "lens.html").write_text(views[1].to_html(), encoding="utf-8")
    with opened(tmp_path / "lens.html") as page:
        assert page.get_by_text("before", exact=True).count() == 2


@pytest.mark.parametrize(("name", "into"), [*(("gpt2", into) for into in "qkv"), ("llama", "q")])
def test_paths_are_those_of_transformer_lens(name, into, tmp_path):
    check_paths(tiny.model(name), bridge(name, tmp_path), into)


def test_the_cache_and_the_paths_of_real_gpt2_are_those_of_transformer_lens():
    model = untilt.load("openai-community/gpt2", dtype="float32", device="cpu")
    lens = TransformerBridge.boot_transformers("openai-community/gpt2", device="cpu")
    theirs = lens.run_with_cache(torch.tensor(model.text.encode(TEXTS[:1])))[1]
    for point, ours in model.run_with_cache(TEXTS[0], lambda _: True).items():
        assert_close(ours, theirs[point], atol=2e-3, rtol=1e-3, msg=point)
    with torch.no_grad():
        check_paths(model, lens, "v", sender=(8, 5), close={"atol": 5e-4, "rtol": 1e-4})  # its logits are near -100


def check_paths(model, lens, into, sender=(0, 1), close=CLOSE):
    source = sender[0]
    row = {"prompt": "The king said that", "subject": "king", "counterfactual": "The city said that"}
    bias = untilt.Completions([row], target="gap")
    own, other = (torch.tensor(model.text.encode([row[key]])) for key in ("prompt", "counterfactual"))
    [he], [she] = model.text.encode([" he", " she"], bare=True)

    def gap(logits):
        return (logits[0, -1, he] - logits[0, -1, she]).abs()

    caches = [lens.run_with_cache(tokens)[1] for tokens in (other, own)]
    theirs = gap(lens(own)) - get_act_patch_direct_path(lens, own, *caches, gap, *sender, into, verbose=False)
    receivers = [(layer, head) for layer in range(source + 1, len(theirs)) for head in range(theirs.shape[1])]
    ours = untilt.path_patching(model, bias, receivers, senders=[sender, (source, 2)], into=into)
    assert_close(torch.stack([ours[to][sender] for to in receivers]), theirs[source + 1 :].flatten().detach(), **close)
    assert theirs[source + 1 :].abs().max() > 0.005


def test_the_planted_head_reaches_the_output_directly_and_not_under_its_ablation():
    model, bias = planted.model("head"), planted.completions("head")
    with untilt.AblateHeads(heads=["1.2"], replacement="zero").fit(model, bias, guard=None).applied(model):
        found = untilt.path_patching(model, bias, ["output", "2.0"])
    assert int(found.unedited["output"].argmax()) == 1 * 4 + 2 and found["output"][1, 2] == 0
    assert found["2.0"][2].isnan().all() and len(found.to_frame()) == 12 + 8
    assert all(len(figure.data) == 2 for figure in found.charts().values()) and "paths" in repr(found)


def test_the_planted_neurons_are_found_and_their_effect_is_that_of_really_removing_them():
    model, bias = planted.model("mlp"), planted.completions("mlp")
    found = untilt.locate(model, bias, parts="neurons", replacement="zero", verify=6, guard=untilt.Guard(tokens=64))
    assert set(found.top_neurons(2)) == {(1, 0), (1, 1)} and "Neuron 1." in repr(found)

    def remove(neurons, layout):
        neurons[..., found.top_neurons(1)[0][1]] *= layout.position == 0
        return neurons

    with untilt.Edit.of_functions(model, {"blocks.1.mlp.hook_post": remove}).applied(model):
        left = bias.figures(bias.table(model))["spread"]
        again = untilt.locate(model, bias, parts="neurons", guard=None)
    assert found.to_frame().effect[0] == pytest.approx(found.level - left, abs=1e-4)
    assert len(again.charts()["Neurons, under mean ablation"].data) == 2


@pytest.mark.parametrize(
    ("look", "message"),
    [
        (lambda model: model.run_with_cache("A", "blocks.0.attn.hook_zz"), "no hook point"),
        (lambda model: model.run_with_cache("A", lambda _: False), "selects no hook point"),
        (lambda model: model.run_with_cache(["A", ""]), "none of them empty"),
        (lambda model: model.run_with_cache(["A", "king " * 5000]), "Text 2: the prompt has"),
        (lambda model: untilt.attention_patterns(model, "A", ["9.0"]), "out of range"),
        (lambda model: untilt.logit_lens(model, "A", ["no one token"]), "is not one token"),
        (lambda model: untilt.path_patching(model, planted.completions("head"), "0.1"), "No sender stands before"),
        (lambda model: untilt.probe(model, planted.pairs("head")), "needs groups"),
        (lambda _: untilt.logit_lens(torch.nn.Linear(2, 2), "A"), "needs a language model"),
    ],
)
def test_what_cannot_be_looked_at_is_refused(llama, look, message):
    with pytest.raises(untilt.InputError, match=message):
        look(llama)
