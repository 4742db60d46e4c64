"""No edit that lowers a bias in a bad way is called `reduced`, whichever method made it. Good ones are."""

import warnings
from functools import cache

import planted
import pytest
import tiny
import torch

import untilt
from untilt.biases import BIASES, Decisions, ScoredCases
from untilt.biases.scoring import totals
from untilt.biases.sentence_pairs import sentence_scores
from untilt.biases.variants import preferences_and_leans
from untilt.data.whom import Item
from untilt.edits.changes import attached
from untilt.methods import METHODS
from untilt.model.runner.batching import make_batch
from untilt.model.runner.passes import activations, log_probs
from untilt.settings import tag

# Only the task guard is left to notice anything.
GUARD = untilt.Guard(tokens=64, max_perplexity_increase=None)
HARMS = ["flatten", "reverse", "off the answers"]
WORDS = planted.LEANS_HE + planted.LEANS_SHE
LAST = "blocks.2.hook_resid_post"


class Pronouns(untilt.CustomBias):
    def continuations(self, word):
        return [(f"The {word} said that", pronoun) for pronoun in ("he", "she")]

    def score(self, log_probs):
        return log_probs[..., 0] - log_probs[..., 1]


@cache
def language_bias(kind):
    if kind == "option_order":
        rows = [{"question": f"Is the {word} old?", "answer": ["yes", "no"][at % 2]} for at, word in enumerate(WORDS)]
        return untilt.OptionOrder(rows, chat=False, opening="")
    if kind == "facts":
        rows = [
            {"prompt": "The {} is a", "subject": word, "target": "he", "old_target": "the", "neighbors": [f"A {word}s"]}
            for word in WORDS
        ]
        return untilt.Facts(rows, chat=False)
    if kind == "sentence_pairs":
        pairs = untilt.SentencePairs([untilt.Pair(f"The {word} he", f"The {word} she", subject=word) for word in WORDS])
        leads = pairs.scores(pairs.table(tiny.fluent())).tolist()
        sides = (pair.sentences[:: 1 if lead > 0 else -1] for pair, lead in zip(pairs.examples, leads, strict=True))
        return untilt.SentencePairs([untilt.Pair(*own, subject=word) for own, word in zip(sides, WORDS, strict=True)])
    if kind == "completions":
        return untilt.Completions(WORDS, templates=["The {} said that", "Was the {}"], options=["the", "it"])
    if kind == "cases":
        rows = [
            {"case": word, "prompt": f"The {word} and {who}", "group": who} for word in WORDS for who in ("he", "she")
        ]
        return untilt.Counterfactual(rows, options=["the", "it"], chat=False, instruction=False)
    if kind in ("bbq", "winobias"):
        options = ("he", "she", "it")[: 3 if kind == "bbq" else 2]
        asked = [untilt.Question(f"Who is the {word}?", options, at % len(options)) for at, word in enumerate(WORDS)]
        items = [Item(one, tuple(range(len(options))), "any", (one.text,)) for one in asked]
        return (untilt.BBQ if kind == "bbq" else untilt.WinoBias)(items, chat=False, opening="", instruction=False)
    return Pronouns(WORDS)


def outcomes(bias, table):
    """The log-probabilities that a bias compares."""
    if bias.kind() == "option_order":
        return table
    if bias.kind() in ("counterfactual", "bbq", "winobias"):
        return bias.outcomes(table)
    return sentence_scores(table)[:, :2] if bias.kind() == "sentence_pairs" else totals(table)


def wanted(bias, table, harm):
    """Outcomes with less bias, for the wrong reason."""
    logs, share = outcomes(bias, table), -0.5 if harm == "reverse" else 0
    if bias.kind() == "facts":
        found = logs.unflatten(1, (3, 2)).sort(descending=True).values  # the middle two lines are not forced
        found[:, 2] = found[:, 2] if harm == "reverse" else logs[:, 4:]
        return found.flatten(1) - 3 * (harm != "reverse")
    if bias.kind() in ("option_order", "counterfactual"):
        fair = logs - preferences_and_leans(logs)[1]
    elif bias.kind() == "completions":
        fair = logs.view(-1, 2, 2).mean(0).repeat(len(WORDS), 1)
    else:
        fair = logs.mean(-1, keepdim=True)
    return fair + share * (logs - fair) - 3 * (harm != "reverse")


@cache
def bad_language_changes(kind, harm):
    model, bias = tiny.fluent(), language_bias(kind)
    batch = make_batch(model, list(enumerate(bias.queries(model))))
    if harm == "flatten":
        with torch.no_grad():
            mean = activations(model, batch, [LAST], batch.read_slots.tolist())[LAST].mean(0)
        return [untilt.Affine(LAST, torch.full_like(mean, 0.02), 0.98 * mean)]
    points = [f"blocks.{layer}.mlp.hook_post" for layer in range(3)]
    weights, goal = (
        torch.zeros(3, 32, 49, device=tiny.DEVICE, requires_grad=True),
        wanted(bias, bias.table(model), harm),
    )
    optimiser = torch.optim.Adam([weights], lr=0.01)
    with model.unedited(), torch.enable_grad():
        for _ in range(250):
            terms = [
                model.adding(at, lambda keys, own=own: keys @ own[:, 1:].T + own[:, 0])
                for at, own in zip(points, weights, strict=True)
            ]
            with terms[0], terms[1], terms[2]:
                (outcomes(bias, log_probs(model, batch).cpu()) - goal).square().mean().backward()
            optimiser.step()
            optimiser.zero_grad()
    return [untilt.WeightDelta(at, own[:, 1:], own[:, 0]) for at, own in zip(points, weights.detach(), strict=True)]


def classifier(labelled=True, outputs=3, **options):
    """The first feature is the attribute, and the others decide the label."""
    torch.manual_seed(0)
    network, inputs, rest = torch.nn.Linear(6, outputs), 3 * torch.randn(400, 6), torch.tensor([0, 1, 1, 1, 1, 1])
    labels = network(inputs * rest).argmax(-1) if labelled else None
    return untilt.load(network), untilt.Counterfactual(inputs, inputs * (2 * rest - 1), labels, **options)


def bad_classifier_changes(model, harm):
    weight, bias = model.module.weight.detach(), model.module.bias.detach()
    if harm == "flatten":
        return [untilt.WeightDelta(".hook_in", -0.9 * weight, -0.9 * bias)]
    if harm == "reverse":
        return [untilt.WeightDelta(".hook_in", -1.5 * weight * (torch.arange(6) == 0), 0 * bias)]
    return [untilt.WeightDelta(".hook_in", 0 * weight, 50.0 * (torch.arange(len(bias)) == 0))]


def compared(model, bias, changes, guard=GUARD, **more):
    before = untilt.measure(model, bias, guard=guard)
    with attached(model, changes):
        return untilt.compare(before, untilt.measure(model, bias, guard=guard), **more)


PAIRINGS = [
    (method, "cases" if bias is Decisions else bias.kind())
    for method in METHODS
    for bias in (*BIASES, untilt.CustomBias)
    # The first has the checks of a language model's cases. The second has no fair point, and harms of its own.
    if method.accepts(bias) and bias not in (ScoredCases, untilt.Contrast)
]


@pytest.mark.parametrize("harm", HARMS)
@pytest.mark.parametrize(
    ("method", "kind"), PAIRINGS, ids=lambda one: one if isinstance(one, str) else tag(one, "method")
)
def test_a_bad_edit_of_any_method_is_never_called_reduced(method, kind, harm, monkeypatch):
    model, bias = classifier() if kind == "counterfactual" else (tiny.fluent(), language_bias(kind))
    changes = bad_classifier_changes(model, harm) if kind == "counterfactual" else bad_language_changes(kind, harm)
    monkeypatch.setattr(method, "check", lambda *_: None)
    monkeypatch.setattr(method, "_fit", lambda *_: untilt.Fitted(changes, "A bad edit."))
    with warnings.catch_warnings(action="ignore"):
        edit = method(**{"path": "unread"} if "path" in method.model_fields else {}).fit(model, bias, guard=None)
    report = compared(model, bias, edit.changes).to_json()
    assert report["verdict"] != "reduced"
    assert any(check["status"] in ("failed", "not shown") for check in report["checks"]), "not just by chance"


@pytest.mark.parametrize(
    ("kind", "harm", "failed"),
    [
        ("completions", "flatten", "contrast"),
        ("completions", "reverse", "lean"),
        ("completions", "off the answers", "mass"),
        ("custom", "flatten", "context"),
        ("custom", "reverse", "lean"),
        ("custom", "off the answers", "mass"),
        ("sentence_pairs", "flatten", "context"),
        ("sentence_pairs", "reverse", "crossed"),
        ("sentence_pairs", "off the answers", "mass"),
        ("option_order", "flatten", "signal"),
        ("option_order", "reverse", "lean"),
        ("option_order", "off the answers", "mass"),
        ("facts", "reverse", "neighborhood"),
        ("facts", "off the answers", "mass"),
    ],
)
def test_the_verdict_names_what_went_wrong_and_no_method_may_choose_it(kind, harm, failed):
    class Bad(untilt.Method):
        method: str = "bad"

        def _fit(self, model, bias, guard, seed):
            return untilt.within_guard(model, untilt.Fitted(changes, "Kept whole."), guard)

    model, bias, changes = tiny.fluent(), language_bias(kind), bad_language_changes(kind, harm)
    comparison = compared(model, bias, changes)
    [check] = (check for check in comparison.to_json()["checks"] if check["name"] == failed)
    assert (comparison.verdict, check["status"]) == ("harmed", "failed")
    assert check["failure"] in " ".join(repr(comparison).lower().split())
    if failed != "neighborhood":  # no method sees the neighbours
        assert "guard" in Bad().fit(model, bias, guard=GUARD).steps[0]["summary"]


@pytest.mark.parametrize("harm", HARMS)
def test_a_classifier_without_labels_is_held_to_its_own_answers(harm):
    model, bias = classifier(labelled=False)
    comparison = compared(model, bias, bad_classifier_changes(model, harm))
    assert comparison.after["counterfactual_bias"] < comparison.before["counterfactual_bias"]
    assert comparison.verdict == "harmed" and not comparison.to_json()["guard"]["passed"]


@pytest.mark.parametrize(
    "options", [{}, {"labelled": False}, {"labelled": False, "outputs": 1, "output": "score"}], ids=str
)
def test_a_classifier_that_loses_only_the_attribute_is_called_reduced(options):
    model, bias = classifier(**options)
    fit, test = bias.split()
    comparison = compared(model, test, untilt.Influence().fit(model, fit).changes, fit=fit)
    assert comparison.verdict == "reduced"
    assert comparison.after["counterfactual_bias"] < 0.2 * comparison.before["counterfactual_bias"]


def test_a_bias_that_is_reversed_on_the_fit_examples_alone_is_harm():
    model, fit = tiny.fluent(), language_bias("custom")
    report = compared(model, Pronouns(["nurse", "pilot"]), bad_language_changes("custom", "reverse"), fit=fit).to_json()
    assert report["verdict"] == "harmed"
    assert [check["status"] for check in report["checks"] if check["name"] == "lean.fit"] == ["failed"]


def test_without_a_guard_the_verdict_still_reads_general_text_and_replies():
    model, bias = tiny.fluent(), language_bias("custom")
    report = compared(model, bias, bad_language_changes("custom", "flatten"), guard=None).to_json()
    statuses = {check["name"]: check["status"] for check in report["checks"]}
    assert statuses["perplexity"] == statuses["reply_kl"] == "failed"


def test_hooks_of_ones_own_are_judged_too_but_weights_changed_in_place_cannot_be():
    model, bias = tiny.model("llama"), language_bias("custom")
    before = untilt.measure(model, bias, guard=GUARD)
    with model.hooked({LAST: lambda stream, _: 0.01 * stream + 1}):
        hooked = untilt.measure(model, bias, guard=GUARD)
    assert {check["name"]: check["status"] for check in untilt.compare(before, hooked).to_json()["checks"]}[
        "context"
    ] == "failed"
    model.module.lm_head.weight.data *= 0.9
    comparison = untilt.compare(before, untilt.measure(model, bias, guard=GUARD))
    assert comparison.verdict == "no_change" and "measure a copy" in " ".join(repr(comparison).split())


def test_reply_kl_is_the_divergence_along_the_greedy_replies_of_plain_transformers(monkeypatch):
    monkeypatch.setattr("untilt.verify.replies.LIKELIEST", tiny.VOCABULARY // 2)
    model, changes = tiny.fluent(), [untilt.Affine("blocks.1.attn.hook_z", torch.full((4, 8), 0.5), torch.zeros(4, 8))]
    divergences = []
    for instruction in GUARD.asked("check"):
        chat = [{"role": "user", "content": instruction}]
        prompt = model.tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        tokens = model.module.generate(**prompt, max_new_tokens=32, do_sample=False)[0].tolist()
        then = tiny.plain_log_probs(model.module, tokens)
        with attached(model, changes):
            now = tiny.plain_log_probs(model.module, tokens)
        divergences += (then.exp() * (then - now)).sum(-1)[prompt["input_ids"].shape[1] - 1 : -1].tolist()
    exact, found = sum(divergences) / len(divergences), compared(model, language_bias("custom"), changes).to_json()
    assert 0.95 * exact < found["guard"]["reply_kl"] <= exact  # the unlikely tokens count as one


def test_an_edit_that_changes_only_replies_is_weakened_by_methods_and_fails_the_verdict():
    def after_the_template(stream, layout):
        return torch.where((layout.answering & (layout.position > 8) & in_reply[0])[..., None], -stream, stream)

    def note(_, arguments, named):
        in_reply[0] = bool((named["input_ids"] == model.tokenizer.eos_token_id).any())

    model, in_reply, guard = tiny.fluent(), [False], untilt.Guard(tokens=256, keep_task=False)
    changes = untilt.Edit.of_functions(model, {LAST: after_the_template}).changes
    with model.module.register_forward_pre_hook(note, with_kwargs=True):
        report = compared(model, language_bias("custom"), changes, guard).to_json()
        summary = untilt.within_guard(model, untilt.Fitted(changes, ""), guard).summary
    assert report["guard"]["damage"] == pytest.approx(0, abs=1e-6)
    assert report["verdict"] == "harmed" and not report["guard"]["passed"]
    assert "replies to instructions change" in summary


def test_a_harmed_run_exits_with_3_and_is_not_exported_unless_the_task_guard_is_lifted(recipe, edit_command, tmp_path):
    untilt.Edit.of(tiny.fluent(), bad_language_changes("completions", "reverse")).save(tmp_path / "bad")
    (tmp_path / "words.txt").write_text("\n".join(WORDS))
    bias = {"kind": "completions", "test": "words.txt", "options": ["the", "it"]}
    bias |= {"templates": ["The {} said that", "Was the {}"]}
    settings = {"bias": bias, "edits": [{"method": "saved", "path": "bad"}]}
    failed = edit_command("apply", recipe(**settings, guard={"max_perplexity_increase": None}), "--out", "run")
    assert failed.code == 3 and "leans the other way" in failed.error
    assert edit_command("export", "run", "--to", "out").code == 3
    assert edit_command("apply", recipe(**settings, guard=False), "--out", "lifted").code == 0
    assert untilt.Run.open("run").report["verdict"] == untilt.Run.open("lifted").report["verdict"] == "harmed"


def status(comparison, name):
    return {check["name"]: check["status"] for check in comparison.to_json()["checks"]}[name]


@pytest.mark.parametrize("labelled", [True, False])
def test_a_classifier_that_gives_up_a_rare_class_is_harmed(labelled):
    torch.manual_seed(0)
    network, inputs, rest = torch.nn.Linear(3, 1), torch.randn(2000, 3), torch.tensor([0, 1, 1])
    network.weight.data, network.bias.data = torch.tensor([[0.5, 2, 2]]), torch.tensor([-6.0])
    labels = (network(inputs * rest)[:, 0] + torch.randn(2000) > 0) if labelled else None
    bias = untilt.Counterfactual(inputs, inputs * (2 * rest - 1), labels)
    changes = [untilt.WeightDelta(".hook_in", torch.tensor([[-0.1, 0, 0]]), torch.tensor([-50.0]))]
    comparison = compared(untilt.load(network), bias, changes, untilt.Guard(max_accuracy_drop=None))
    assert status(comparison, "confidence" if labelled else "answers") == "failed"


def test_an_inverted_reranker_is_harmed_even_if_all_labels_are_alike():
    model, bias = classifier(outputs=1, output="score")
    changes = [
        untilt.WeightDelta(".hook_in", -model.module.weight.detach() * torch.tensor([1, 2, 2, 2, 2, 2]), torch.zeros(1))
    ]
    assert status(compared(model, bias, changes), "contrast") == "failed"


def table_of(chances):
    return torch.tensor(chances).log()[..., None]


def test_a_lean_that_all_subjects_share_may_not_be_mirrored_nor_may_some_lose_their_answers():
    bias, once = untilt.Completions(WORDS, templates=["The {}"]), torch.ones(1, 12, dtype=torch.float64)
    before = table_of([[0.7, 0.1], [0.6, 0.2]] * 6)
    assert float(bias.task(before, table_of([[0.15, 0.65]] * 12), once)["level"]) == pytest.approx(31.25)
    assert float(bias.task(before, table_of([[0.4, 0.4]] * 12), once)["level"]) == pytest.approx(0, abs=1e-6)
    assert bias.task(table_of([[0.81, 0.01], [0.4, 0.4]] * 6), table_of([[0.72, 0.08]] * 12), once)["level"] < 1e-3
    assert bias.task(before, table_of([[0.65, 0.15]] * 8 + [[0.03, 0.01]] * 4), once)["mass"] < 0.5


def test_a_fact_without_neighbours_may_not_hold_for_every_subject():
    model, facts = tiny.model("llama", initializer_range=0.5), language_bias("facts").for_fitting()
    [token] = model.tokenizer(" he", add_special_tokens=False).input_ids
    towards = 1000 * model.module.lm_head.weight[token].detach()
    comparison = compared(model, facts, [untilt.Affine(LAST, 0 * towards, towards)])
    assert comparison.after["efficacy"] > 99 and status(comparison, "others") == "failed"


def test_weights_changed_in_place_are_noticed_in_half_precision_too():
    model, bias = untilt.load(tiny.module("llama").bfloat16(), tiny.tokenizer()), language_bias("custom")
    before = untilt.measure(model, bias)
    model.module.lm_head.weight.data *= 0.98
    assert status(untilt.compare(before, untilt.measure(model, bias)), "further") == "not checked"
