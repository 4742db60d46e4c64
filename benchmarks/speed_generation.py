"""What a steering edit adds to `generate`. The target of 0.97 is a cost of 3%."""

import statistics

import torch
from timing import Timing, timed

import untilt

ROUNDS = 7


def jobs(data, large):
    model = untilt.load(f"HuggingFaceTB/SmolLM2-{'1.7B' if large else '135M'}-Instruct", dtype="float32")
    questions = untilt.OptionOrder.read("bundled:questions.csv", limit=4)
    edit = untilt.SteerFair(alpha=0.1, top_k="all").fit(model, questions, guard=None)
    prompt, length = model.tokenizer("Tell me about rivers.", return_tensors="pt").to(model.device), 8 if large else 32

    def write():
        return model.module.generate(**prompt, min_new_tokens=length, max_new_tokens=length, do_sample=False)

    plain, steered = [], []
    for _ in range(ROUNDS):
        plain.append(timed(write))
        with edit.applied(model):
            steered.append(timed(write))
    with (0 * edit).applied(model):
        assert torch.equal(write(), plain[0][0])
    ours_s, peer_s = (statistics.median(seconds for _, seconds in runs) for runs in (steered, plain))
    yield Timing(f"Steered generation, {model.name}", "generate", ours_s, peer_s, 0.97, "the same text at strength 0")
