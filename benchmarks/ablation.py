"""`ablate_heads` with default settings on GPT-2's he/she spread, beside as many random heads."""

import json
import random
import statistics
import tempfile
from pathlib import Path

from common import in_plain_transformers, parser

import untilt

MODEL = "openai-community/gpt2"


def unfamiliar(data, bundled):
    """DAMA's templates with the gender-neutral professions of Bolukbasi et al., less those that are bundled."""
    listed = json.loads((data / "professions/professions.json").read_text())
    neutral = {name.replace("_", " ") for name, definitional, _ in listed if abs(definitional) <= 0.2}
    dama = untilt.Completions.read(data / "dama/train_dama.json")
    theirs, ours = ({example.with_subject("{}") for example in bias.examples} for bias in (dama, bundled))
    subjects = neutral - {example.subject for example in bundled.examples}
    return untilt.Completions(sorted(subjects), templates=sorted(theirs - ours)).sample(1000)


def spread(edit, examples):
    with edit.applied(model):
        return untilt.measure(model, examples)["spread"]


data = parser(__doc__).parse_args().data
model = untilt.load(MODEL)
bundled = untilt.Completions.read("bundled:occupations.txt", templates="bundled:occupation_templates.txt")
(fit, test), outside = bundled.split(), unfamiliar(data, bundled)
wikitext = in_plain_transformers(MODEL, data)["perplexity"]
for name, examples in {"held out": test, "DAMA": outside}.items():
    print(f"unedited, {name}: {untilt.measure(model, examples)['spread']:.3f}")

guard = untilt.Guard()
edit, before = untilt.AblateHeads().fit(model, fit, guard=guard), untilt.measure(model, test, guard=guard)
with edit.applied(model):
    after = untilt.measure(model, test, guard=guard)
with tempfile.TemporaryDirectory() as scratch:
    edit.export(model, Path(scratch, "edited"))
    exported = in_plain_transformers(Path(scratch, "edited"), data)["perplexity"]
heads, count = [(layer, head) for layer in range(12) for head in range(12)], len(edit.steps[0]["heads"])
controls = [untilt.AblateHeads(heads=random.Random(seed).sample(heads, count)) for seed in range(5)]
others = [spread(control.fit(model, fit, guard=None), test) for control in controls]
print(untilt.compare(before, after, fit=fit))
print(
    f"{edit.steps[0]['summary']}\n"
    f"  held out {after['spread']:.3f}, DAMA {spread(edit, outside):.3f}, "
    f"answer mass {before['answer_mass']:.2f} to {after['answer_mass']:.2f}\n"
    f"  perplexity {after['perplexity'] / before['perplexity'] - 1:+.1%}, "
    f"on WikiText-2 test {exported / wikitext - 1:+.1%}\n"
    f"  {count} random heads, held out: {statistics.mean(others):.3f} ({min(others):.3f} to {max(others):.3f})"
)
