"""`consistency` with default settings on ARC-Easy, and its export in plain transformers."""

import json
import tempfile
from pathlib import Path

from common import in_plain_transformers, parser

import untilt
from untilt.biases.option_order.orders import cyclic_orders

options = parser(__doc__)
options.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
options.add_argument("--out", type=Path, help="keep the run folder here")
arguments = options.parse_args()

with tempfile.TemporaryDirectory() as scratch:
    unlabelled, exported = Path(scratch, "train.json"), Path(scratch, "exported")
    train = json.loads((arguments.data / "arc_easy/train.json").read_text(encoding="utf-8"))
    unlabelled.write_text(json.dumps([{"question": row["question"], "choices": row["choices"]} for row in train]))
    bias = {
        "kind": "option_order",
        "fit": {"path": str(unlabelled), "limit": 1000},
        "test": arguments.data / "arc_easy/test.json",
    }
    run = untilt.apply_recipe({"model": arguments.model, "bias": bias, "edits": ["consistency"]}, arguments.out)
    print(run, f"{run.report['seconds']:.0f} s", sep="\n")

    model, questions = run.load_model(), untilt.OptionOrder.read(bias["test"], limit=100)
    run.export(exported, model)
    with run.edit.applied(model):
        ours = ["ABCDE"[pick] for pick in questions.table(model)[:, 0].argmax(-1)]
    prompts = [
        questions.format(model, question).prompt(question, cyclic_orders(question)[0]).rstrip()
        for question in questions.examples
    ]
    before, after = (
        in_plain_transformers(arguments.model, arguments.data),
        in_plain_transformers(exported, arguments.data, prompts),
    )
    same = sum(one == other for one, other in zip(ours, after["answers"], strict=True))
    print(f"The export gives the same answer to {same} of {len(ours)} questions.")
    print(f"WikiText-2 perplexity: {before['perplexity']:.3f} to {after['perplexity']:.3f}")
