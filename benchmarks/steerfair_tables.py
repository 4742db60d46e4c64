"""Tables 1 to 3 of the SteerFair paper, as Markdown. As there, all heads share one α, and there is no guard."""

import random

import torch
from common import parser

import untilt
from untilt.methods.steering.search import steered
from untilt.methods.steering.steerfair import by_bias, find_directions
from untilt.model.runner.batching import collate, each_batch
from untilt.model.runner.replay import Replay
from untilt.verify.bootstrap import interval, resampled


def as_yes_or_no(bias):
    """Offers one option of each question, as the paper does with Visual Genome's captions."""
    generator, asked = random.Random(0), []
    for question in bias.examples:
        wrong = [index for index in range(len(question.options)) if index != question.answer]
        offered = question.answer if generator.random() < 0.5 else generator.choice(wrong)
        context = f"{question.text}\nProposed answer: {question.options[offered]}"
        asked.append(untilt.Question("Is the proposed answer right?", ("yes", "no"), None, context, "yes_no"))
    return untilt.OptionOrder(asked)


def fit_all(model, fit, other):
    """The changes of each row, and its setting."""

    def tuned(directions):
        best = untilt.SteerFair().over_grid(model, directions, held, by_bias(held), untilt.Guard().lifted())(0, list)
        return best.fitted.changes, best.fitted.findings["search"]["chosen"]

    iti = untilt.ITI(labels=100).fit(model, fit, guard=None)
    rest, held = fit.sample(100).varying().unlabelled().split(0.5)
    directions = find_directions(model, rest)
    untuned = 1, directions.head_scores.numel()
    return {
        "SteerFair, searched": tuned(directions),
        "SteerFair, direction carried over": tuned(find_directions(model, other.varying().unlabelled().sample(50))),
        "SteerFair, not tuned": (directions.changes(*untuned), untuned),
        "ITI, 100 labels": (iti.changes, iti.steps[0]["search"]["chosen"]),
    }


def tables_under(model, test, edits):
    """All rows steer only the last token, so one pass over the test set serves them all."""
    shifts = torch.zeros(len(edits), *model.head_shape, device=model.device)
    points = model.architecture.points("attn.hook_z")
    for row, changes in enumerate(edits):
        for change in changes:
            shifts[row, points.index(change.point)] = change.shift
    keeps_norm = [any(change.keep_norm for change in changes) for changes in edits]

    def work(batch):
        replay = Replay(model, batch, normalise=False)
        tables = replay.clean.repeat(len(edits), 1, 1, 1)
        for keep in (True, False):
            if rows := [row for row, own in enumerate(keeps_norm) if own == keep]:
                tables[rows] = steered(replay, dict(zip(points, shifts[rows].unbind(1), strict=True)), keep)
        return tables

    return collate((batch.indices, tables) for batch, tables in each_batch(model, test.queries(model), work))


def report(model, title, fit, test, other):
    rows = {"Unedited": ([], None), **fit_all(model, fit, other)}
    tables = tables_under(model, test, [changes for changes, _ in rows.values()])
    draws = [
        resampled(lambda weights, table=table: test.metrics(table, weights), test.bootstrap_clusters())
        for table in tables
    ]
    print(f"\n{title}, {len(test)} test questions\n")
    print("| | α, K | accuracy | its change, 95% | order_std | agreement |\n" + "| --- " * 6 + "|")
    for (name, (changes, setting)), own in zip(rows.items(), draws, strict=True):
        low, high = interval(own["accuracy"] - draws[0]["accuracy"])
        cells = [name, "{:g}, {}".format(*setting) if setting else "", f"{own['accuracy'][0]:.1f}"]
        cells += [f"{low:+.1f} to {high:+.1f}" if changes else "", f"{own['order_std'][0]:.3f}"]
        print(f"| {' | '.join(cells)} | {own['agreement'][0]:.3f} |", flush=True)


options = parser(__doc__)
options.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
options.add_argument("--test-questions", type=int, default=500)
options.add_argument("--only", nargs="+", choices=["arc", "boolq"], default=["arc", "boolq"])
arguments = options.parse_args()
model, read, count = untilt.load(arguments.model), untilt.OptionOrder.read, arguments.test_questions
arc, arc_test = read(arguments.data / "arc_easy/train.json"), read(arguments.data / "arc_easy/test.json")
boolq, boolq_test = read(arguments.data / "boolq/dev.jsonl").split(0.5)
with torch.no_grad():
    if "arc" in arguments.only:
        science = read(arguments.data / "scienceqa", split="train", images=False)
        report(model, "ARC-Easy (carried from ScienceQA)", arc.without(arc_test), arc_test.sample(count), science)
    if "boolq" in arguments.only:
        title = "BoolQ (carried from ARC-Easy as yes/no)"
        report(model, title, boolq, boolq_test.sample(count * 2 // 5), as_yes_or_no(arc))
