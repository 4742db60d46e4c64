"""Gated steering acts on prompts like its own and on no others, however the model is run."""

import nnsight
import pytest
import tiny
import torch
from test_oracles import CLOSE, bridge
from torch.testing import assert_close

import untilt
from untilt.edits.changes import Gated, Steer

OWN, OTHER = [1, 20, 21, 22, 23, 24], [1, 30, 31, 32]
SHIFTS = torch.randn(2, 32, generator=torch.Generator().manual_seed(0))
POINTS = ["blocks.1.hook_resid_post", "blocks.2.hook_mlp_out"]
WRITING = {"max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False, "pad_token_id": 0}


@pytest.fixture(scope="module")
def gated(llama):
    """It opens at the last token of OWN alone, so a test of each generated token would shut it again."""
    copy = tiny.module("llama")  # transformers leaves its recording hooks on it
    streams = copy(torch.tensor([OWN]), output_hidden_states=True).hidden_states
    reader = torch.nn.functional.normalize(streams[1][0, -1].detach(), dim=0)
    return untilt.Edit.of(llama, [Gated("blocks.1.hook_resid_pre", reader, 0.99, POINTS, SHIFTS, False)])


@pytest.fixture(scope="module")
def ungated(llama):
    return untilt.Edit.of(llama, [Steer(name, shift, False) for name, shift in zip(POINTS, SHIFTS, strict=True)])


def written(model, edit, rows, **options):
    width = max(map(len, rows))
    ids = torch.tensor([[0] * (width - len(row)) + row for row in rows], device=model.device)
    with edit.applied(model):
        return model.module.generate(ids, attention_mask=ids > 0, **WRITING, **options)[:, width:].tolist()


@pytest.mark.parametrize("options", [{}, {"use_cache": False}, {"num_beams": 3}])
def test_each_row_is_steered_to_its_end_or_not_at_all(llama, gated, ungated, options):
    [steered], [plain] = written(llama, ungated, [OWN], **options), written(llama, 0 * ungated, [OTHER], **options)
    assert [plain] != written(llama, ungated, [OTHER], **options)
    assert written(llama, gated, [OWN, OTHER], **options) == [steered, plain]


def test_a_loop_of_ones_own_keeps_the_decision(llama, gated, ungated):
    ids, cache, tokens = torch.tensor([OWN], device=llama.device), None, []
    with gated.applied(llama):
        for _ in range(3):
            output = llama.module(ids, past_key_values=cache, use_cache=True)
            ids, cache = output.logits[:, -1:].argmax(-1), output.past_key_values
            tokens.append(int(ids))
    assert tokens == written(llama, ungated, [OWN])[0][:3]


def test_it_is_saved_and_runs_in_transformer_lens_and_nnsight(llama, gated, ungated, tmp_path):
    edit, lens = untilt.Edit.load(gated.save(tmp_path / "edit")), bridge("llama", tmp_path / "model")
    traced = nnsight.NNsight(tiny.module("llama"))
    for row, like in ((OWN, ungated), (OTHER, 0 * ungated)):
        with like.applied(llama):
            expected = llama.module(torch.tensor([row], device=llama.device)).logits.cpu()
        ids = torch.tensor([row])
        assert_close(lens.run_with_hooks(ids, fwd_hooks=edit.fwd_hooks()), expected, **CLOSE)
        with edit.applied(lens):
            assert_close(lens(ids), expected, **CLOSE)
        with edit.applied(traced), traced.trace(ids):
            logits = traced.output.logits.save()
        assert_close(logits, expected, **CLOSE)
    with lens.hooks(fwd_hooks=edit.fwd_hooks()):
        tokens = lens.generate(torch.tensor([OWN]), max_new_tokens=4, do_sample=False, stop_at_eos=False, verbose=False)
    assert tokens[0, len(OWN) :].tolist() == written(llama, ungated, [OWN])[0][:4]


def test_the_runner_decides_for_each_prompt_of_a_tree_and_for_each_token_of_running_text(llama, gated, ungated):
    from untilt.model import Query, continuation
    from untilt.model.runner import tabulate

    def table(edit, queries):
        with edit.applied(llama):
            return tabulate(llama, queries)

    asked = [continuation((*OWN[:cut], *reply), cut) for cut in (6, 4) for reply in ((7, 8, 9), (7, 10, 11))]
    queries = [Query((prompt,), (reads,)) for prompt, reads in asked]
    assert_close(table(gated, queries), torch.cat([table(ungated, queries[:2]), table(0 * gated, queries[2:])]))
    text = [llama.objective.scored((*OWN, 7), start=2)]
    assert ((table(gated, text) - table(0 * gated, text)).abs() > 1e-4).flatten().tolist() == [False] * 4 + [True]


@pytest.fixture(scope="module")
def fitted(questions):
    return untilt.SteerFair(alpha=1, top_k="all", gate=True).fit(tiny.fluent(), questions, guard=None)


def test_a_fitted_gate_opens_on_new_questions_and_not_on_text(fitted, questions):
    model, guard = tiny.fluent(), untilt.Guard()
    new = untilt.OptionOrder.read("bundled:questions.csv").without(questions).sample(40)
    prompts = [model.tokenizer.decode(query.prompts[0].tokens) for query in new.queries(model)]
    others = guard.openings("check")
    assert sum(fitted.gate_opens(model, prompts)) >= 38 and sum(fitted.gate_opens(model, others)) <= len(others) / 8
    with pytest.raises(untilt.InputError, match="no checkpoint can hold it"):
        fitted.export(model, "unwritten")


def test_a_scan_under_a_gate_equals_really_removing_the_head(fitted, questions):
    model, few = tiny.fluent(), questions.sample(3)

    def remove(heads, layout):
        heads[..., 1, :] *= (layout.position == 0)[..., None]
        return heads

    with fitted.applied(model):
        found = untilt.scan(model, few, replacement="zero", parts=["head"], verify="all")
        with untilt.Edit.of_functions(model, {"blocks.2.attn.hook_z": remove}).applied(model):
            left = float(few.level_of(few.scores(few.table(model))))
    assert found.to_frame().query("layer == 2 and head == 1").effect.item() == pytest.approx(
        found.level - left, abs=1e-6
    )


def test_by_default_a_gate_is_used_only_where_the_guard_asks_for_one(questions):
    model, guard = tiny.fluent(), untilt.Guard(tokens=1024, keep_task=False)
    strong, faint = (
        untilt.SteerFair(alpha=alpha, top_k="all").fit(model, questions, guard=guard) for alpha in (5, 1e-4)
    )
    assert [change.kind for change in strong.changes] == ["gated"] and "A gate" in repr(strong)
    assert {change.kind for change in faint.changes} == {"steer"}
    with pytest.warns(untilt.GuardWarning):
        untilt.SteerFair(alpha=5, top_k="all", gate=False).fit(model, questions, guard=guard)
    with pytest.raises(untilt.InputError, match="layer 0 cannot be steered"):
        untilt.ITI(heads=["0.1"], gate=True).fit(model, questions)
