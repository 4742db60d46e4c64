"""A steering vector for every layer, beside the steering-vectors library. Both get the same matrix kernel.

It pins transformers 4, and runs on 5: `pip install --no-deps steering-vectors`.
"""

from functools import partial

import torch
from steering_vectors import train_steering_vector
from timing import Job, timed

import untilt
from untilt.methods.steering.vector import find_vectors
from untilt.model.kernels import fast_kernels

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def library(model, pairs, layers, batch_size):
    with fast_kernels(model.module):
        fit = partial(train_steering_vector, layers=layers, batch_size=batch_size)
        found, seconds = timed(fit, model.module, model.tokenizer, pairs)
    return torch.stack([found.layer_activations[layer] for layer in layers]), seconds


def agree(ours, theirs):
    least = float(torch.cosine_similarity(ours, theirs.cpu()).min())
    assert least >= 0.999, f"the cosine is only {least}"
    return f"least cosine {least:.6f}"


def jobs(data, large):
    model = untilt.load(MODEL, dtype="float32")
    bias = untilt.Contrast.read(data / "caa/myopic-reward/generate_dataset.json", limit=200 if large else 24)
    answered = (query.prompts for query, _ in bias.right_and_wrong(model))
    pairs = [tuple(model.tokenizer.decode(one.tokens) for one in both) for both in answered]
    layers = list(range(model.architecture.n_layers))
    yield Job(
        f"Fit a steering vector for every layer on {len(bias)} pairs, SmolLM2-135M",
        torch.no_grad()(partial(find_vectors, model, bias, layers, "mean")),
        {f"steering-vectors, batches of {size}": partial(library, model, pairs, layers, size) for size in (1, 8)},
        agree,
    )
