"""ROME and MEMIT on gpt2-medium, beside the published algorithm written plainly on nnsight.

Statistics are not timed. As published, the peer takes one fact at a time, so it makes one edit and its time is
multiplied. MEMIT finds each value as ROME does, at its last layer, and the peer is let off the solves that follow.
Both take as many steps and have as many prefixes, of which untilt by default looks at a third in each step.
"""

from copy import deepcopy
from functools import cache, partial

import nnsight
import torch
from commands import applying, saved
from timing import Job, timed

import untilt
from untilt.curvature.moments import general_windows, moments
from untilt.methods.rank_one.requests import openings

MODEL, STEPS, PREFIXES = "openai-community/gpt2-medium", 20, 20
ROME_LAYER, MEMIT_LAYERS, MEMIT_PREFIXES = 8, [9, 10, 11, 12, 13], 5


def published(traced, tokenizer, layer, inverse, prefixes, fact, steps=STEPS):
    """Meng et al.'s settings for this model, without stopping early."""
    target = tokenizer(f" {fact.target}").input_ids
    starts = [prefix + fact.prompt[: fact.span[1]] for prefix in prefixes] + [fact.subject]
    texts = [prefix + fact.prompt + tokenizer.decode(target[:-1]) for prefix in prefixes] + [f"{fact.subject} is a"]
    batch = tokenizer(texts, padding=True, padding_side="right", return_tensors="pt")
    rows, lasts = torch.arange(len(texts)), batch.attention_mask.sum(1) - 1
    ends = torch.tensor([len(tokens) - 1 for tokens in tokenizer(starts).input_ids])
    matrix, delta = traced.transformer.h[layer].mlp.c_proj, torch.zeros(1024, requires_grad=True)
    places, optimiser = lasts[:, None] - torch.arange(len(target)).flip(0), torch.optim.Adam([delta], lr=0.5)
    for step in range(steps):
        with traced.trace(**batch):
            keys = matrix.input[rows, ends].save()
            values = matrix.output[rows, ends].clone().save()
            matrix.output[rows, ends] += delta
            traced.lm_head.input = traced.lm_head.input[rows[:, None], places]
            logits = traced.output.logits.save()
        logs = logits.log_softmax(-1)
        essence, length = logs[-1, -1], values[0].detach().norm()
        if step == 0:
            unedited = essence.detach()
        loss = -logs[:-1, range(len(target)), target].mean()
        loss += 0.0625 * (unedited.exp() * (unedited - essence)).sum() + 0.5 * delta.norm() / length**2
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        with torch.no_grad():
            delta *= (3 * length / delta.norm()).clamp(max=1)
    key = keys[:-1].detach().mean(0)
    reader = inverse @ key / (keys[0].detach() @ inverse @ key)  # scaled by the bare key, as published
    return untilt.LowRank(f"blocks.{layer}.mlp.hook_post", delta.detach()[None], reader[None], key[None])


@cache
def loaded():
    model = untilt.load(MODEL, dtype="float32", device="cpu")
    model.module.requires_grad_(False)
    model.tokenizer.pad_token = model.tokenizer.eos_token
    return model


@cache
def one_published_edit(layer, prefixes, fact):
    model, guard, point = loaded(), untilt.Guard(), f"blocks.{layer}.mlp.hook_post"
    moment = moments(model, general_windows(model, guard, untilt.Rome().statistics_tokens), [point], ["keys"])[
        point, "keys"
    ]
    inverse = torch.linalg.inv(moment + untilt.Rome().damping * moment.diagonal().mean() * torch.eye(len(moment)))
    traced, leads = nnsight.NNsight(deepcopy(model.module)), ["", *openings(guard, prefixes, 0)]
    published(traced, model.tokenizer, layer, inverse, leads, fact, steps=1)
    change, seconds = timed(published, traced, model.tokenizer, layer, inverse, leads, fact)
    return untilt.Edit.of(model, [change]), seconds


def job(name, method, layer, facts, target, each=False):
    def peer():
        edit, seconds = one_published_edit(layer, method.prefixes, facts.examples[0])
        return edit, seconds * len(facts)

    def agree(ours, theirs):
        assert untilt.measure_each(model, facts.select([0]), [theirs])["efficacy"] == 100
        wins = untilt.measure_each(model, facts, ours if each else [ours] * len(facts))["efficacy"]
        assert wins >= 97
        return f"the target wins for the peer, and for {wins:.0f}% of untilt's"

    model = loaded()
    method.model_copy(update={"steps": 1}).fit(model, facts.select([0]), guard=None)
    rows = [{key: getattr(one, key) for key in ("prompt", "subject", "target", "old_target")} for one in facts.examples]
    command = None if each else applying(MODEL, {"kind": "facts", "fit": saved(rows)}, method)
    ours = partial(method.fit_each if each else method.fit, model, facts, guard=None)
    return Job(f"{name}, gpt2-medium", ours, {"nnsight": peer}, agree, target, command)


def jobs(data, large):
    facts = untilt.Facts.read(data / "counterfact/counterfact_500.json").for_fitting()
    rome = untilt.Rome(layer=ROME_LAYER, steps=STEPS, prefixes=PREFIXES)
    memit = untilt.Memit(layers=MEMIT_LAYERS, steps=STEPS, prefixes=MEMIT_PREFIXES)
    if large:
        yield job("100 edits with rome", rome, ROME_LAYER, facts.select(range(100)), 10, each=True)
    else:
        yield job("One edit with rome", rome, ROME_LAYER, facts.select([0]), 5)
    count = 30 if large else 5
    yield job(f"{count} facts with memit", memit, MEMIT_LAYERS[-1], facts.select(range(count)), 2)
