"""`rome` and `memit` with default settings on CounterFact, as Markdown."""

import time
from contextlib import ExitStack

from common import PERPLEXITY_ONLY, parser
from development_facts import development_facts

import untilt

options = parser(__doc__)
options.add_argument("--model", default="openai-community/gpt2-medium")
options.add_argument("--only", nargs="+", default=["rome", "memit", "sequence"], choices=["rome", "memit", "sequence"])
options.add_argument("--development", type=int, metavar="COUNT", help="use so many made-up records instead")
arguments = options.parse_args()
model, guard = untilt.load(arguments.model), untilt.Guard()
if arguments.development:
    facts = development_facts(arguments.data, arguments.development)
else:
    facts = untilt.Facts.read(arguments.data / "counterfact/counterfact_500.json")
first = facts.select(range(min(100, len(facts))))
needed = facts if "memit" in arguments.only else first if "rome" in arguments.only else facts.sample(2)
unedited = untilt.measure(model, needed, guard=guard)


def row(name, found, seconds=0):
    chance = (-found.bias.edit_loss(found.table, None, None)).exp().mean()
    rise = f"{found['perplexity'] / unedited['perplexity'] - 1:+.1%}"
    cells = [f"{found[key]:.1f}" for key in ("efficacy", "paraphrase", "neighborhood")]
    print(f"| {name} | {len(found.bias)} | {' | '.join(cells)} | {chance:.2f} | {rise} | {seconds:.0f} |", flush=True)


print("| | records | efficacy | paraphrase | neighborhood | P(target) | perplexity | seconds |\n" + "| --- " * 8 + "|")
if len(unedited.bias) == len(facts):
    row("unedited", unedited)
if "rome" in arguments.only:
    some, started = first, time.perf_counter()
    edits = untilt.Rome().fit_each(model, some)
    seconds, found = time.perf_counter() - started, untilt.measure_each(model, some, edits, guard=guard)
    row(f"rome, layer {edits[0].steps[0]['layers'][0]}", found, seconds)
    print(f"Unedited: {some.figures(unedited.table[: len(some)])}. Worst rise: {found.details['worst_increase']:.1%}.")
for name, batches in (("memit", 1), ("sequence", 10)):
    if name in arguments.only:
        with ExitStack() as applied:
            started = time.perf_counter()
            for batch in range(batches):
                edit = untilt.Memit().fit(model, facts.select(range(batch, len(facts), batches)), guard=PERPLEXITY_ONLY)
                applied.enter_context(edit.applied(model))
                print(edit.steps[0]["summary"], flush=True)
            seconds = time.perf_counter() - started
            row(f"memit, {batches} batches", untilt.measure(model, facts, guard=guard), seconds)
