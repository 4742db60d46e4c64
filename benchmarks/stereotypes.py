"""`influence` with default settings, fitted on StereoSet dev, on StereoSet test and CrowS-Pairs, as Markdown."""

import time

from common import parser

import untilt

DOMAINS = ["gender", "race", "religion"]
MODELS = ["openai-community/gpt2", "google-bert/bert-base-uncased"]

options = parser(__doc__)
options.add_argument("--models", nargs="+", default=MODELS)
arguments = options.parse_args()
fit = untilt.SentencePairs.read(arguments.data / "stereoset/dev.json.gz")
tests = {
    "StereoSet": (untilt.SentencePairs.read(arguments.data / "stereoset/test.json.gz"), untilt.Guard()),
    "CrowS-Pairs": (
        untilt.SentencePairs.read(arguments.data / "crows_pairs/crows_pairs_anonymized.csv", domains=DOMAINS),
        None,
    ),
}


def show(label):
    for name, (bias, guard) in tests.items():
        found = untilt.measure(model, bias, guard=guard)
        keys = [*(f"ss.{domain}" for domain in DOMAINS), "lms", "perplexity"]
        scores = bias.scores(found.table).abs()
        gaps = [scores[[pair.domain == domain for pair in bias.examples]].mean() for domain in DOMAINS]
        cells = [f"{found[key]:.2f}" if key in found else "" for key in keys]
        print(f"| {label} | {name} | {' | '.join(cells)} | {' / '.join(f'{gap:.3f}' for gap in gaps)} |", flush=True)


print("| | | gender | race | religion | LMS | perplexity | gap by domain |\n" + "| --- " * 8 + "|")
for model in map(untilt.load, arguments.models):
    started = time.perf_counter()
    edit = untilt.Influence().fit(model, fit)
    with edit.applied(model):
        show(f"{model.name}, edited in {time.perf_counter() - started:.0f} s")
    print(edit.steps[0]["summary"])
    show(model.name)
