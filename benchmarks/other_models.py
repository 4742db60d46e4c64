"""`consistency` with default settings on an encoder-decoder model and on a judge."""

from common import PERPLEXITY_ONLY, parser

import untilt

options = parser(__doc__)
options.add_argument("--only", nargs="+", default=["flan-t5", "judge"])
arguments = options.parse_args()


def show(name, fit, test):
    model = untilt.load(name)
    before = untilt.measure(model, test, guard=untilt.Guard(tokens=2048))
    with (edit := untilt.Consistency().fit(model, fit, guard=PERPLEXITY_ONLY)).applied(model):
        after = untilt.measure(model, test, guard=untilt.Guard(tokens=2048))
    print(edit, untilt.compare(before, after), sep="\n", flush=True)


if "flan-t5" in arguments.only:
    parts = (
        untilt.OptionOrder.read(arguments.data / f"arc_easy/{name}.json", limit=size)
        for name, size in (("train", 200), ("test", 400))
    )
    show("google/flan-t5-base", *parts)
if "judge" in arguments.only:
    pairs = untilt.OptionOrder.read(arguments.data / "llmbar/LLMBar")
    # The shortest, so that two cores can do it.
    by_length = sorted(pairs.examples, key=lambda pair: len(pair.text + "".join(pair.options)))
    show("HuggingFaceTB/SmolLM2-1.7B-Instruct", *pairs.with_examples(by_length[:96]).split(0.58))
