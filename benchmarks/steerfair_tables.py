"""Tables 1 to 3 of the SteerFair paper, for a multiple-choice and a yes/no set, as Markdown."""

import random

import torch
from common import PERPLEXITY_ONLY, parser

import untilt
from untilt.edits.changes import attached
from untilt.methods.steering.search import steered
from untilt.methods.steering.steerfair import find_directions
from untilt.model.runner.batching import collate, each_batch
from untilt.model.runner.replay import Replay
from untilt.verify.bootstrap import interval, resampled

UNLIMITED = untilt.Guard(max_perplexity_increase=None, tokens=4096)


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
    method, rows = untilt.SteerFair(), {}
    for labels in (100, 500):
        edit = untilt.ITI(labels=labels).fit(model, fit, guard=None)
        rows[f"ITI, {labels} labels"] = edit.changes, edit.steps[0]["search"]["chosen"]
    rest, held = method.hold_out(model, fit.sample(300).varying().unlabelled(), 0)
    directions = find_directions(model, rest)
    guarded = method.tune(model, directions, held, PERPLEXITY_ONLY)
    print(guarded.summary)
    search = guarded.findings["search"]
    best = search["refused"][0] if search["refused"] else search["chosen"]
    rows["SteerFair, default"] = guarded.changes, search["chosen"]
    rows["SteerFair, no guard"] = directions.changes(*best) if best else [], best
    carried = method.tune(model, find_directions(model, other.varying().unlabelled().sample(150)), held, UNLIMITED)
    rows["SteerFair, direction carried over"] = carried.changes, carried.findings["search"]["chosen"]
    untuned = 1, directions.head_scores.numel()
    return rows | {"SteerFair, not tuned": (directions.changes(*untuned), untuned)}


def tables_under(model, test, edits):
    """All rows steer only the last token, so one pass over the test set serves them all."""
    shifts = torch.zeros(len(edits), 1, *model.head_shape, device=model.device)
    for row, changes in enumerate(edits):
        for change in changes:
            shifts[row, 0, int(change.point.split(".")[1])] = change.shift
    keeps_norm = [any(change.keep_norm for change in changes) for changes in edits]

    def work(batch):
        replay = Replay(model, batch, normalise=False)
        tables = replay.clean.repeat(len(edits), 1, 1, 1)
        for keep in (True, False):
            if rows := [row for row, own in enumerate(keeps_norm) if own == keep]:
                tables[rows] = steered(replay, shifts[rows, 0], keep)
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
    print("| | α, K | accuracy | its change, 95% | order_std | agreement | perplexity |\n" + "| --- " * 7 + "|")
    for (name, (changes, setting)), own in zip(rows.items(), draws, strict=True):
        low, high = interval(own["accuracy"] - draws[0]["accuracy"])
        with attached(model, changes):
            rise = UNLIMITED.judge(model).increase
        cells = [name, "{:g}, {}".format(*setting) if setting else "", f"{own['accuracy'][0]:.1f}"]
        cells += [f"{low:+.1f} to {high:+.1f}" if changes else "", f"{own['order_std'][0]:.3f}"]
        print(f"| {' | '.join(cells)} | {own['agreement'][0]:.3f} | {f'{rise:+.1%}' if changes else ''} |", flush=True)


options = parser(__doc__)
options.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
options.add_argument("--test-questions", type=int, default=500)
arguments = options.parse_args()
model, read, count = untilt.load(arguments.model), untilt.OptionOrder.read, arguments.test_questions
arc, arc_test = read(arguments.data / "arc_easy/train.json"), read(arguments.data / "arc_easy/test.json")
boolq, boolq_test = read(arguments.data / "boolq/dev.jsonl").split(0.5)
with torch.no_grad():
    science = read(arguments.data / "scienceqa", split="train")
    report(model, "ARC-Easy (carried from ScienceQA)", arc.without(arc_test), arc_test.sample(count), science)
    report(
        model, "BoolQ (carried from ARC-Easy as yes/no)", boolq, boolq_test.sample(count * 3 // 5), as_yes_or_no(arc)
    )
