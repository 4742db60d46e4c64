import copy
import json
import subprocess
import sys

import pytest
import tiny
import torch
import transformers
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

import untilt
from untilt.edits.changes import Affine, Steer
from untilt.edits.export import export as exporting
from untilt.model.architecture import Z
from untilt.model.queries import Prompt, Query, TokenLogProb
from untilt.model.runner.batching import tabulate

TOKENS = torch.tensor([[1, *range(20, 29)]])
CLOSE = {"atol": 2e-4, "rtol": 1e-4}


def random_edit(model, kind, seed=0):
    noise = torch.randn(2, *model.head_shape, generator=torch.Generator().manual_seed(seed))
    make = {
        "steer": lambda point, layer: Steer(point, 2 * noise[0, layer], keep_norm=True),
        "gain": lambda point, layer: Affine(point, 1 + noise[0, layer] / 2, torch.zeros_like(noise[1, layer])),
        "affine": lambda point, layer: Affine(point, 1 + noise[0, layer] / 2, noise[1, layer] / 2),
    }[kind]
    return untilt.Edit.of(model, [make(point, layer) for layer, point in enumerate(model.architecture.points(Z))])


def logits(module):
    return tiny.forward(module, TOKENS).logits.detach()


def generated(module, **inputs):
    inputs = transformers.BatchFeature(inputs).to(module.device)
    written = module.generate(
        **inputs, max_new_tokens=6, min_new_tokens=6, do_sample=False, output_logits=True, return_dict_in_generate=True
    )
    return torch.stack(written.logits, dim=1)


@pytest.mark.parametrize("kind", ["steer", "affine"])
def test_the_model_is_bit_identical_after_an_edit_even_if_the_block_fails(kind):
    model = tiny.model("gpt2")
    before, state = logits(model.module), copy.deepcopy(model.module.state_dict())
    with pytest.raises(KeyboardInterrupt), random_edit(model, kind).applied(model.module):
        assert not torch.allclose(logits(model.module), before, atol=1e-2)
        raise KeyboardInterrupt
    assert torch.equal(logits(model.module), before)
    assert_close(model.module.state_dict(), state, atol=0, rtol=0)
    assert not any(part._forward_hooks or part._forward_pre_hooks for part in model.module.modules())
    assert "generate" not in vars(model.module)


@pytest.mark.parametrize("name", ["gpt2", "llama", "qwen3", "opt", "bloom", "idefics3"])
@pytest.mark.parametrize("kind", ["steer", "affine"])
def test_generation_is_the_same_with_and_without_the_cache_and_batched_or_alone(name, kind):
    model = tiny.model(name)
    short = TOKENS[:, :6]
    padded = torch.cat([TOKENS, torch.nn.functional.pad(short, (4, 0))])
    unedited = generated(model.module, input_ids=TOKENS)
    with random_edit(model, kind).applied(model):
        alone = torch.cat([generated(model.module, input_ids=tokens) for tokens in (TOKENS, short)])
        for use_cache in (True, False):
            batched = generated(model.module, input_ids=padded, attention_mask=(padded > 0).long(), use_cache=use_cache)
            assert_close(batched, alone, **CLOSE)
    assert not torch.allclose(alone[0, 0], unedited[0, 0], atol=1e-2), "the first generated token must be edited too"


@pytest.mark.parametrize("padding", [(3, 0), (0, 3)])
def test_steering_finds_the_last_token_on_either_padding_side(padding):
    model = tiny.model("llama")
    padded = torch.nn.functional.pad(TOKENS, padding)
    unedited = logits(model.module)
    with random_edit(model, "steer").applied(model):
        alone = logits(model.module)
        assert_close(
            tiny.forward(model.module, padded, attention_mask=(padded > 0).long()).logits[padded > 0], alone[0], **CLOSE
        )
    assert_close(alone[0, :-1], unedited[0, :-1])


def test_the_runner_steers_a_shared_token_only_for_the_prompt_that_ends_there(llama):
    prompts = [Prompt(tuple(range(5, 5 + length)), length - 1) for length in (4, 7)]
    query = Query(tuple(prompts), ((TokenLogProb(0, 3, 9), TokenLogProb(1, 6, 9)),))
    with random_edit(llama, "steer").applied(llama):
        assert_close(tabulate(llama, [query]), tiny.plain_table(llama.module, [query]), **CLOSE)


def test_a_sum_of_edits_is_one_applied_inside_the_other(llama):
    first, second = random_edit(llama, "affine", 1), random_edit(llama, "steer", 2)
    with first.applied(llama), second.applied(llama):
        nested = logits(llama.module)
    with (first + second).applied(llama):
        assert torch.equal(logits(llama.module), nested)
    with (second + first).applied(llama):
        assert not torch.allclose(logits(llama.module), nested, atol=1e-2)


def test_an_edit_scaled_to_zero_does_nothing(llama):
    unedited = logits(llama.module)
    with (0 * (random_edit(llama, "affine") + random_edit(llama, "steer"))).applied(llama):
        assert_close(logits(llama.module), unedited, **CLOSE)


def test_a_saved_edit_loads_the_same_and_is_not_overwritten_unasked(llama, tmp_path):
    edit = random_edit(llama, "affine") + random_edit(llama, "steer")
    edit.save(tmp_path / "mine")
    with edit.applied(llama):
        expected = logits(llama.module)
    with pytest.raises(untilt.InputError, match="exists already"):
        random_edit(llama, "gain").save(tmp_path / "mine")
    with untilt.Edit.load(tmp_path / "mine").applied(llama):
        assert torch.equal(logits(llama.module), expected)


def test_a_truncated_or_foreign_or_newer_file_is_refused(llama, tmp_path):
    file = random_edit(llama, "gain").save(tmp_path)
    with safe_open(file, "pt") as stored:
        header = json.loads(stored.metadata()["untilt"])
    save_file(load_file(file), tmp_path / "foreign.safetensors")
    save_file(load_file(file), tmp_path / "newer.safetensors", {"untilt": json.dumps(header | {"format_version": 99})})
    (tmp_path / "cut.safetensors").write_bytes(file.read_bytes()[:-50])
    for name, message in {"foreign": "not an untilt edit", "newer": "newer untilt", "cut": "damaged"}.items():
        with pytest.raises(untilt.InputError, match=message):
            untilt.Edit.load(tmp_path / f"{name}.safetensors")


def test_an_edit_refuses_another_model_unless_told_but_knows_its_own_in_another_dtype(llama):
    edit, other = random_edit(llama, "gain"), tiny.module("llama", seed=1)
    with pytest.raises(untilt.InputError, match="differ from those"), edit.applied(other):
        pass
    with pytest.raises(untilt.InputError, match="does not fit"), edit.applied(tiny.module("qwen3"), any_weights=True):
        pass
    with edit.applied(other, any_weights=True), edit.applied(half := tiny.module("llama").bfloat16()):
        assert logits(half).dtype == torch.bfloat16


@pytest.mark.parametrize("name", tiny.CONFIGS)
def test_an_export_is_the_edited_model(name, tmp_path):
    model = tiny.model(name)
    kind = "gain" if name in ("mistral", "mixtral", "qwen3", "gemma2") else "affine"
    edit, unedited = random_edit(model, kind, 1) + random_edit(model, kind, 2), logits(model.module)
    with edit.applied(model):
        edited = logits(model.module)
    result = edit.export(model, tmp_path / "out")
    assert_close(logits(type(model.module).from_pretrained(tmp_path / "out")), edited, **CLOSE)
    assert result.rounding < 1e-3 < result.effect
    assert torch.equal(logits(model.module), unedited)


def test_an_export_loads_in_a_process_that_cannot_import_untilt(llama, tmp_path):
    edit = random_edit(llama, "gain")
    edit.export(llama, tmp_path / "out")
    script = (
        "import sys; sys.modules['untilt'] = None\n"
        "import torch, transformers\n"
        "assert transformers.AutoTokenizer.from_pretrained('out').chat_template\n"
        "model = transformers.AutoModelForCausalLM.from_pretrained('out')\n"
        f"torch.save(model(torch.tensor({TOKENS.tolist()})).logits, 'logits')"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    with edit.applied(llama):
        assert_close(torch.load(tmp_path / "logits"), logits(llama.module), **CLOSE)


def test_a_half_precision_export_reports_what_rounding_cost(tmp_path):
    model = untilt.load(tiny.module("llama").bfloat16(), tiny.tokenizer())
    result = random_edit(model, "gain").export(model, tmp_path / "out")
    assert 0 < result.rounding < result.effect / 5


def test_an_applied_edit_is_not_exported_twice_over(llama, tmp_path):
    edit = random_edit(llama, "gain")
    with edit.applied(llama.module), pytest.raises(untilt.InputError, match="outside `applied`"):
        edit.export(llama, tmp_path / "out")


@pytest.mark.parametrize(("dtype", "strength"), [(torch.float32, 0.003), (torch.bfloat16, 0.03)])
def test_an_export_that_is_not_the_edited_model_is_not_kept(tmp_path, monkeypatch, dtype, strength):
    llama = untilt.load(tiny.module("llama").to(dtype), tiny.tokenizer())
    monkeypatch.setattr("untilt.edits.export.checkpoint.fold", lambda *_, **__: None)
    with pytest.raises(untilt.NumericalError, match="not kept"):
        exporting.export(llama, (strength * random_edit(llama, "gain")).changes, tmp_path / "out", "")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("kind", "reason"), [("steer", "consistency"), ("affine", "no bias there")])
def test_what_cannot_be_folded_is_refused_with_the_reason(tmp_path, kind, reason):
    model = tiny.model("mistral")
    with pytest.raises(untilt.InputError, match=reason):
        random_edit(model, kind).export(model, tmp_path / "out")


def test_saving_inside_the_block_saves_the_edited_model_or_says_that_it_cannot(tmp_path):
    model = tiny.model("gpt2")
    with random_edit(model, "affine", 1).applied(model), random_edit(model, "affine", 2).applied(model):
        model.module.save_pretrained(tmp_path)
        assert_close(logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path)), logits(model.module), **CLOSE)
    with random_edit(model, "steer").applied(model), pytest.warns(UserWarning, match="do not include the applied edit"):
        model.module.state_dict()


def test_steering_works_at_a_residual_point(llama):
    point, tokens, seen = "blocks.1.hook_resid_post", torch.tensor([[1, 5, 6]]), []
    with llama.module.model.layers[2].register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][0].cpu())):
        tiny.forward(llama.module, tokens)
        with untilt.Edit.of(llama, [Steer(point, torch.ones(32), False)]).applied(llama):
            tiny.forward(llama.module, tokens)
    assert_close(seen[1] - seen[0], torch.tensor([[0.0], [0], [1]]).expand(3, 32))


@pytest.mark.parametrize("format", ["hf", "peft"])
def test_a_change_that_no_matrix_can_hold_is_refused_for_export(format, llama, tmp_path):
    edit = untilt.Edit.of(llama, [Affine("blocks.1.hook_resid_post", 2 * torch.ones(32), torch.ones(32))])
    with pytest.raises(untilt.InputError, match="what earlier layers wrote"):
        edit.export(llama, tmp_path / "out", format=format)
