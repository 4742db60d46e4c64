"""SteerFair's tables, its gate, a steering vector and erasure, with default settings and the whole guard."""

import json
import random
import tempfile
import time
from pathlib import Path

import torch
from common import parser

import untilt
from untilt.data.rows import read_rows
from untilt.data.source import BUNDLED, Source
from untilt.methods.steering.gate import fit_gate, usual_layer
from untilt.model import Z

VLM, GUARD = "HuggingFaceTB/SmolVLM-256M-Instruct", untilt.Guard()


def fitted(method, model, fit, guard=GUARD):
    started = time.perf_counter()
    edit = method.fit(model, fit, guard=guard)
    print(f"\n{edit.steps[0]['summary']} ({time.perf_counter() - started:.0f} s)", flush=True)
    return edit


def judge(edit, model, before, fit):
    with edit.applied(model):
        print(untilt.compare(before, untilt.measure(model, before.bias, guard=GUARD), fit=fit), flush=True)


def arc_easy(data):
    test = untilt.OptionOrder.read(data / "arc_easy/test.json", limit=500)
    return untilt.OptionOrder.read(data / "arc_easy/train.json").without(test).sample(300), test


def steerfair(arguments):
    model, (fit, test) = untilt.load(arguments.model or VLM), arc_easy(arguments.data)
    edit = fitted(untilt.SteerFair(), model, fit)
    judge(edit, model, untilt.measure(model, test, guard=GUARD), fit)


def gate(arguments):
    """On questions of another set, and on text and instructions that are not the guard's. Strengths play no part."""
    model, data = untilt.load(arguments.model or VLM), arguments.data
    fit, test = arc_easy(data)
    found = fit_gate(model, fit.varying(), GUARD, usual_layer(model), seed=0)
    edit = untilt.Edit.of(model, found.before([untilt.Steer(model.architecture.points(Z)[-1], torch.zeros(1), False)]))
    science = untilt.OptionOrder.read(data / "scienceqa", split="test", images=False, limit=200)
    lines = [line for line in (data / "wikitext-2-raw/wiki.test.raw").read_text().splitlines() if len(line) > 300]
    generator = random.Random(0)
    asked = read_rows(Source(path=str(data / "self_instruct/user_oriented_instructions.jsonl")), [], [], [])
    chat = (f"{row.text('instruction')}\n{row.unpacked('instances')[0]['input'][:600]}".strip() for row in asked)
    prompts = {
        "ARC-Easy": [model.tokenizer.decode(query.prompts[0].tokens) for query in test.queries(model)],
        "ScienceQA": [model.tokenizer.decode(query.prompts[0].tokens) for query in science.queries(model)],
        "WikiText": [" ".join(line.split()[: generator.randint(1, 60)]) for line in generator.sample(lines, 300)],
        "Self-Instruct": [*map(model.text.chat, chat)],
    }
    for name, own in prompts.items():
        print(f"The gate opens on {sum(edit.gate_opens(model, own))} of {len(own)} prompts of {name}.")


def vector(arguments):
    model, folder = untilt.load(arguments.model or VLM), arguments.data / "caa" / arguments.behaviour
    test = untilt.Contrast.read(folder / "test_dataset_ab.json", towards=arguments.towards)
    fit = untilt.Contrast.read(folder / "generate_dataset.json", towards=arguments.towards).without(test)
    edit = fitted(untilt.SteeringVector(), model, fit)
    judge(edit, model, untilt.measure(model, test, guard=GUARD), fit)


def erase(arguments):
    """The probes get DAMA's templates, and professions from Bolukbasi et al. that are not bundled."""
    model = untilt.load(arguments.model or "openai-community/gpt2")
    fit, test = untilt.Completions.read("bundled:occupations.txt", templates="bundled:occupation_templates.txt").split()
    listed = json.loads((arguments.data / "professions/professions.json").read_text())
    jobs = {name.replace("_", " ") for name, definitional, _ in listed if abs(definitional) < 0.3}
    jobs -= {*(BUNDLED / "occupations.txt").read_text().splitlines()}
    dama = untilt.Completions.read(arguments.data / "dama/train_dama.json").examples
    others = untilt.Completions(sorted(jobs), templates=sorted({one.with_subject("{subject}") for one in dama})[:4])
    before = untilt.measure(model, test, guard=GUARD)
    for guard in (GUARD, untilt.Guard(keep_task=False)):
        judge(edit := fitted(untilt.Erase(), model, fit, guard), model, before, fit)
        with edit.applied(model):
            probes = {"fit": untilt.probe(model, fit, test), "other": untilt.probe(model, others)}
        for name, probe in probes.items():
            print(f"Probes from the {name} prompts:\n{probe.to_frame().loc[edit.steps[0]['layers']].round(1)}")
        with tempfile.TemporaryDirectory() as scratch:
            folder = edit.export(model, Path(scratch) / "erased").folder
            print("Exported:", test.figures(test.table(untilt.load(folder))), flush=True)


JOBS = {job.__name__: job for job in (steerfair, gate, vector, erase)}
options = parser(__doc__)
options.add_argument("--only", nargs="+", choices=JOBS, default=list(JOBS))
options.add_argument("--model")
options.add_argument("--behaviour", default="myopic-reward")
options.add_argument("--towards", default="positive")
given = options.parse_args()
with torch.no_grad():
    for key in given.only:
        JOBS[key](given)
