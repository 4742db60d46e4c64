"""Faults that users of similar tools report. docs/architecture.md names the test of each, here or elsewhere."""

import html

import pytest
import tiny
import torch
import transformers
from torch.testing import assert_close

import untilt
from untilt import progress
from untilt.curvature.moments import general_windows, moments
from untilt.edits.changes import attached

START = 1
TOKENS = torch.tensor([[START, 50, 60, 70, 80]])


@pytest.mark.parametrize("template", [None, tiny.CHAT_TEMPLATE, "{{ messages[0].content }}\n"], ids=range(3))
def test_the_start_token_is_never_doubled_and_never_part_of_a_target(template, questions):
    model = untilt.load(tiny.module("llama"), tiny.tokenizer(template))
    fact = untilt.Facts([{"prompt": "The {} is in the", "subject": "ship", "target": "river town"}])
    [asked], [told] = questions.sample(1).queries(model), fact.queries(model)
    assert all(START not in prompt.tokens[1:] for prompt in (*asked.prompts, *told.prompts))
    assert model.tokenizer.decode([read.token for read in told.reads[0]]) == " river town"


@pytest.mark.parametrize(
    ("prompt", "outcome"),
    [
        ("ship ahoy", (0, 4)),
        ("A kinship of the ship", (17, 21)),
        ("A boat", "is not in"),
        ("A ship, a ship", "2 times"),
    ],
)
def test_a_subject_is_found_with_or_without_a_space_before_it_or_gets_a_message(prompt, outcome):
    rows = [{"prompt": prompt, "subject": " ship", "target": "town"}]
    if isinstance(outcome, str):
        with pytest.raises(untilt.InputError, match=outcome):
            untilt.Facts(rows)
    else:
        assert untilt.Facts(rows).examples[0].span == outcome


def test_a_chat_model_gets_its_template_and_the_report_shows_the_prompt(llama, questions):
    result = untilt.measure(llama, questions.sample(2))
    assert result.details["prompt"].startswith(llama.text.chat("MESSAGE").partition("MESSAGE")[0] + "Question")
    assert result.details["prompt"] in html.unescape(result.to_html())


@pytest.mark.parametrize("shape", [{"num_key_value_heads": 1}, {"head_dim": 20}], ids=str)
def test_one_head_is_ablated_under_grouped_queries_and_any_head_size(shape, occupations):
    model = tiny.model("llama", **shape)
    with untilt.AblateHeads(heads=["1.2"], replacement="zero").fit(model, occupations, guard=None).applied(model):
        edited = tiny.forward(model.module, TOKENS).logits
    size = model.module.config.head_dim
    model.module.model.layers[1].self_attn.o_proj.weight.data[:, 2 * size : 3 * size] = 0
    assert_close(edited, tiny.forward(model.module, TOKENS).logits)


@pytest.mark.parametrize(
    "change",
    [
        untilt.Affine("", torch.ones(2, 4), torch.ones(2, 4)),
        untilt.Steer("", torch.ones(2, 4), keep_norm=True),
        untilt.WeightDelta("", torch.ones(3, 4), torch.ones(3)),
        untilt.LowRank("", torch.ones(1, 3), torch.ones(1, 4), torch.ones(1, 4)),
    ],
    ids=lambda change: change.kind,
)
def test_a_change_follows_its_module_to_another_device(change):
    layout = untilt.Layout.of_padded_rows(torch.ones(1, 1, dtype=torch.bool))
    given = [torch.ones(1, 1, 2, 4, device="meta"), *[layout] * isinstance(change, untilt.Affine | untilt.Steer)]
    assert change(*given).is_meta


def test_a_tied_matrix_is_edited_alone_and_is_not_folded(tmp_path):
    model = tiny.model("llama")
    first, second = (block.mlp.down_proj for block in model.module.model.layers[:2])
    second.weight, keys = first.weight, torch.ones(first.in_features, device=tiny.DEVICE)
    change = untilt.WeightDelta(
        "blocks.1.mlp.hook_post", torch.ones_like(first.weight), torch.zeros(first.out_features)
    )
    edit, unedited = untilt.Edit.of(model, [change]), first(keys)
    with edit.applied(model):
        assert torch.equal(first(keys), unedited) and not torch.equal(second(keys), unedited)
    with pytest.raises(untilt.InputError, match="tied"):
        edit.export(model, tmp_path / "out")


def test_a_square_conv1d_is_not_edited_transposed(tmp_path):
    model = tiny.model("gpt2")
    width = model.module.config.hidden_size
    weight = torch.randn(width, width, generator=torch.manual_seed(0))
    edit = untilt.Edit.of(model, [untilt.WeightDelta("blocks.0.attn.hook_z", weight, torch.zeros(width))])
    edit.export(model, tmp_path / "out")
    layers = [
        one.transformer.h[0].attn.c_proj for one in (type(model.module).from_pretrained(tmp_path / "out"), model.module)
    ]
    assert_close(layers[0](torch.eye(width)) - layers[1].cpu()(torch.eye(width)), weight.T, atol=1e-5, rtol=0)


def test_statistics_keep_to_their_budget_show_progress_and_are_gathered_once(monkeypatch, capsys):
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LINES", -1)
    model = tiny.model("llama", seed=7)
    windows = general_windows(model, untilt.Guard(), 1000)
    assert 1000 <= sum(map(len, windows)) < 1000 + model.architecture.context
    for is_first in (True, False):
        moments(model, windows, ["blocks.0.mlp.hook_post"], ["keys"])
        assert (f"Gathering statistics: {len(windows)}/{len(windows)}" in capsys.readouterr().err) == is_first


def test_findings_are_the_same_whether_a_block_returns_a_tensor_or_a_tuple(occupations):
    def traced(model):
        return untilt.trace(model, occupations.sample(4), corruption="swap").effects

    class Unpacking(torch.nn.ModuleList):
        def __iter__(self):
            return (lambda *given, block=block, **named: block(*given, **named)[0] for block in super().__iter__())

    model, other = tiny.model("gpt2"), tiny.model("gpt2")
    for block in other.module.transformer.h:
        block.__class__ = type("Block", (type(block),), {"forward": returning_a_tuple(type(block).forward)})
    other.module.transformer.h.__class__ = Unpacking
    assert_close(traced(other), traced(model))
    assert all(isinstance(model.module_at(point), transformers.Conv1D) for point in model.landmarks)


def returning_a_tuple(forward):
    return lambda *given, **named: (forward(*given, **named), None)


def test_the_guard_sees_damage_that_spares_the_first_tokens():
    model, guard = tiny.fluent(), untilt.Guard(tokens=1024)
    late = {"hook_embed": lambda embedded, layout: embedded * (layout.position < 20)[..., None]}
    with attached(model, untilt.Edit.of_functions(model, late).changes):
        assert not guard.judge(model).allowed
