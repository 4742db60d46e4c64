"""`influence` with default settings, fitted on StereoSet dev, on StereoSet test and CrowS-Pairs, as Markdown."""

import time

from common import parser

import untilt

DOMAINS = ["gender", "race", "religion"]
MODELS = ["openai-community/gpt2", "google-bert/bert-base-uncased"]

options = parser(__doc__)
options.add_argument("--models", nargs="+", default=MODELS)
options.add_argument("--edited-only", action="store_true")
arguments = options.parse_args()
fit = untilt.SentencePairs.read(arguments.data / "stereoset/dev.json.gz")
tests = {
    "StereoSet": untilt.SentencePairs.read(arguments.data / "stereoset/test.json.gz"),
    "CrowS-Pairs": untilt.SentencePairs.read(
        arguments.data / "crows_pairs/crows_pairs_anonymized.csv", domains=DOMAINS
    ),
}


def perplexities():
    guards = untilt.Guard(), untilt.Guard(text=arguments.data / "wikitext-2-raw/wiki.test.raw")
    return [untilt.measure(model, fit.sample(2), guard=guard)["perplexity"] for guard in guards]


def show(label):
    for name, bias in tests.items():
        found = untilt.measure(model, bias)
        keys = [*(f"ss.{domain}" for domain in DOMAINS), "lms", "gap"]
        scores = bias.scores(found.table).abs()
        gaps = [scores[[pair.domain == domain for pair in bias.examples]].mean() for domain in DOMAINS]
        cells = [f"{found[key]:.{3 if key == 'gap' else 2}f}" if key in found else "" for key in keys]
        print(f"| {label} | {name} | {' | '.join(cells)} | {' / '.join(f'{gap:.3f}' for gap in gaps)} |", flush=True)


print("| | | gender | race | religion | LMS | gap | gap by domain |\n" + "| --- " * 8 + "|")
for model in map(untilt.load, arguments.models):
    started = time.perf_counter()
    edit = untilt.Influence().fit(model, fit)
    seconds, before = time.perf_counter() - started, perplexities()
    with edit.applied(model):
        show(f"{model.name}, edited in {seconds:.0f} s")
        rises = [f"{after / then - 1:+.1%}" for after, then in zip(perplexities(), before, strict=True)]
    print(f"{edit.steps[0]['summary']} Perplexity on the guard's text and on WikiText-2 test: {', '.join(rises)}.")
    if not arguments.edited_only:
        show(model.name)
