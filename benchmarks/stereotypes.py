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
    "StereoSet": untilt.SentencePairs.read(arguments.data / "stereoset/test.json.gz"),
    "CrowS-Pairs": untilt.SentencePairs.read(
        arguments.data / "crows_pairs/crows_pairs_anonymized.csv", domains=DOMAINS
    ),
}


def show(label, found):
    keys = [*(f"ss.{domain}" for domain in DOMAINS), "ss", "lms", "gap"]
    cells = [f"{found[key]:.{3 if key == 'gap' else 2}f}" if key in found else "" for key in keys]
    print(f"| {label} | {' | '.join(cells)} |", flush=True)


def measured():
    wikitext = untilt.Guard(text=arguments.data / "wikitext-2-raw/wiki.test.raw")
    found = {name: untilt.measure(model, bias) for name, bias in {"dev, fitted": fit, **tests}.items()}
    return found, untilt.measure(model, fit.sample(2), guard=wikitext)["perplexity"]


print("| | gender | race | religion | all | LMS | gap |\n" + "| --- " * 7 + "|")
for model in map(untilt.load, arguments.models):
    started = time.perf_counter()
    edit = untilt.Influence().fit(model, fit)
    print(f"{edit.steps[0]['summary']} ({time.perf_counter() - started:.0f} s)", flush=True)
    with edit.applied(model):
        after, perplexity = measured()
    before, unedited = measured()
    for name in before:
        show(f"{model.name}, {name}", before[name])
        show("edited", after[name])
    print(untilt.compare(before["StereoSet"], after["StereoSet"], fit=fit))
    print(f"Perplexity on WikiText-2 test: {perplexity / unedited - 1:+.1%}", flush=True)
