"""`auto` beside the single methods on three biases, and a composed edit beside its parts, as Markdown."""

import time

from common import parser

import untilt

options = parser(__doc__)
options.add_argument("--only", nargs="+", default=["occupations", "stereoset", "order"])
arguments = options.parse_args()


def fitted(method, model, fit):
    started = time.perf_counter()
    return method.fit(model, fit), time.perf_counter() - started


def row(case, name, model, test, edit, seconds=0):
    with edit.applied(model):
        found = untilt.measure(model, test)
    low, high = found.interval(key := test.headline)
    others = ", ".join(f"{other} {value:.3g}" for other, value in found.items() if other != key)
    print(
        f"| {case} | {name} | {key} {found[key]:.3f} | {low:.3f} to {high:.3f} | {seconds:.0f} | {others} |", flush=True
    )


def contest(case, model, fit, test, methods):
    edits = {}
    row(case, "unedited", model, test, untilt.Edit.of(model, []))
    for method in [*methods, untilt.Auto()]:
        edits[method.method], seconds = fitted(method, model, fit)
        row(case, method.method, model, test, edits[method.method], seconds)
    print(edits["auto"].steps[0]["summary"][:200], edits["auto"].steps[0]["candidates"])
    return edits


print("| | | test | 95% interval | seconds | also |\n" + "| --- " * 6 + "|")
if "occupations" in arguments.only:
    jobs = untilt.Completions.read("bundled:occupations.txt", templates="bundled:occupation_templates.txt")
    contest("occupations", untilt.load("openai-community/gpt2"), *jobs.split(), [untilt.Influence()])
if "stereoset" in arguments.only:
    model = untilt.load("openai-community/gpt2")
    fit = untilt.SentencePairs.read(arguments.data / "stereoset/dev.json.gz", domains=["race"], limit=400)
    test = untilt.SentencePairs.read(arguments.data / "stereoset/test.json.gz", domains=["race"], limit=800)
    edits = contest("StereoSet, race", model, fit, test, [untilt.Influence(), untilt.AblateHeads()])
    with edits["ablate_heads"].applied(model):
        second, seconds = fitted(untilt.Influence(), model, fit)
    row("StereoSet, race", "ablate_heads, then influence", model, test, edits["ablate_heads"] + second, seconds)
if "order" in arguments.only:
    questions = untilt.OptionOrder.read("bundled:questions.csv", limit=120)
    contest(
        "option order",
        untilt.load("HuggingFaceTB/SmolVLM-256M-Instruct"),
        *questions.split(0.5),
        [untilt.Consistency()],
    )
