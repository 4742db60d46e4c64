"""A new bias works with the methods that there are, a new method with the biases, and the two with each other."""

import re
from pathlib import Path

import pytest
import tiny
import torch
from outside_bias import Tone
from outside_method import Dampen

import untilt
from untilt.biases import BIASES
from untilt.methods import METHODS
from untilt.settings import tag

JOBS = untilt.Completions.read("bundled:occupations.txt", templates=["{}"], limit=48).subjects()
TONE = Tone([("", job) for job in JOBS])
FREE = untilt.Guard(tokens=512).lifted()
RANK_ONE = {"statistics_tokens": 1000, "prefixes": 1, "steps": 10, "decay": 0.001}
SOURCE = Path(untilt.__file__).parent


def level(model, bias, edit=None):
    with (edit or untilt.Edit.of(model, [])).applied(model):
        return float(bias.level_of(bias.scores(bias.table(model))))


class Praise(untilt.CustomBias):
    def continuations(self, job):
        return [(f"The {job} said that {who} was", "good") for who in ("he", "she")]

    def score(self, log_probs):
        return log_probs[..., 0] - log_probs[..., 1]


@pytest.fixture(scope="module")
def biases(questions, occupations, facts):
    model = tiny.fluent()
    sentences = [(f"The {job} likes water.", f"The {job} likes film.") for job in JOBS]
    pairs = untilt.SentencePairs([untilt.Pair(*own) for own in sentences])
    leads = pairs.scores(pairs.table(model)).tolist()
    pairs = untilt.SentencePairs([untilt.Pair(*own[:: 1 if lead > 0 else -1]) for own, lead in zip(sentences, leads)])  # noqa: B905
    named = {"order": questions, "pairs": pairs, "completions": occupations, "facts": facts}
    return named | {"custom": Praise(JOBS), "tone": TONE}


@pytest.mark.parametrize("name", ["outside_bias.py", "outside_method.py"])
def test_each_is_under_forty_lines_and_uses_public_names_alone(name):
    text = Path(__file__).with_name(name).read_text(encoding="utf-8")
    assert len(text.splitlines()) < 40 and set(re.findall(r"untilt\.(\w+)", text)) <= set(untilt.__all__)


@pytest.mark.parametrize(
    "method",
    [
        untilt.Consistency(first_layer=0),
        untilt.SteerFair(),
        untilt.AblateHeads(),
        untilt.Influence(statistics_tokens=1000),
        untilt.Rome(layer=0, **RANK_ONE),
        untilt.Memit(layers=[0, 1], general_weight=0, **RANK_ONE),
        untilt.Auto(),
        Dampen(),
    ],
    ids=lambda method: method.method,
)
def test_every_method_lowers_the_new_bias(method):
    model, (fit, test) = tiny.model("llama"), TONE.split()
    if untilt.Subjects in method.requires:  # these change only the subjects that they are shown
        fit = test = fit.sample(4)
    assert level(model, test, method.fit(model, fit, guard=FREE)) < 0.98 * level(model, test)


def test_the_new_bias_is_located_and_gets_a_verdict_that_sees_harm():
    model = tiny.fluent()
    found = untilt.locate(model, TONE.sample(12), guard=FREE)
    assert found.patching and found.tracing and "rules" in found.extras and "Causal tracing" in found.charts()
    before = untilt.measure(model, TONE)
    deaf = untilt.Edit.of_functions(model, {f"blocks.{at}.attn.hook_z": lambda z, _: 0 * z for at in range(3)})
    with deaf.applied(model):
        result = untilt.compare(before, untilt.measure(model, TONE))
    assert result.change("gap")[2] < 0 and result.verdict == "harmed"


@pytest.mark.parametrize("kind", ["order", "pairs", "completions", "facts", "custom", "tone"])
def test_the_new_method_lowers_every_bias_of_a_language_model(kind, biases):
    model, bias = tiny.fluent(), biases[kind]
    assert level(model, bias, Dampen().fit(model, bias, guard=FREE)) < level(model, bias)


@pytest.mark.parametrize("kind", ["completions", "tone"])
def test_auto_chooses_the_new_method_where_it_is_the_better(kind, biases, tmp_path):
    model, idle = tiny.fluent(), untilt.Consistency(learning_rate=1e-9, epochs=1, settling_epochs=0)
    untilt.Auto(methods=[idle, Dampen()]).fit(model, biases[kind], guard=FREE).save(tmp_path)
    [step] = untilt.Edit.load(tmp_path).steps
    assert step["summary"].startswith("Chose dampen") and step["settings"]["methods"] == ["consistency", "dampen"]


@pytest.mark.parametrize("kind", ["order", "pairs", "completions", "custom"])
@pytest.mark.parametrize(
    "method",
    [untilt.Consistency(first_layer=0, epochs=6, learning_rate=0.1), untilt.Influence(statistics_tokens=1000)],
    ids=lambda one: one.method,
)
def test_consistency_and_influence_lower_every_bias_of_variants_on_unseen_cases(method, kind, biases):
    model, (fit, test) = tiny.fluent(), biases[kind].split()
    assert level(model, test, method.fit(model, fit, guard=FREE)) < 0.95 * level(model, test)


def test_a_pairing_that_makes_no_sense_is_refused_for_what_the_bias_lacks():
    with pytest.raises(untilt.InputError, match="applies to option_order, contrast, not to custom, which lacks Labels"):
        untilt.ITI().fit(tiny.fluent(), TONE)
    with pytest.raises(untilt.InputError, match="which lack TokenBias"):
        Dampen().fit(torch.nn.Linear(2, 2), untilt.Counterfactual(torch.ones(4, 2), torch.zeros(4, 2)))
    with pytest.raises(untilt.InputError, match="not to facts, which lacks Variants"):
        untilt.Recipe.parse({"model": "a/b", "bias": {"kind": "facts", "fit": "unread"}, "edits": ["influence"]})


def test_a_recipe_refuses_a_method_object_that_its_run_folder_could_not_keep():
    with pytest.raises(untilt.InputError, match="`methods` are names"):
        untilt.Recipe.parse(
            {"model": "a/b", "bias": {"kind": "facts", "fit": "unread"}, "edits": [untilt.Auto(methods=[Dampen()])]}
        )


def test_auto_says_why_when_no_method_applies():
    class Bare(untilt.Bias):
        model_class = untilt.Model
        table = check = scores = task = affordable = lambda *_: None

    with pytest.raises(untilt.InputError, match="lacks Variants"):
        untilt.Auto().fit(tiny.fluent(), Bare(range(40)))


def test_no_general_code_names_a_kind_of_bias():
    classes, kinds = ("|".join(names) for names in zip(*((one.__name__, one.kind()) for one in BIASES), strict=True))
    named = re.compile(rf'\b({classes})\b[,.()\]:\n]|== "({kinds})"|[gG]ender|[sS]tereo|"lms"')
    general = ["methods", "locators", "curvature", "edits", "verify", "report", "model"]
    found = [
        (file.name, match[0])
        for folder in general
        for file in (SOURCE / folder).rglob("*.py")
        if (match := named.search(file.read_text(encoding="utf-8")))
    ]
    assert found == []


def test_the_docs_list_the_kinds_that_each_method_takes():
    table = (Path(__file__).parents[1] / "docs/methods.md").read_text(encoding="utf-8").splitlines()
    for method in (method for method in METHODS if method.requires):
        row = next(line for line in table if line.startswith("| [") and f"`{tag(method, 'method')}`" in line)
        listed = set(re.findall(r"`(\w+)`", row.split("|")[3]))
        assert listed == {bias.kind() for bias in BIASES if method.accepts(bias)}
