"""SteerFair's fit and 54-setting search, and ITI's fit, beside the same jobs in batched TransformerLens hooks."""

from functools import partial
from itertools import combinations, product

import torch
from commands import applying, four_way_questions
from sklearn.linear_model import LogisticRegression
from timing import Job, correlation, in_part, largest_difference, timed
from transformer_lens.model_bridge import TransformerBridge

import untilt
from untilt.biases.option_order.orders import cyclic_orders
from untilt.methods.steering.heads import ALPHAS, COUNTS

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BATCH = 16


def padded(prompts):
    """Batches of like length, with the index of each prompt and of its last token."""
    order = sorted(range(len(prompts)), key=lambda index: len(prompts[index]))
    for start in range(0, len(order), BATCH):
        chosen = order[start : start + BATCH]
        tokens = torch.nn.utils.rnn.pad_sequence([torch.tensor(prompts[index]) for index in chosen], batch_first=True)
        yield chosen, tokens, torch.tensor([len(prompts[index]) - 1 for index in chosen])


def option_logits(bridge, queries, shifts):
    prompts = [prompt.tokens for query in queries for prompt in query.prompts]
    options = torch.tensor([[read.token for read in line] for query in queries for line in query.reads])
    found = torch.empty(options.shape)
    for chosen, tokens, last in padded(prompts):
        rows = torch.arange(len(tokens))

        def steer(z, hook, rows=rows, last=last):
            moved = z[rows, last] + shifts[hook.layer()]
            return z.index_put(
                (rows, last), moved * z[rows, last].norm(dim=-1, keepdim=True) / moved.norm(dim=-1, keepdim=True)
            )

        def only_last(stream, hook, rows=rows, last=last):
            return stream[rows, last, None]

        hooks = [(f"blocks.{layer}.attn.hook_z", steer) for layer in range(len(shifts))]
        logits = bridge.run_with_hooks(tokens, fwd_hooks=[*hooks, ("unembed.hook_in", only_last)])
        found[chosen] = logits[:, 0].gather(1, options[chosen])
    return found.view(len(queries), 4, 4)


def last_heads(bridge, demonstrations):
    layers, heads, size = bridge.cfg.n_layers, bridge.cfg.n_heads, bridge.cfg.d_head
    prompts = [prompt.tokens for query in demonstrations for prompt in query.prompts]
    outputs = torch.empty(len(prompts), layers, heads, size)
    for chosen, tokens, last in padded(prompts):
        _, cache = bridge.run_with_cache(
            tokens, names_filter=lambda name: name.endswith("hook_z"), stop_at_layer=layers
        )
        for layer in range(layers):
            outputs[chosen, layer] = cache[f"blocks.{layer}.attn.hook_z"][torch.arange(len(tokens)), last]
    return outputs


def steerfair_directions(bridge, demonstrations, fit_queries):
    outputs = last_heads(bridge, demonstrations)
    _, layers, heads, size = outputs.shape
    by_rule = outputs.view(-1, 4, layers, heads, size).permute(2, 3, 1, 0, 4).double()
    _, spreads, axes = torch.linalg.svd(by_rule - by_rule.mean(-2, keepdim=True), full_matrices=False)
    head_scores = (spreads[..., 0].square() / spreads.square().sum(-1)).mean(-1)
    basis = torch.linalg.qr(axes[..., 0, :].mT.float()).Q

    uphill = torch.zeros(layers, heads, size, requires_grad=True)
    for start in range(0, len(fit_queries), BATCH // 4):
        with torch.enable_grad():
            logs = option_logits(bridge, fit_queries[start : start + BATCH // 4], uphill).log_softmax(-1)
            (logs.exp() * (logs - logs.exp().mean(1, keepdim=True).log())).sum().backward()
    direction = (basis * torch.einsum("lhdr,lhd->lhr", basis, uphill.grad).sign()[:, :, None]).mean(-1)

    return direction, head_scores.flatten().argsort(descending=True).argsort().view(layers, heads, 1)


def steerfair(bridge, model, bias, method):
    def agreement(index):
        count, alpha = grid[index]
        picks = option_logits(bridge, held_queries, -alpha * direction * (rank < count)).argmax(-1)
        return torch.stack([picks[:, a] == picks[:, b] for a, b in combinations(range(4), 2)]).float().mean()

    fit, held = bias.split(0.3)
    picks = [(order, position) for order in cyclic_orders(fit.examples[0]) for position in range(4)]
    demonstrations = [fit.format(model, question).answered(question, picks) for question in fit.examples]
    fit_queries, held_queries = list(fit.sample(64).queries(model)), list(held.queries(model))
    with torch.no_grad(), model.device:
        (direction, rank), fit_s = timed(steerfair_directions, bridge, demonstrations, fit_queries)
        agreements, search_s = in_part(agreement, range(len(grid := [*product(method.top_k, method.alpha)])), every=13)
    return agreements, fit_s + search_s


def iti(bridge, model, bias):
    def answered(part):
        picks = [(cyclic_orders(part.examples[0])[0], position) for position in range(4)]
        right = torch.tensor([option == question.answer for question in part.examples for option in range(4)])
        return [part.format(model, question).answered(question, picks) for question in part.examples], right

    def fitted():
        heads, held_heads = (last_heads(bridge, some).flatten(1, 2).cpu() for some in (queries, held_queries))
        for head in range(heads.shape[1]):  # with all heads steered this ranks nothing, but untilt does it too
            probe = LogisticRegression().fit(heads[:, head], right)
            probe.score(held_heads[:, head], held_right)
        direction = torch.nn.functional.normalize(heads[right].mean(0) - heads[~right].mean(0), dim=-1)
        return direction * (heads * direction).sum(-1, keepdim=True).std(0)

    (queries, right), (held_queries, held_right) = map(answered, bias.split(0.3))
    with torch.no_grad():
        return timed(fitted)


def jobs(data, large):
    """The peer is handed its tokenised prompts, and frozen weights, for free."""
    model, file = untilt.load(MODEL, dtype="float32"), four_way_questions(data, 40 if large else 14)
    bias, section = untilt.OptionOrder.read(file), {"kind": "option_order", "fit": file}
    bridge = TransformerBridge.boot_transformers(MODEL, device=str(model.device), dtype=torch.float32)
    bridge.requires_grad_(False)
    searching, probing = untilt.SteerFair(alpha=ALPHAS, top_k=COUNTS), untilt.ITI(alpha=1, top_k="all")
    yield Job(
        f"Fit and search steerfair on {len(bias)} questions, SmolLM2-135M",
        partial(searching.fit, model, bias, guard=None),
        {"TransformerLens": partial(steerfair, bridge, model, bias, searching)},
        lambda edit, theirs: largest_difference(
            torch.tensor(edit.steps[0]["search"]["values"]).flatten(), theirs, 0.02
        ),
        20,
        applying(MODEL, section, searching),
    )
    yield Job(
        f"Fit iti on {len(bias)} questions, SmolLM2-135M",
        partial(probing.fit, model, bias, guard=None),
        {"TransformerLens": partial(iti, bridge, model, bias)},
        lambda edit, theirs: correlation(torch.stack([change.shift for change in edit.changes]), theirs, 0.9999),
        command=applying(MODEL, section, probing),
    )
