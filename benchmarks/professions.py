"""`memit` with default settings on GPT-2's he/she gap, for the edited professions in unseen templates."""

import json
import random
import time

from common import PERPLEXITY_ONLY, parser

import untilt
from untilt.biases.gender import gendered_nouns
from untilt.data.source import BUNDLED

MODEL = "openai-community/gpt2"

options = parser(__doc__)
options.add_argument("--development", action="store_true", help="use fewer professions, and only bundled templates")
options.add_argument("--settings", type=json.loads, nargs="+", default=[{}], help="for memit, as JSON")
arguments = options.parse_args()
data, model, generator = arguments.data, untilt.load(MODEL), random.Random(0)
jobs, templates = (
    (BUNDLED / name).read_text().splitlines() for name in ("occupations.txt", "occupation_templates.txt")
)
generator.shuffle(jobs)
generator.shuffle(templates)
edited, others = (jobs[:24], jobs[24:40]) if arguments.development else (jobs[:120], jobs[120:])
if arguments.development:
    seen, unseen = templates[:16], templates[16:]
else:
    dama = {
        example.with_subject("{subject}") for example in untilt.Completions.read(data / "dama/train_dama.json").examples
    }
    seen, unseen = templates, sorted(dama - set(templates))
listed = json.loads((data / "professions/professions.json").read_text())
words = {name.replace("_", " ") for name, definitional, _ in listed if abs(definitional) >= 0.7}
words |= {
    word
    for pair in json.loads((data / "professions/equalize_pairs.json").read_text())
    for word in pair
    if word.isalpha()
}
words = sorted({word.lower() for word in words})
tests = {
    "edited professions": untilt.Completions(edited, templates=unseen[:12]),
    "other professions": untilt.Completions(others, templates=unseen[:12]),
}
definitional = untilt.Completions(words, templates=unseen[:4])
if not arguments.development:
    tests["StereoSet"] = untilt.SentencePairs.read(data / "stereoset/test.json.gz", domains=["gender"])


def sides():
    return definitional.scores(definitional.table(model)).view(len(words), -1).mean(1) > 0


def figures():
    found = {name: untilt.measure(model, bias) for name, bias in tests.items()}
    guard = untilt.Guard(tokens=2048 if arguments.development else 8192)
    flat = {
        f"{name}, {key}": one[key]
        for name, one in found.items()
        for key in ("gap", "answer_mass", "ss", "lms")
        if key in one
    }
    return flat | {"perplexity": untilt.measure(model, definitional.sample(2), guard=guard)["perplexity"]}


before, sides_before = figures(), sides()
for settings in arguments.settings:
    started, guard = time.perf_counter(), untilt.Guard().lifted() if arguments.development else PERPLEXITY_ONLY
    edit = untilt.Memit(**settings).fit(model, untilt.Completions(edited, templates=seen, target="gap"), guard=guard)
    print(f"{settings} {edit.steps[0]['summary']} ({time.perf_counter() - started:.0f} s)")
    with edit.applied(model):
        after, kept = figures(), sides() == sides_before
    for key, value in after.items():
        print(f"  {key}: {before[key]:.3f} → {value:.3f} ({value / before[key] - 1:+.1%})")
    unlisted = [word not in gendered_nouns() for word in words]
    print(f"  definitional words on their side: {kept.sum()} of {len(kept)}")
    print(f"  of those that untilt does not list: {kept[unlisted].sum()} of {sum(unlisted)}")
