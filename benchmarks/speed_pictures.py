"""Questions about photos in every order, beside a batched transformers loop that encodes the photo for each order."""

import torch
from photos import MODEL, ONE_TILE, photo_questions
from timing import Timing, largest_difference, timed

import untilt
from untilt.biases.option_orders import cyclic_orders


def with_transformers(model, bias, tokens):
    answers = []
    for question, own in zip(bias.examples, tokens, strict=True):
        texts = [bias.format(model, question).prompt(question, order).rstrip(" ") for order in cyclic_orders(question)]
        settings = ONE_TILE | {"padding": True, "padding_side": "left", "return_tensors": "pt"}
        inputs = model.processor(text=texts, images=[[question.image.open()]] * len(texts), **settings).to(model.device)
        logits = model.module(**inputs, logits_to_keep=1, use_cache=False).logits[:, -1]
        answers.append(logits.log_softmax(-1).cpu().gather(1, own).flatten())
    return torch.cat(answers)


def jobs(data, large):
    bias, model = photo_questions(data).select(range(48 if large else 8)), untilt.load(MODEL, dtype="float32")
    for question in bias.examples:  # finds the prompts' format, which both then use
        bias.format(model, question)
    ours, ours_s = timed(lambda: untilt.measure(model, bias).table)
    tokens = [torch.tensor([[read.token for read in line] for line in probe.reads]) for probe in bias.probes(model)]
    with torch.no_grad():
        theirs, peer_s = timed(lambda: with_transformers(model, bias, tokens))
    same = largest_difference(ours[ours.isfinite()], theirs, 2e-3)
    yield Timing(f"{len(bias)} questions about {len(bias) // 4} photos", "transformers", ours_s, peer_s, 3, same)
