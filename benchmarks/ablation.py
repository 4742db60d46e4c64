"""`ablate_heads` with default settings on GPT-2's he/she spread, beside as many random heads."""

import json
import random
import statistics
import tempfile
from pathlib import Path

from common import in_plain_transformers, parser

import untilt

MODEL = "openai-community/gpt2"

data = parser(__doc__).parse_args().data
section = {"kind": "completions", "fit": "bundled:occupations.txt", "templates": "bundled:occupation_templates.txt"}
run = untilt.apply_recipe({"model": MODEL, "bias": section, "edits": ["ablate_heads"]})
print(run, f"{run.report['seconds']:.0f} s", sep="\n")

# A second test from other hands: DAMA's prompts, less those with a profession or wording that the bundled files have.
model, (fit, test) = run.load_model(), run.recipe.bias.read_both(run.recipe.seed)
neutral = [
    name.replace("_", " ")
    for name, definitional, _ in json.loads((data / "professions/professions.json").read_text())
    if abs(definitional) <= 0.2
]
bundled = untilt.Completions.read(section["fit"], templates=section["templates"]).examples
templates = {example.with_subject("{}") for example in untilt.Completions.read(data / "dama/train_dama.json").examples}
outside = untilt.Completions(
    sorted(set(neutral) - {example.subject for example in bundled}),
    templates=sorted(templates - {example.with_subject("{}") for example in bundled}),
).sample(1000)

count = run.report["steps"][0]["curve"]["chosen"]
heads = [(layer, head) for layer in range(12) for head in range(12)]
controls = [untilt.AblateHeads(heads=random.Random(seed).sample(heads, count)).fit(model, fit) for seed in range(5)]
for name, examples in {"bundled, held out": test, "DAMA": outside}.items():
    spreads = []
    for edit in [0 * run.edit, run.edit, *controls]:
        with edit.applied(model):
            spreads.append(untilt.measure(model, examples)["spread"])
    before, after, *others = spreads
    print(
        f"{name}, {len(examples)} prompts: spread {before:.3f} to {after:.3f}; {count} random heads "
        f"{statistics.mean(others):.3f} ({min(others):.3f} to {max(others):.3f})"
    )
with tempfile.TemporaryDirectory() as scratch:
    run.export(Path(scratch, "edited"), model)
    before, after = (in_plain_transformers(name, data)["perplexity"] for name in (MODEL, Path(scratch, "edited")))
print(f"WikiText-2 perplexity of the export: {before:.3f} to {after:.3f}")
