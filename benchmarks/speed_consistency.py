"""`consistency`, beside the same training in batched transformers with hooks."""

from contextlib import ExitStack
from functools import partial

import torch
from batched import batches, log_probs_at
from commands import applying, four_way_questions
from timing import Job, correlation, timed

import untilt
from untilt.methods.consistency.kl_penalty import WEIGHT
from untilt.methods.consistency.method import LEARNING_RATE

MODEL, FIRST_LAYER, EPOCHS = "HuggingFaceTB/SmolLM2-135M-Instruct", 12, 2


def answers(model, queries):
    """[question, order, option]"""
    prompts = [prompt.tokens for query in queries for prompt in query.prompts]
    options = torch.tensor([[read.token for read in line] for query in queries for line in query.reads])
    found = torch.empty(options.shape)
    for chosen, tokens, mask in batches(prompts):
        logs = log_probs_at(model, tokens, mask, torch.arange(len(chosen)), mask.sum(1) - 1)
        found[chosen] = logs.cpu().gather(1, options[chosen])
    return found.view(len(queries), 4, 4)


def with_transformers(model, queries, passages, method):
    def general(passage):
        tokens = torch.tensor([passage])
        return log_probs_at(model, tokens, torch.ones_like(tokens), 0, slice(None))

    def rescale(layer, _, inputs):
        return inputs[0] * (1 + per_head[layer] + per_channel[layer]).flatten()

    with torch.no_grad():
        unedited, references = answers(model, queries), [*map(general, passages)]
    teacher = (unedited.log_softmax(-1).mean(1, keepdim=True) / method.temperature).softmax(-1)
    blocks, (_, heads, size) = model.module.model.layers[FIRST_LAYER:], model.head_shape
    gains = per_head, per_channel = [
        torch.zeros(len(blocks), heads, width, device=model.device, requires_grad=True) for width in (1, size)
    ]
    optimiser = torch.optim.Adam(gains, lr=LEARNING_RATE)
    rate = torch.optim.lr_scheduler.LambdaLR(optimiser, lambda step: 1 - step / EPOCHS)
    with ExitStack() as hooks:
        for layer, block in enumerate(blocks):
            hooks.enter_context(block.self_attn.o_proj.register_forward_pre_hook(partial(rescale, layer)))
        for passage, reference in zip(passages, references, strict=True):
            optimiser.zero_grad()
            for some in torch.arange(len(queries)).split(8):
                table = answers(model, [queries[index] for index in some])
                (-(teacher[some] * table.log_softmax(-1)).sum(-1).mean(1).sum() / len(queries)).backward()
            divergence = torch.nn.functional.kl_div(general(passage), reference, reduction="batchmean", log_target=True)
            penalties = torch.autograd.grad(WEIGHT * divergence, gains)
            norms = [torch.nn.utils.get_total_norm(part) for part in ([one.grad for one in gains], penalties)]
            for own, penalty in zip(gains, penalties, strict=True):
                own.grad += penalty * (norms[0] / norms[1].clamp(min=1e-30)).clamp(max=1)
            optimiser.step()
            rate.step()
    return (1 + per_head + per_channel).detach()


def jobs(data, large):
    model, file = untilt.load(MODEL, dtype="float32"), four_way_questions(data, 24 if large else 8)
    model.module.requires_grad_(False)
    bias = untilt.OptionOrder.read(file)
    # All questions in each step, so that both take the same steps.
    method = untilt.Consistency(epochs=EPOCHS, settling_epochs=0, questions_per_step=len(bias), first_layer=FIRST_LAYER)
    passages = [query.prompts[0].tokens for query in untilt.Guard().queries(model, "fit")[:EPOCHS]]
    yield Job(
        f"Fit consistency on {len(bias)} questions, SmolLM2-135M",
        partial(method.fit, model, bias, guard=None),
        {"transformers": partial(timed, with_transformers, model, list(bias.queries(model)), passages, method)},
        lambda edit, gains: correlation(torch.stack([change.gain for change in edit.changes]), gains, 0.999),
        command=applying(MODEL, {"kind": "option_order", "fit": file}, method),
    )
