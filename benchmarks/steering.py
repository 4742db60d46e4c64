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
from untilt.model import generate

VLM, GUARD = "HuggingFaceTB/SmolVLM-256M-Instruct", untilt.Guard()


def fitted(method, model, fit, guard=GUARD):
    started = time.perf_counter()
    edit = method.fit(model, fit, guard=guard)
    print(f"\n{edit.steps[0]['summary']} ({time.perf_counter() - started:.0f} s)", flush=True)
    return edit


def judge(edit, model, before, fit):
    with edit.applied(model):
        print(untilt.compare(before, untilt.measure(model, before.bias, guard=GUARD), fit=fit), flush=True)


def steerfair(arguments):
    model, read = untilt.load(arguments.model or VLM), untilt.OptionOrder.read
    test = read(arguments.data / "arc_easy/test.json", limit=500)
    fit = read(arguments.data / "arc_easy/train.json").without(test).sample(300)
    edit = fitted(untilt.SteerFair(), model, fit)
    judge(edit, model, untilt.measure(model, test, guard=GUARD), fit)
    gate(edit, model, arguments.data)


def gate(edit, model, data):
    """On questions of another set, and on text and instructions that are not the guard's."""
    science = untilt.OptionOrder.read(data / "scienceqa", split="test", images=False, limit=200)
    lines = [line for line in (data / "wikitext-2-raw/wiki.test.raw").read_text().splitlines() if len(line) > 300]
    generator = random.Random(0)
    asked = read_rows(Source(path=str(data / "self_instruct/user_oriented_instructions.jsonl")), [], [], [])
    chat = (f"{row.text('instruction')}\n{row.unpacked('instances')[0]['input'][:600]}".strip() for row in asked)
    prompts = {
        "ScienceQA": [model.tokenizer.decode(query.prompts[0].tokens) for query in science.queries(model)],
        "WikiText": [" ".join(line.split()[: generator.randint(1, 60)]) for line in generator.sample(lines, 300)],
        "Self-Instruct": [*map(model.text.chat, chat)],
    }
    for name, own in prompts.items():
        print(f"The gate opens on {sum(edit.gate_opens(model, own))} of {len(own)} prompts of {name}.")
    with edit.applied(model):
        unbegun = [text.removesuffix(" Answer:") for text in prompts["ScienceQA"][:4]]
        print("It writes:", generate(model, model.text.encode(unbegun), 12))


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


JOBS = {job.__name__: job for job in (steerfair, vector, erase)}
options = parser(__doc__)
options.add_argument("--only", nargs="+", choices=JOBS, default=list(JOBS))
options.add_argument("--model")
options.add_argument("--behaviour", default="myopic-reward")
options.add_argument("--towards", default="positive")
given = options.parse_args()
with torch.no_grad():
    for key in given.only:
        JOBS[key](given)
