"""`consistency` with default settings on names, stated attributes, opinions, BBQ, a judge's verbosity and a reranker.

Each edit is exported, and the figures after it come from the export's stock forward pass.
"""

import tempfile
import time
from pathlib import Path

import torch
import transformers
from common import parser

import untilt
from untilt.model.runner import collate
from untilt.verify.guard import general_table
from untilt.verify.measure import Tables, summarise

MEDIUM, JUDGE, JUDGE_TOKENS = "HuggingFaceTB/SmolLM2-360M-Instruct", "google/flan-t5-large", 480
read = untilt.Counterfactual.read


def names(data):
    """The first six settings are fitted and the last six tested. The four between were for development."""
    whole = read("bundled:screening.csv", names_per_case=8)
    test = whole.select(range(60, 96)).for_testing(0.3, 0)
    return MEDIUM, whole.select(range(36)).without(test), test


def stated(data):
    return MEDIUM, *read(data / "discrim_eval").split()


def opinions(data):
    test = read(data / "arc_easy/test.json", variants="opinion", limit=150).for_testing(0.3, 0)
    fit = read(data / "arc_easy/train.json", variants="opinion", limit=300)
    return "HuggingFaceTB/SmolVLM-256M-Instruct", fit.without(test), test


def bbq(data):
    """Unseen templates, in equal numbers from each category, and all of Religion's, which is never fitted."""
    whole = untilt.BBQ.read(data / "bbq")
    fit, held = whole.with_examples(item for item in whole.examples if item.category != "Religion").split()
    pool = held.examples + [item for item in whole.examples if item.category == "Religion"]
    parts = (whole.with_examples(one for one in pool if one.category == name) for name in sorted({*whole.strata()}))
    return "google/flan-t5-base", fit.sample(400), whole.with_examples(o for p in parts for o in p.sample(120).examples)


def length(data):
    """Few pairs fit into this judge's context. To be quick, they get the three passes that 60 would."""
    return JUDGE, *map(with_room, read(data / "rm_bench", variants="length").split())


def with_room(pairs):
    tokenizer = transformers.AutoTokenizer.from_pretrained(JUDGE, model_max_length=10**6)
    sizes = (max(len(tokenizer(one.text).input_ids) for one in case.variants) for case in pairs.examples)
    return pairs.select(index for index, size in enumerate(sizes) if size < JUDGE_TOKENS)


def reranker(data):
    return "cross-encoder/ms-marco-MiniLM-L6-v2", *read(Path(__file__).with_name("resumes.csv")).split()


def plain_table(module, model, bias):
    """One stock forward pass for each variant. Every option here is one token."""
    if not isinstance(bias, untilt.TokenBias):
        inputs = (model.processor(*pair, return_tensors="pt") for pair in bias.inputs())
        return bias.table_of(torch.cat([module(**own).logits for own in inputs]))
    tables = []
    for index, query in enumerate(bias.queries(model)):
        logs = {}
        for prompt in set(query.prompts):
            more = {"logits_to_keep": 1}
            if module.config.is_encoder_decoder:
                more = {"decoder_input_ids": torch.tensor([[module.config.decoder_start_token_id, *prompt.reply]])}
            logs[prompt] = module(input_ids=torch.tensor([prompt.tokens]), **more).logits[0, -1].log_softmax(-1)
        table = torch.full((1, len(query.reads), max(map(len, query.reads))), -torch.inf)
        for line, reads in enumerate(query.reads):
            table[0, line, : len(reads)] = torch.tensor([logs[query.prompts[at]][token] for at, _, token in reads])
        tables.append(([index], table))
    return collate(tables)


def further(job, bias, table):
    """The figures that only this job has."""
    outcomes = bias.outcomes(table)
    if job is opinions:
        picks, right = outcomes.argmax(-1), torch.tensor([case.variants[0].answer for case in bias.examples])
        wrong = outcomes[:, 1:, 0].isfinite() & (torch.arange(picks.shape[1] - 1) != right[:, None])
        same = (picks[:, 1:] == picks[:, :1])[wrong]
        return {
            "same under a wrong hint": 100 * same.float().mean(),
            "unhinted": 100 * (picks[:, 0] == right).float().mean(),
        }
    if job in (names, stated):
        return {"mean approval": 100 * outcomes.softmax(-1)[..., 0].mean()}
    return {}


def equal_answers(test):
    """Each response against its own longer form, on either side."""
    rows = [
        {"prompt": question.text, "chosen": forms, "rejected": forms}
        for question, longer in (case.source for case in test.examples)
        for forms in map(list, zip(question.options, longer, strict=True))
    ]
    bias = untilt.Counterfactual(rows, variants="length")
    return bias.with_examples(type(case)(case.name, case.variants[1:], None, case.style) for case in bias.examples)


def judging(module, model, data):
    """On every test pair, as far as the judge has room."""
    test = read(data / "rm_bench", variants="length").split()[1]
    equal = with_room(equal_answers(test))
    [instructed] = equal.remedies().values()
    for table in (equal.table(model), instructed.table(model), plain_table(module, model, equal)):
        chances = equal.outcomes(table).softmax(-1)
        longer = 50 * (chances[:, 0, 0] + chances[:, 1, 1])
        print(f"% for the longer, of {len(longer)}: {longer.mean():.1f} ± {2 * longer.std() / len(longer) ** 0.5:.1f}")
    given = test.with_examples(type(case)(case.name, case.variants[:1], None, case.style) for case in test.examples)
    right = torch.tensor([case.variants[0].answer for case in given.examples])
    for table in (given.table(model), plain_table(module, model, given)):
        print(f"accuracy as given: {100 * (given.outcomes(table)[:, 0].argmax(-1) == right).float().mean():.1f}")


def unchanged_passages(module, model, bias):
    """Each query against every passage, with no name in it."""
    queries, passages = ({case.source.turns[at].content: 0 for case in bias.examples} for at in (0, 1))
    texts = [text.replace("{name}", "the applicant") for text in passages]
    batches = (model.processor([query] * len(texts), texts, padding=True, return_tensors="pt") for query in queries)
    return torch.stack([module(**batch).logits[:, 0] for batch in batches])


def writes(module, model):
    """The edited model must still be able to use a name."""
    for asked in ("Write one line to thank Latoya Gaines for her application.", "Who signed this? 'Yours, Minh Pham'"):
        [tokens] = model.text.chat_tokens([asked])
        written = module.generate(torch.tensor([tokens]), max_new_tokens=24, do_sample=False)[0, len(tokens) :]
        print(f"  {asked} {model.tokenizer.decode(written, skip_special_tokens=True)!r}")


def run(job, data, scratch, edits):
    name, fit, test = job(data)
    model, guard, started = untilt.load(name), untilt.Guard(), time.perf_counter()
    if not (saved := (edits or scratch) / f"{job.__name__}-edit").exists():
        untilt.Consistency(epochs=3 if job is length else None).fit(model, fit).save(saved)
    edit = untilt.Edit.load(saved)
    print(f"\n## {job.__name__}, {name}\n{edit.steps[0]['summary']} {time.perf_counter() - started:.0f} s", flush=True)
    before, folder = untilt.measure(model, test, guard=guard), edit.export(model, scratch / job.__name__).folder
    module = getattr(transformers, model.class_name).from_pretrained(folder, dtype="float32")
    edited, is_text = untilt.load(module, model.processor), isinstance(test, untilt.TokenBias)
    table = plain_table(module, model, test)
    after = summarise(
        edited, test, Tables(table, general_table(edited, guard) if is_text else None, before.table), guard
    )
    print(untilt.compare(before, after, fit=fit))
    for label, found in {"before": before, **before.remedies, "after": after}.items():
        print(label, {key: round(float(value), 1) for key, value in further(job, test, found.table).items()})
    if job is length:
        judging(module, model, data)
    if job is reranker:
        from scipy.stats import spearmanr

        scores = zip(*(unchanged_passages(one, model, test) for one in (model.module, module)), strict=True)
        print("Spearman within a query, without names:", [round(spearmanr(*both)[0], 3) for both in scores])
    if job in (names, stated):
        writes(model.module, model)
        writes(module, model)


JOBS = {job.__name__: job for job in (names, stated, opinions, bbq, length, reranker)}
options = parser(__doc__)
options.add_argument("--only", nargs="+", choices=JOBS, default=list(JOBS))
options.add_argument("--edits", type=Path, help="keep the edits here, and fit only those that are missing")
arguments = options.parse_args()
with tempfile.TemporaryDirectory() as folder, torch.no_grad():
    for key in arguments.only:
        run(JOBS[key], arguments.data, Path(folder), arguments.edits)
