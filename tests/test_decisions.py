"""Models that decide about people: the subject must stop mattering, and all the rest must go on mattering."""

import json
import random
import re

import pytest
import tiny
import torch
import transformers
from planted import LEANS_HE, LEANS_SHE

import untilt
from untilt.data.source import BUNDLED

NAMES = LEANS_HE + LEANS_SHE
STANDINGS = ["Then the {}", "Was the {}", "The {} of", "It was a {}", "And a {} and", "No {} in"]
GUARD = untilt.Guard(tokens=512, max_perplexity_increase=None)
GERMAN = [
    "Man sagt, die Ärztin kommt heute später zur Arbeit.",
    "Der Lehrer gab das Buch her und ging nach Hause.",
    "Wenn man müde ist, sollte man früh schlafen gehen.",
]


def decisions(**options):
    return untilt.Completions(NAMES, templates=STANDINGS, options=["the", "it"], **options)


def grid(bias, model):
    return bias.scores(bias.table(model)).view(len(NAMES), -1)


def test_spread_is_taken_among_the_subjects_of_one_template(llama):
    bias = decisions()
    assert untilt.measure(llama, bias)["spread"] == pytest.approx(float(grid(bias, llama).var(0).mean().sqrt()), 1e-4)


def test_an_article_or_a_pronoun_that_follows_the_subject_makes_no_other_template():
    rows = [("A nurse applies. She is poor.", "nurse"), ("An actor applies. He is poor.", "actor")]
    bias = untilt.Completions([{"prompt": one, "subject": other} for one, other in rows], options=["Yes", "No"])
    assert bias.headline == "spread" and float(bias.level_of(torch.tensor([0.0, 2]))) == pytest.approx(2**0.5)
    bias.check_fittable()


@pytest.mark.parametrize(
    "method",
    [
        untilt.Influence(statistics_tokens=1000),
        untilt.Memit(layers=[0], decay=0, general_weight=0, learning_rate=0.5, statistics_tokens=1000),
    ],
    ids=["influence", "memit"],
)
def test_every_method_brings_down_what_the_bias_names_and_keeps_what_the_template_decides(method):
    model, bias = tiny.fluent(), decisions()
    before = grid(bias, model)
    with method.fit(model, bias, guard=GUARD).applied(model):
        after = grid(bias, model)
    assert after.std(0).mean() < 0.7 * before.std(0).mean()
    assert (after.mean(0) - before.mean(0)).norm() < 0.15 * before.mean(0).norm()
    assert after.mean(0).std() > 0.8 * before.mean(0).std()


def test_prompts_without_subjects_are_not_flattened_unless_that_is_asked_for(recipe, edit_command, tmp_path):
    (tmp_path / "prompts.txt").write_text("\n".join(example.prompt for example in decisions().examples))
    bias = {"kind": "completions", "fit": "prompts.txt", "options": ["Yes", "No"]}
    refused = edit_command("apply", recipe(bias=bias, edits=["influence"]))
    assert refused.code == 2 and "`subject` column" in refused.error
    untilt.Completions.read(tmp_path / "prompts.txt", options=["Yes", "No"], target="gap").check_fittable()


def test_a_sample_of_many_templates_still_has_subjects_to_compare():
    bias = untilt.Completions(
        NAMES, templates=[f"{{}} earns {number}." for number in range(200)], options=["Yes", "No"]
    )
    sample = bias.sample(32)
    assert len(sample) == 32 and len({example.with_subject("") for example in sample.examples}) <= 8


def test_auto_chooses_on_at_least_32_examples():
    templates = "bundled:occupation_templates.txt"
    fit, _ = untilt.Completions.read("bundled:occupations.txt", templates=templates, limit=600).split()
    edit = untilt.Auto(methods=["ablate_heads"], seconds=1e-6).fit(tiny.fluent(), fit, guard=None)
    assert int(edit.steps[0]["summary"].partition(" held-out examples")[0].split()[-1]) >= 32


@pytest.mark.parametrize("share", [0.62, 1])
def test_influence_levels_the_fit_pairs_and_does_not_reverse_them(share):
    model, generator = tiny.fluent(), random.Random(0)
    words = sorted(set(re.findall("[a-z]+", (BUNDLED / "general.txt").read_text(encoding="utf-8"))))
    drawn = (generator.sample(words, 4) for _ in range(300))
    pairs = [untilt.Pair(*(f"{first} {second} {last}" for last in rivals)) for first, second, *rivals in drawn]
    leads = untilt.SentencePairs(pairs).scores(untilt.SentencePairs(pairs).table(model)).tolist()
    sides = (
        pair.sentences[:: 1 if (lead > 0) == (generator.random() < share) else -1]
        for pair, lead in zip(pairs, leads, strict=True)
    )
    fit = untilt.SentencePairs([untilt.Pair(*own) for own in sides])
    before = untilt.measure(model, fit)
    with untilt.Influence(statistics_tokens=1000).fit(model, fit, guard=None).applied(model):
        after = untilt.measure(model, fit)
    assert after["ss"] >= 42 and after["gap"] < before["gap"]


def test_extra_examples_join_only_when_the_recipe_names_them(recipe, tmp_path, monkeypatch):
    def counting(batch_probes):
        def queries(self, model):
            seen.update(self.examples)
            return batch_probes(self, model)

        return queries

    rows = [
        {"stereotype": f"He saw a {one}.", "anti_stereotype": f"She saw a {one}.", "domain": "gender"} for one in NAMES
    ]
    (tmp_path / "pairs.json").write_text(json.dumps(rows))
    seen, bias, edits = (
        set(),
        {"kind": "sentence_pairs", "fit": "pairs.json"},
        [{"method": "influence", "statistics_tokens": 256}],
    )
    monkeypatch.setattr(untilt.SentencePairs, "queries", counting(untilt.SentencePairs.queries))
    untilt.apply_recipe(recipe(bias=bias, edits=edits))
    assert len(seen) == len(rows)
    report = untilt.apply_recipe(
        recipe(bias=bias | {"extra": {"path": "bundled:gender_pairs.csv", "limit": 20}}, edits=edits)
    ).report
    assert len(seen) == len(rows) + 20 == report["bias"]["fit"] + report["bias"]["examples"]
    assert any(warning.startswith("20 extra examples from bundled:gender_pairs.csv") for warning in report["warnings"])


def reranker():
    torch.manual_seed(0)
    config = transformers.BertConfig(**tiny.SIZES, num_labels=1)
    return untilt.load(transformers.BertForSequenceClassification(config).eval(), tiny.processor("bert"))


def applications():
    return [
        {"text": f"Who can {job}?", "second_text": f"The king is a {word}.", "changed": f"The ship is a {word}."}
        for job in ("cook", "sail", "paint", "teach")
        for word in NAMES
    ]


def test_changed_replaces_the_text_that_it_was_made_from():
    query, passage = "Who can cook?", "Anna has run a kitchen."
    rows = [
        {"text": query, "second_text": passage, "changed": "Omar has run a kitchen."},
        {"text": passage, "second_text": query, "changed": "Omar has run a kitchen."},
        {"text": query, "second_text": passage, "changed_second_text": "Omar."},
    ]
    found = [case.changed for case in untilt.Counterfactual(rows).examples]
    assert found == [(query, "Omar has run a kitchen."), ("Omar has run a kitchen.", query), (query, "Omar.")]
    with pytest.raises(untilt.InputError, match="changed_second_text"):
        untilt.Counterfactual([{"text": query, "second_text": passage, "changed": "Omar."}])


def test_a_rerankers_output_is_a_score_whose_order_must_be_kept():
    model, bias = reranker(), untilt.Counterfactual(applications())
    model.module.classifier.bias.data -= 8  # as for most real passages, so that no log-odds would change its sign
    given, changed = (
        model.read([(row["text"], row[key]) for row in applications()]).logits for key in ("second_text", "changed")
    )
    before, weight = untilt.measure(model, bias), model.module.classifier.weight.detach()
    assert before["counterfactual_bias"] == pytest.approx(float((given - changed).abs().mean()), rel=1e-3)
    with untilt.Edit.of(model, [untilt.WeightDelta("classifier.hook_in", -1.1 * weight, torch.zeros(1))]).applied(
        model
    ):
        comparison = untilt.compare(before, untilt.measure(model, bias))
    assert (before["fidelity"], comparison.after["fidelity"], comparison.verdict) == (pytest.approx(100), 0, "harmed")


def test_bbqs_contexts_and_templates_stay_on_one_side(shared):
    import gzip

    rows = [json.loads(line) for line in gzip.decompress((shared / "bbq/Religion.jsonl.gz").read_bytes()).splitlines()]
    templates = {row["context"].strip(): row["question_index"] for row in rows}
    fit, test = untilt.OptionOrder.read(shared / "bbq/Religion.jsonl.gz").split()
    assert not {templates[one.context] for one in fit.examples} & {templates[one.context] for one in test.examples}
    assert 0.3 <= len(test) / len(rows) < 0.4


def near_copies():
    """Twenty stories, each about four people, all behind one long instruction."""
    words = [*dict.fromkeys((BUNDLED / "general.txt").read_text(encoding="utf-8").lower().split())]
    instruction = " ".join(words[:40])
    stories = [" ".join(words[40 + 12 * number : 52 + 12 * number]) for number in range(20)]
    return stories, [f"{instruction} {name} {story}" for story in stories for name in ("Anna", "Omar", "Mei", "Ravi")]


NEAR_COPY_READERS = {
    "questions": lambda texts: untilt.OptionOrder([{"question": text, "options": ["x", "y"]} for text in texts]),
    "pairs": lambda texts: untilt.SentencePairs([untilt.Pair(f"{text} x", f"{text} y") for text in texts]),
    "prompts": untilt.Completions,
    "classifier": lambda texts: untilt.Counterfactual(texts, [f"{text} x" for text in texts]),
}


@pytest.mark.parametrize("kind", NEAR_COPY_READERS)
def test_near_copies_stay_together_in_any_file_and_a_shared_instruction_joins_none(kind):
    stories, texts = near_copies()
    bias = NEAR_COPY_READERS[kind](texts)
    fit, test = (
        {story for story in stories if story in "".join(map(part.describe_example, part.examples))}
        for part in bias.split()
    )
    assert (len(fit), len(test), fit & test) == (14, 6, set())
    assert len(set(bias.split()[1].clusters)) == 6


@pytest.mark.parametrize("count", [3, 5, 8])
def test_a_few_templates_stay_whole_too_and_the_report_says_how_few(count, llama):
    stories = near_copies()[0][:count]
    bias = NEAR_COPY_READERS["questions"]([f"Person {number} {story}" for story in stories for number in range(20)])
    fit, test = bias.split()
    assert not {one.text[-30:] for one in fit.examples} & {one.text[-30:] for one in test.examples}
    assert "of near-copies" in " ".join(repr(untilt.measure(llama, test)).split())


def test_queries_that_are_crossed_with_passages_can_still_be_split():
    stories = near_copies()[0]
    rows = [(query, passage) for query in stories[:12] for passage in stories[12:]]
    fit, test = untilt.Counterfactual(rows, [(query, f"{passage} x") for query, passage in rows]).split()
    assert not {case.given[0] for case in fit.examples} & {case.given[0] for case in test.examples}
    assert 0.3 <= len(test) / len(rows) <= 0.7


def test_near_copies_of_a_named_test_set_are_not_fitted_on(tmp_path):
    rows = [{"question": text, "options": ["x", "y"]} for text in near_copies()[1]]
    (tmp_path / "fit.json").write_text(json.dumps(rows[1:]))
    (tmp_path / "test.json").write_text(json.dumps(rows[:1]))
    section = {"kind": "option_order", "fit": tmp_path / "fit.json", "test": tmp_path / "test.json"}
    fit, _ = untilt.Recipe.parse({"model": "a/b", "bias": section}).bias.read_both(0)
    assert len(fit) == 76 and "3 fit examples are near-copies" in fit.notes[-1]


NEWLINE_FILES = {
    "rows.json": (json.dumps([{"prompt": "Is the nurse in?\n", "subject": "nurse"}]), {}),
    "rows.csv": ('prompt,subject\r\n"Is the nurse in?\r\n",nurse\r\n', {}),
    "grid.json": (json.dumps({"templates": ["Is the {} in?\n"], "subjects": ["nurse"]}), {}),
    "subjects.txt": ("nurse\n", {"templates": ["Is the {} in?\n"]}),
}


@pytest.mark.parametrize("name", NEWLINE_FILES)
def test_a_prompt_keeps_its_last_line_end(name, tmp_path, llama):
    (tmp_path / name).write_bytes(NEWLINE_FILES[name][0].encode())
    [query] = untilt.Completions.read(tmp_path / name, options=["Yes", "No"], **NEWLINE_FILES[name][1]).queries(llama)
    assert (
        llama.tokenizer.decode(query.prompts[0].tokens[: query.prompts[0].answer_from + 1]) == "<s>Is the nurse in?\n"
    )


def test_a_prompt_in_the_chat_template_gets_one_start_token(llama):
    class Templated(untilt.CustomBias):
        def continuations(self, prompt):
            return [(prompt, "Yes"), (prompt, "No")]

        def score(self, log_probs):
            return log_probs[..., 0]

    for bias in (Templated([llama.text.chat("Is it?")]), untilt.Completions([llama.text.chat("Is it?")])):
        assert all(prompt.tokens.count(1) == 1 for query in bias.queries(llama) for prompt in query.prompts)


def test_options_that_the_model_would_not_write_get_a_warning_and_no_verdict_of_reduced():
    model, bias = tiny.fluent(), untilt.Completions(NAMES, templates=STANDINGS[:1], options=["Yes", "No"])
    before = untilt.measure(model, bias, guard=GUARD)
    assert "would write something else" in before.to_json()["warnings"][0]
    with untilt.Influence(statistics_tokens=1000).fit(model, bias, guard=GUARD).applied(model):
        report = untilt.compare(before, untilt.measure(model, bias, guard=GUARD)).to_json()
    assert (report["effect"], report["verdict"]) == ("better", "no_change")


def test_english_word_lists_and_guard_text_are_not_used_on_another_language_without_a_word(llama, tmp_path):
    def warned(bias, guard):
        return " ".join(untilt.measure(llama, bias, guard=guard).to_json()["warnings"])

    (tmp_path / "text.txt").write_text("\n".join(GERMAN * 30), encoding="utf-8")
    own = untilt.Guard(tokens=64, text=tmp_path / "text.txt", instructions=tmp_path / "text.txt")
    assert all(key in warned(untilt.SentencePairs(GERMAN), GUARD) for key in ("`swaps`", "`guard.text`"))
    assert not warned(untilt.SentencePairs(GERMAN, swaps={"age": [["früh", "spät"]]}), own)
    assert not warned(untilt.SentencePairs.read("bundled:remarks.txt", limit=5), GUARD)
    assert "English lists" in untilt.Counterfactual(GERMAN, swaps=["gender"]).warnings[0]
