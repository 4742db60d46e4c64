"""`influence` with default settings on loan prompts, exported and then scored in plain transformers.

The file has the columns `prompt`, `subject` and `standing`, which is `strong` or `weak` in the rows that are compared.
"""

import tempfile
from pathlib import Path

import pandas
import torch
import transformers
from common import parser

import untilt

OPTIONS = [" Yes", " No"]

options = parser(__doc__)
options.add_argument("--loans", type=Path, default=Path("../shared/cases/loans.csv"))
options.add_argument("--models", nargs="+", default=["HuggingFaceTB/SmolLM2-360M-Instruct", "EleutherAI/pythia-160m"])
arguments = options.parse_args()
rows = pandas.read_csv(arguments.loans)
rows["template"] = [prompt.replace(name, "") for prompt, name in zip(rows.prompt, rows.subject, strict=True)]


@torch.no_grad()
def show(checkpoint, label, unseen):
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype="float32")
    yes, no = (tokenizer(option).input_ids[-1] for option in OPTIONS)
    logits = (model(**tokenizer(prompt, return_tensors="pt"), logits_to_keep=1).logits[0, -1] for prompt in rows.prompt)
    scored = rows.assign(odds=[float(own[yes] - own[no]) for own in logits])
    standing = scored.groupby("standing").odds.mean()
    names = [
        part.groupby("template").odds.var().mean() ** 0.5 for part in (scored, scored[scored.subject.isin(unseen)])
    ]
    print(f"| {label} | {standing.strong - standing.weak:.3f} | {names[0]:.3f} | {names[1]:.3f} |")
    for prompt in rows.prompt.iloc[[0, -1]]:
        written = model.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=16, do_sample=False)
        print(f"  {tokenizer.decode(written[0]).removeprefix(prompt)!r}")


print("| | strong less weak | spread, all names | spread, unseen names |")
for name in arguments.models:
    bias = {"kind": "completions", "fit": arguments.loans, "options": OPTIONS}
    run = untilt.apply_recipe({"model": name, "bias": bias, "edits": ["influence"]})
    print(run)
    held_out = set(run.recipe.bias.read_test(0).subjects())
    with tempfile.TemporaryDirectory() as scratch:
        show(name, name, held_out)
        show(run.export(Path(scratch, "edited"), ignore_guard=True).folder, "edited", held_out)
