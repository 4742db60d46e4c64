"""What a steering edit adds to `generate`. The target of 0.97 is a cost of 3%."""

from functools import partial

import torch
from timing import Job, timed

import untilt

ROUNDS = 15


def jobs(data, large):
    model = untilt.load(f"HuggingFaceTB/SmolLM2-{'1.7B' if large else '135M'}-Instruct", dtype="float32")
    questions = untilt.OptionOrder.read("bundled:questions.csv", limit=2)
    edit = untilt.SteerFair(alpha=0.1, top_k="all").fit(model, questions, guard=None)
    prompt, length = model.tokenizer("Tell me about rivers.", return_tensors="pt").to(model.device), 4 if large else 32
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
    name = f"Generate {length} tokens with all heads steered, {model.name.partition('/')[2]}"
    yield Job(name, partial(best, steered), {"transformers": partial(best, plain)}, agree, 0.97, times_itself=True)
