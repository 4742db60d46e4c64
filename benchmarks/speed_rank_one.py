"""ROME on gpt2-medium, beside the published algorithm written plainly on nnsight. Statistics are not timed."""

import nnsight
import torch
from timing import Timing, timed

import untilt
from untilt.locators.statistics import general_windows, moments
from untilt.methods.requests import openings

MODEL, LAYER, STEPS, PREFIXES = "openai-community/gpt2-medium", 8, 20, 20
POINT = f"blocks.{LAYER}.mlp.hook_post"
PEER_EDITS = 2


def published(traced, tokenizer, inverse, prefixes, fact):
    """Meng et al.'s settings for this model, without stopping early."""
    target = tokenizer(f" {fact.target}").input_ids
    starts = [prefix + fact.prompt[: fact.span[1]] for prefix in prefixes] + [fact.subject]
    texts = [prefix + fact.prompt + tokenizer.decode(target[:-1]) for prefix in prefixes] + [f"{fact.subject} is a"]
    batch = tokenizer(texts, padding=True, padding_side="right", return_tensors="pt")
    rows, lasts = torch.arange(len(texts)), batch.attention_mask.sum(1) - 1
    ends = torch.tensor([len(tokens) - 1 for tokens in tokenizer(starts).input_ids])
    matrix, delta = traced.transformer.h[LAYER].mlp.c_proj, torch.zeros(1024, requires_grad=True)
    optimiser = torch.optim.Adam([delta], lr=0.5)
    for step in range(STEPS):
        with traced.trace(**batch):
            keys = matrix.input[rows, ends].save()
            values = matrix.output[rows, ends].clone().save()
            matrix.output[rows, ends] += delta
            logits = traced.output.logits.save()
        logs = logits.log_softmax(-1)
        places = lasts[:-1, None] - torch.arange(len(target)).flip(0)
        essence, length = logs[-1, lasts[-1]], values[0].detach().norm()
        if step == 0:
            unedited = essence.detach()
        loss = -logs[rows[:-1, None], places, torch.tensor(target)].mean()
        loss += 0.0625 * (unedited.exp() * (unedited - essence)).sum() + 0.5 * delta.norm() / length**2
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        with torch.no_grad():
            delta *= (3 * length / delta.norm()).clamp(max=1)
    key = keys[:-1].detach().mean(0)
    return untilt.LowRank(POINT, delta.detach()[None], (inverse @ key / (key @ inverse @ key))[None], key[None])


def jobs(data, large):
    model, guard = untilt.load(MODEL, dtype="float32"), untilt.Guard()
    model.module.requires_grad_(False)
    model.tokenizer.pad_token = model.tokenizer.eos_token
    facts = (
        untilt.Facts.read(data / "counterfact/counterfact_500.json").select(range(100 if large else 10)).for_fitting()
    )
    method, first = untilt.Rome(layer=LAYER, steps=STEPS, prefixes=PREFIXES), facts.select(range(PEER_EDITS))
    method.model_copy(update={"steps": 1}).fit(model, first, guard=None)
    moment = moments(model, general_windows(model, guard, method.statistics_tokens), [POINT], ["keys"])[POINT, "keys"]
    inverse = torch.linalg.inv(moment + method.damping * moment.diagonal().mean() * torch.eye(len(moment)))
    _, one_s = timed(lambda: [method.fit(model, first.select([index]), guard=None) for index in range(PEER_EDITS)])
    ours, many_s = timed(lambda: method.fit_each(model, facts))
    traced, prefixes = nnsight.NNsight(model.module), ["", *openings(guard, PREFIXES, 0)]
    theirs, peer_s = timed(
        lambda: [published(traced, model.tokenizer, inverse, prefixes, fact) for fact in first.examples]
    )
    for edits in (ours[:PEER_EDITS], [untilt.Edit.of(model, [change]) for change in theirs]):
        assert untilt.measure_each(model, first, edits)["efficacy"] == 100
    same, each = "both make the same targets win", peer_s / PEER_EDITS
    yield Timing("ROME, one edit", "nnsight", one_s / PEER_EDITS, each, 5, same)
    yield Timing(f"ROME, {len(facts)} edits", f"nnsight (from {PEER_EDITS} edits)", many_s, each * len(facts), 10, same)
