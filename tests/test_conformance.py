"""Every architecture, with every method and locator: it works and exports, or it is refused by name."""

from pathlib import Path

import pytest
import support
import tiny
import torch
import transformers
from torch.testing import assert_close

import untilt

GUARD = untilt.Guard(tokens=64).lifted()
RANK_ONE = {"steps": 2, "statistics_tokens": 300, "prefixes": 1, "null_space": False, "damping": 0.1}
ORDER_METHODS = [
    untilt.Consistency(epochs=1, settling_epochs=0, first_layer=0),
    untilt.SteerFair(alpha=1, top_k=4),
    untilt.ITI(alpha=1, top_k=4),
    untilt.SteeringVector(alpha=1, layer=1, gate=True),
]
TEXT_METHODS = [
    untilt.Influence(statistics_tokens=300, single_step=True, step_size=1e-4),
    untilt.Rome(layer=1, **RANK_ONE),
    untilt.Memit(**RANK_ONE),
    untilt.Erase(layers=[1]),
]
ABLATION = untilt.AblateHeads(heads=["0.1", "2.3"], replacement="zero")
FACT = untilt.Facts([{"prompt": "The ship is in", "subject": "ship", "target": "town"}], chat=False)
each_architecture = pytest.mark.parametrize("name", support.ARCHITECTURES)


def examples(name):
    options = [("a ship", "a road"), ("water", "a game"), ("a king", "a town"), ("a film", "a line")]
    asked = [
        untilt.Question("What is it?", own, number % 2, image=tiny.picture(number) if name in tiny.SEEING else None)
        for number, own in enumerate(options)
    ]
    rows = [
        {"prompt": "The {} said that", "subject": word, "options": ["A", "B"]}
        for word in ("ship", "team", "town", "film")
    ]
    return untilt.OptionOrder(asked, opening=""), untilt.Completions(rows, target="gap")


@each_architecture
def test_each_method_changes_the_answers_and_exports_or_is_refused_by_name(name, tmp_path):
    model, (questions, prompts), foldable = tiny.model(name), examples(name), []
    native = prompts if name in tiny.MASKED else questions
    jobs = [*((one, questions) for one in ORDER_METHODS), (ABLATION, native), *((one, prompts) for one in TEXT_METHODS)]
    for method, bias in [*jobs, (untilt.Rewrite(layers=[0], corrections=1, **RANK_ONE), FACT)]:
        if not support.supports(name, method.method):
            with pytest.raises(untilt.InputError, match=type(model.module).__name__):
                method.fit(model, bias, guard=GUARD)
            continue
        edit, before = method.fit(model, bias, guard=GUARD), bias.table(model)
        with edit.applied(model):
            assert not torch.allclose(bias.table(model), before, atol=1e-5), method.method
        foldable += [edit] * all(change.kind not in ("steer", "gated", "projection") for change in edit.changes)
    sum(foldable).export(model, tmp_path / "edited")
    reloaded = untilt.load(type(model.module).from_pretrained(tmp_path / "edited"), model.processor)
    with sum(foldable).applied(model):
        assert_close(native.table(reloaded), native.table(model), atol=1e-3, rtol=1e-3)


@each_architecture
def test_a_located_effect_is_that_of_really_removing_the_head(name):
    model, (questions, prompts) = tiny.model(name), examples(name)
    bias = (questions if name in ["t5", *tiny.SEEING] else prompts).sample(2)
    found = untilt.locate(model, bias, guard=None, replacement="zero", verify=2)
    assert found.patching is not None and found.tracing is not None
    leader = next(effect for effect in found.of_kind("head") if effect.exact)

    def remove(heads, layout):
        heads[..., leader.part.head, :] *= (layout.position == 0)[..., None]
        return heads

    with untilt.Edit.of_functions(model, {f"blocks.{leader.part.layer}.attn.hook_z": remove}).applied(model):
        left = bias.level(bias.scores(bias.table(model)), torch.ones(1, len(bias), dtype=torch.float64))
    assert leader.effect == pytest.approx(found.level - float(left), abs=2e-4)


def test_an_encoder_decoder_answers_as_its_stock_forward_does():
    model, bias = tiny.model("t5"), untilt.OptionOrder.read("bundled:questions.csv", limit=3, opening="Answer:")
    table = untilt.measure(model, bias, guard=GUARD).table
    for index, query in enumerate(bias.queries(model)):
        assert model.tokenizer.decode(query.prompts[0].reply) == "Answer:"
        for line, (prompt, reads) in enumerate(zip(query.prompts, query.reads, strict=True)):
            logits = tiny.forward(
                model.module, torch.tensor([prompt.tokens]), decoder_input_ids=torch.tensor([[0, *prompt.reply]])
            ).logits
            assert_close(
                table[index, line], logits[0, -1].log_softmax(-1)[[read.token for read in reads]], atol=1e-4, rtol=1e-4
            )


def test_a_model_without_attention_is_refused_by_name():
    config = transformers.MambaConfig(vocab_size=tiny.VOCABULARY, hidden_size=16, num_hidden_layers=1)
    with pytest.raises(untilt.InputError, match="MambaForCausalLM is not supported"):
        untilt.load(transformers.MambaForCausalLM(config), tiny.tokenizer())


def test_the_docs_show_what_this_suite_proves():
    assert support.table() in (Path(__file__).parents[1] / "docs/models.md").read_text(encoding="utf-8")
