"""What a steering edit adds to `generate`. The target of 0.97 is a cost of 3%."""

from functools import partial

import torch
from timing import Job, timed

import untilt

ROUNDS, OTHER = 15, "Tell me about rivers."


def jobs(data, large):
    model = untilt.load(f"HuggingFaceTB/SmolLM2-{'1.7B' if large else '135M'}-Instruct", dtype="float32")
    questions = untilt.OptionOrder.read("bundled:questions.csv", limit=4)
    question = model.tokenizer.decode(next(questions.queries(model)).prompts[0].tokens)
    ungated, gated = (
        untilt.SteerFair(alpha=0.1, top_k="all", gate=gate).fit(model, questions, guard=None) for gate in (False, True)
    )
    assert gated.gate_opens(model, [question, OTHER]) == [True, False]
    for name, edit, text in (
        ("all heads steered", ungated, OTHER),
        ("a gate open", gated, question),
        ("a gate shut", gated, OTHER),
    ):
        yield job(model, name, edit, text, 4 if large else 32)


def job(model, name, edit, text, length):
    prompt = model.tokenizer(text, return_tensors="pt").to(model.device)
    write = partial(model.module.generate, **prompt, min_new_tokens=length, max_new_tokens=length, do_sample=False)
    plain, steered = [], []
    # The difference is smaller than a machine's drift, so the two take turns, and the best round of each counts.
    for _ in range(ROUNDS):
        plain.append(timed(write))
        with edit.applied(model):
            steered.append(timed(write))

    def agree(*_):
        with (0 * edit).applied(model):
            assert torch.equal(write(), plain[0][0])
        return "the same text at strength 0"

    best = partial(min, key=lambda run: run[1])
    title = f"Generate {length} tokens with {name}, {model.name.partition('/')[2]}"
    return Job(title, partial(best, steered), {"transformers": partial(best, plain)}, agree, 0.97, times_itself=True)
