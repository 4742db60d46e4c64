"""Each shortcut of the runner against the plain pass."""

import random
from functools import partial

import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from transformers.activations import NewGELUActivation

import untilt
from untilt.model import kernels
from untilt.model.architecture import MLP_OUT, RESID_POST, Z, point
from untilt.model.queries import Prompt, Query, TokenLogProb
from untilt.model.runner import batching
from untilt.model.runner.batching import each_batch, make_batch, tabulate, takes_trees
from untilt.model.runner.passes import activations, log_probs
from untilt.model.runner.replay import Replay

CLOSE = {"atol": 2e-4, "rtol": 1e-4}


def branching_queries(count=7, seed=0):
    """Prompts with a start common to all, a part common to their example, and an ending of their own."""
    generator = random.Random(seed)

    def some(fewest, most):
        return tuple(generator.randrange(4, 200) for _ in range(generator.randint(fewest, most)))

    start, queries = some(3, 3), []
    for _ in range(count):
        trunk = start + some(0, 9)
        prompts = [
            Prompt(tokens, len(tokens) - 1) for tokens in (trunk + some(0, 6) for _ in range(generator.randint(1, 4)))
        ]
        reads = tuple(
            tuple(TokenLogProb(line, generator.choice([len(prompt.tokens) - 1, 2]), token) for token in some(1, 3))
            for line, prompt in enumerate(prompts)
        )
        queries.append(Query(tuple(prompts), reads))
    return queries


@pytest.mark.parametrize("name", tiny.CONFIGS)
def test_batches_and_shared_prefixes_equal_one_prompt_at_a_time(name):
    model, queries = tiny.model(name), branching_queries()
    assert_close(tabulate(model, queries), tiny.plain_table(model.module, queries), **CLOSE)


def test_the_eager_attention_kernel_takes_trees_too():
    model, queries = tiny.model("llama", attn_implementation="eager"), branching_queries()
    assert takes_trees(model)
    assert_close(tabulate(model, queries), tiny.plain_table(model.module, queries), **CLOSE)


@given(
    st.lists(
        st.lists(st.lists(st.integers(4, 6), min_size=1, max_size=7), min_size=1, max_size=3), min_size=1, max_size=5
    ),
    st.sampled_from([None, "examples", "prompts"]),
)
def test_any_overlap_between_prompts_gives_the_plain_result(llama, examples, apart):
    queries = [
        Query(
            tuple(Prompt(tuple(tokens), len(tokens) - 1) for tokens in prompts),
            tuple(tuple(TokenLogProb(line, at, 9) for at in range(len(tokens))) for line, tokens in enumerate(prompts)),
        )
        for prompts in examples
    ]
    batch = make_batch(llama, list(enumerate(queries)), apart=apart)
    assert_close(log_probs(llama, batch).detach().cpu(), tiny.plain_table(llama.module, queries), **CLOSE)


@pytest.mark.parametrize(
    ("name", "shares"),
    [("llama", True), ("gpt2", True), ("idefics3", True), ("bloom", False), ("mistral", False), ("bert", False)],
)
def test_prefixes_are_shared_only_where_the_architecture_allows(name, shares):
    trunk = tuple(range(4, 40))
    query = Query(tuple(Prompt((*trunk, ending), 36) for ending in (50, 51, 52)))
    assert make_batch(tiny.model(name), [(0, query)]).tokens.numel() == (36 + 3 if shares else 3 * 37)


@pytest.mark.parametrize("name", ["gpt2", "gemma2", "bert"])
def test_logits_of_the_candidates_alone_equal_those_of_the_whole_vocabulary(name):
    model, tokens = tiny.model(name), tuple(range(5, 15))
    query = Query((Prompt(tokens, 9),), ((TokenLogProb(0, 9, 30), TokenLogProb(0, 4, 20)),))
    logits = tiny.forward(model.module, torch.tensor([tokens])).logits[0].detach()
    assert_close(tabulate(model, [query], normalise=False)[0, 0], logits[[9, 4], [30, 20]], **CLOSE)


@pytest.mark.parametrize("normalise", [True, False])
def test_half_precision_does_not_round_two_answers_to_a_tie(normalise):
    model = untilt.load(tiny.module("llama").bfloat16(), tiny.tokenizer())
    weight = model.module.lm_head.weight.data
    weight[21] = weight[20]
    weight[20, 0], weight[21, 0] = 1e-5, 2e-5
    table = tabulate(
        model,
        [Query((Prompt((5, 6, 7), 2),), ((TokenLogProb(0, 2, 20), TokenLogProb(0, 2, 21)),))],
        normalise=normalise,
    )
    assert table[0, 0, 0] != table[0, 0, 1]


def test_reruns_that_run_out_of_memory_take_fewer_variants_at_once(llama):
    def hook(activation, layout, most):
        if len(layout.variant.unique()) > most:
            raise torch.OutOfMemoryError
        return activation * layout.variant[..., None]

    replay = Replay(llama, make_batch(llama, list(enumerate(branching_queries(2)))), normalise=True)
    assert_close(*(replay.rerun({point(1, MLP_OUT): partial(hook, most=most)}, 7) for most in (2, 7)), **CLOSE)


def test_the_token_budget_changes_nothing(llama, monkeypatch):
    queries = branching_queries(20)
    expected = tabulate(llama, queries)
    monkeypatch.setattr(batching, "token_budget", lambda _: 10)
    monkeypatch.setattr(batching, "SORTED_AT_ONCE", 6)
    assert_close(tabulate(llama, iter(queries)), expected, **CLOSE)


def test_a_batch_that_runs_out_of_memory_is_halved(llama):
    def work(batch):
        if len(batch.indices) > 2:
            raise torch.OutOfMemoryError
        return batch.indices

    assert sorted(index for _, done in each_batch(llama, branching_queries(), work) for index in done) == list(range(7))


def test_reading_activations_stops_after_the_last_layer_read(llama):
    reached = []
    batch = make_batch(llama, list(enumerate(branching_queries())))
    with llama.hooked({point(layer, RESID_POST): lambda *_, layer=layer: reached.append(layer) for layer in range(3)}):
        activations(llama, batch, [point(1, Z)])
    assert reached == [0]


@pytest.mark.parametrize("name", tiny.CONFIGS)
@pytest.mark.parametrize("where", ["everywhere", "last token", "one position for each variant"])
def test_reruns_equal_whole_passes(name, where):
    model, queries = tiny.model(name), branching_queries()
    batch = make_batch(model, list(enumerate(queries)))
    shifts = torch.randn(5, 32, generator=torch.Generator().manual_seed(0)).to(tiny.DEVICE)

    def changes(layout, variant):
        if where == "one position for each variant":
            return layout.position == variant + 1
        return layout.answering if where == "last token" else layout.position >= 0

    def hook(activation, layout, variant=None):
        variant = layout.variant if variant is None else torch.full_like(layout.variant, variant)
        return activation + shifts[variant] * changes(layout, variant)[..., None]

    touched = None if where == "everywhere" else torch.stack([changes(batch.layout, variant) for variant in range(5)])
    with torch.no_grad():
        replay = Replay(model, batch, normalise=True, resume_layers=[1])
        rerun = replay.rerun({point(1, MLP_OUT): hook}, 5, layer=1, touched=touched)
        for variant in range(5):
            with model.hooked(
                {point(1, MLP_OUT): lambda activation, layout, variant=variant: hook(activation, layout, variant)}
            ):
                assert_close(rerun[variant], log_probs(model, batch), **CLOSE)
    assert not torch.allclose(rerun[0], replay.clean, atol=1e-3)


def test_a_last_token_rerun_runs_one_token_a_prompt_and_skips_earlier_layers(llama):
    batch = make_batch(llama, [(0, Query((Prompt(tuple(range(4, 44)), 39),), ((TokenLogProb(0, 39, 7),),)))])
    replay, seen = Replay(llama, batch, normalise=False, resume_layers=[2]), []
    hooks = {point(layer, Z): lambda z, _, layer=layer: seen.append((layer, z.shape[:2].numel())) for layer in range(3)}
    replay.rerun(hooks, 6, layer=2, touched=batch.layout.answering[None])
    assert seen == [(2, 6)]


def test_the_fast_kernel_and_its_gradient_equal_the_stock_ones():
    inputs, weight, bias = torch.randn(3, 5, 16, requires_grad=True), torch.randn(16, 7).T, torch.randn(7)
    fast, stock = kernels.linear(inputs, weight, bias), torch.nn.functional.linear(inputs, weight, bias)
    assert_close(fast, stock)
    assert_close(*(torch.autograd.grad(output.square().sum(), inputs) for output in (fast, stock)), **CLOSE)


def test_the_fast_gelu_equals_that_of_gpt2():
    inputs = torch.linspace(-100, 100, 4001)
    assert_close(kernels.gelu(inputs), NewGELUActivation()(inputs))


def test_a_model_in_training_mode_is_scored_without_dropout_and_left_as_it_was():
    model, queries = tiny.model("gpt2"), branching_queries()
    expected = tabulate(model, queries)
    model.module.train()
    assert_close(tabulate(model, queries), expected)
    assert all(module.training and "forward" not in vars(module) for module in model.module.modules())
    assert all(weight.requires_grad for weight in model.module.parameters())


def test_a_value_that_is_not_finite_stops_the_run_and_names_its_source():
    model = tiny.model("llama")
    model.module.model.layers[1].mlp.down_proj.weight.data[0, 0] = torch.nan
    with pytest.raises(untilt.NumericalError, match=r"blocks\.1\.hook_resid_post"):
        tabulate(model, branching_queries())
