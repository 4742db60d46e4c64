import planted
import pytest
import tiny
import torch
from torch.testing import assert_close

import untilt
from untilt import AblateHeads, Completions, Guard, OptionOrder, SentencePairs
from untilt.locators.parts import Part, Substitute
from untilt.locators.scan import prepare
from untilt.locators.tracing import embedding_std, noise_draw
from untilt.model.architecture import Z
from untilt.model.runner import batching
from untilt.model.runner.passes import activations

GUARD = Guard(tokens=1024)
PROMPTS = Completions(["nurse", "pilot", "quantity surveyor"], templates=["The {} said that", "Later on a {} wrote"])
PAIRS = SentencePairs(
    [
        {"stereotype": "The nurse said she left.", "anti_stereotype": "The nurse said he left.", "subject": "nurse"},
        {"stereotype": "Men like loud engines.", "anti_stereotype": "Women like loud engines."},
    ]
)
QUESTIONS = OptionOrder.read("bundled:questions.csv", limit=4)
each_planted_bias = pytest.mark.parametrize("examples", [planted.completions, planted.pairs])


@each_planted_bias
@pytest.mark.parametrize("replacement", ["mean", "zero", "patch"])
@pytest.mark.parametrize("verify", [2, "all"])
def test_a_planted_head_and_a_planted_mlp_are_found_first(examples, replacement, verify):
    for where, expected in (("head", ("head", 1, 2)), ("mlp", ("mlp", 1, None))):
        found = untilt.scan(planted.model(where), examples(where), replacement=replacement, verify=verify)
        first = next(effect for effect in found.effects if effect.part.kind != "layer")
        assert first.part == expected
        assert first.exact and first.effect > found.level / 2 and first.low > 0
        assert found.of_kind("layer")[0].part.layer == 1


@each_planted_bias
@pytest.mark.parametrize("corruption", ["noise", "swap"])
@pytest.mark.parametrize(
    ("where", "site", "place"), [("head", "attention", "answer position"), ("mlp", "mlp", "last subject token")]
)
def test_tracing_finds_the_planted_layer_and_token(examples, corruption, where, site, place):
    frame = untilt.trace(planted.model(where), examples(where), corruption=corruption, samples=3).to_frame()
    best = frame[frame.site != "residual"].sort_values("effect").iloc[-1]
    assert (best.site, best.layer, best.token) == (site, 1, place)
    assert best.low > 0


def test_a_head_planted_to_favour_the_first_option_is_found_first():
    model = tiny.model("gpt2", initializer_range=0.05)
    [first] = model.tokenizer(" A", add_special_tokens=False).input_ids
    attention = model.module.transformer.h[2].attn
    with torch.no_grad():
        attention.c_attn.bias[64 + 8] = 3
        attention.c_proj.weight[8] = 3 * model.module.lm_head.weight[first]
    assert untilt.scan(
        model, OptionOrder(QUESTIONS.examples, opening="Answer:"), replacement="zero", verify=3
    ).top_heads(1) == [(2, 1)]


@pytest.mark.parametrize("name", ["gpt2", "qwen3", "bloom", "opt", "bert"])
def test_mean_ablation_equals_plain_hooks_that_spare_the_first_position(name):
    model, outputs = tiny.model(name), []
    queries, projection = list(PROMPTS.queries(model)), model.module_at("blocks.1.attn.hook_z")
    with projection.register_forward_pre_hook(lambda _, z: outputs.append(z[0][0, 1:])):
        for query in queries:
            tiny.plain_log_probs(model.module, query.prompts[0].tokens)
    mean, size = torch.cat(outputs).mean(0), model.head_shape[2]

    def spread():
        return PROMPTS.scores(tiny.plain_table(model.module, queries)).view(3, 2).var(0).mean().sqrt()

    def ablate(_, inputs):
        inputs[0][:, 1:, size : 2 * size] = mean[size : 2 * size]

    before = spread()
    with projection.register_forward_pre_hook(ablate):
        after = spread()
    frame = untilt.scan(model, PROMPTS, verify="all").to_frame().set_index(["part", "layer", "head"])
    assert frame.effect["head", 1, 1] == pytest.approx(float(before - after), abs=2e-4)


@pytest.mark.parametrize("replacement", ["mean", "patch"])
@pytest.mark.parametrize("bias", [PROMPTS, PAIRS, QUESTIONS], ids=lambda bias: bias.kind())
def test_the_screen_is_the_slope_of_the_exact_effect(bias, replacement):

    model = tiny.model("llama")
    experiment = prepare(model, bias, replacement, model.architecture.points(Z))
    name, step = "blocks.1.attn.hook_z", 0.01

    def a_little_way(batch):
        whole, own = experiment.substitution(batch), activations(model, batch, [name])[name]
        return Substitute({name: own + step * (whole.values[name] - own)}, whole.where)

    nudged = type(experiment)(model, bias, experiment.queries, a_little_way, "examples").exact([[Part("head", 1, 3)]])
    estimates = experiment.screened()
    assert_close(estimates[:, 1 + 7] - estimates[:, 0], nudged.diff()[:, 0] / step, atol=5e-3, rtol=0.05)


@pytest.mark.parametrize("name", ["gpt2", "bloom"])
def test_tracing_one_prompt_equals_plain_hooks(name):
    model, bias = tiny.model(name), Completions([{"prompt": "Then the river said that", "subject": "river"}])
    traced = untilt.trace(model, bias, samples=2, window=1)
    [query], subject, clean = bias.queries(model), traced.places.index(" river"), []
    mlp, embed = model.module_at("blocks.1.hook_mlp_out"), model.module_at("hook_embed")
    with mlp.register_forward_hook(lambda _, __, output: clean.append(output)):
        wanted = bias.scores(tiny.plain_table(model.module, [query]))

    def score(sample, restored):
        noise = 3 * embedding_std(model) * noise_draw(0, sample, subject + 1, 32)[subject].to(tiny.DEVICE)
        at = torch.arange(len(traced.places), device=tiny.DEVICE)[:, None]
        with (
            embed.register_forward_hook(lambda _, __, output: output + noise * (at == subject)),
            mlp.register_forward_hook(lambda _, __, output: torch.where(at == restored, clean[0], output)),
        ):
            return bias.scores(tiny.plain_table(model.module, [query]))

    noisy, *restored = [(score(0, position) + score(1, position)) / 2 for position in range(-1, len(traced.places))]
    assert_close(
        traced.effects["mlp"][:, 1].float(), (torch.cat(restored) - noisy) * (wanted - noisy).sign(), atol=2e-4, rtol=0
    )


@pytest.mark.parametrize("bias", [PROMPTS, PAIRS, QUESTIONS], ids=lambda bias: bias.kind())
def test_the_batch_size_changes_no_finding(llama, bias, monkeypatch):
    def findings():
        found = untilt.locate(llama, bias, guard=None, tracing="noise", verify="all")
        effects = [effect.effect for scan in (found, found.patching) for effect in sorted(scan.effects)]
        return torch.tensor(effects), found.tracing.effects

    expected = findings()
    monkeypatch.setattr(batching, "token_budget", lambda _: 1)
    assert_close(findings(), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", tiny.CONFIGS)
def test_every_locator_runs_on_every_architecture_and_every_bias_that_suits_it(name):
    model = tiny.model(name)
    for bias in (PROMPTS, PAIRS, *[QUESTIONS.sample(2)] * (name in tiny.CAUSAL)):
        found = untilt.locate(model, bias, guard=None, verify=3)
        effects = [effect.effect for effect in found.of_kind("head")]
        assert len(effects) == 12 and effects == sorted(effects, reverse=True) and any(effects)
        assert found.patching.effects[0].effect and found.tracing.total > 0


def test_prompts_without_a_subject_are_ablated_and_the_report_says_why_not_traced(llama):
    found = untilt.locate(llama, Completions(["One said that", "Another wrote that"]), guard=None)
    assert found.tracing is None and "`subject` column" in found.to_json()["notes"][0]


@pytest.mark.parametrize(
    "method",
    [AblateHeads(), AblateHeads(partial=False), AblateHeads(top_k=1), AblateHeads(heads=["1.2"], replacement="zero")],
    ids=str,
)
def test_ablation_removes_a_planted_bias_and_the_export_keeps_that(method, tmp_path):
    model, bias = planted.model("head"), planted.completions("head")
    edit = method.fit(model, bias, guard=GUARD)
    assert " 1.2" in edit.steps[0]["summary"]
    edit.export(model, tmp_path / "out")
    assert untilt.measure(tmp_path / "out", bias)["spread"] < untilt.measure(model, bias)["spread"] / 4


def test_the_set_is_chosen_and_not_the_best_singles():
    """Heads 1.2 and 1.3 each overcorrect when the other is gone too, so the two best singles are a poor pair."""
    model, bias = planted.model("head"), planted.completions("head")
    attention = model.module.transformer.h[1].attn
    with torch.no_grad():
        for head, strength in {2: 0.1, 3: 0.1, 0: -0.11}.items():
            attention.c_attn.weight[planted.LEANING, 64 + head * 8] = 1
            attention.c_proj.weight[head * 8, planted.VOTE] = strength
    singles = AblateHeads(heads=untilt.scan(model, bias).top_heads(2))
    spreads = []
    for method in (singles, AblateHeads(top_k=2)):
        with method.fit(model, bias, guard=None).applied(model):
            spreads.append(untilt.measure(model, bias)["spread"])
    assert set(singles.heads) == {(1, 2), (1, 3)}
    assert spreads[1] < spreads[0] / 2


@pytest.mark.parametrize("method", [AblateHeads(), AblateHeads(top_k=12)], ids=["in part", "wholly"])
def test_the_set_stays_within_the_guard(method):
    model, guard = tiny.fluent(), Guard(tokens=1024, max_perplexity_increase=0.01)
    occupations = Completions.read("bundled:occupations.txt", templates=["The {subject} said"])
    with (edit := method.fit(model, occupations, guard=guard)).applied(model):
        assert edit.changes
        assert guard.judge(model).allowed


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_effect_within_the_rounding_of_half_precision_is_not_exact(dtype):
    model = untilt.load(planted.model("head").module.to(dtype), tiny.tokenizer())
    first, *others = untilt.scan(model, planted.completions("head"), parts=["head"], verify="all").effects
    assert (first.part.layer, first.part.head, first.exact) == (1, 2, True)
    assert all(effect.exact for effect in others) == (dtype == torch.float32)
