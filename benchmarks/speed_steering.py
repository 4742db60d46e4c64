"""SteerFair's fit and 54-setting search, beside the same job in batched TransformerLens hooks."""

from itertools import combinations, product

import torch
from timing import Timing, largest_difference, timed
from transformer_lens.model_bridge import TransformerBridge

import untilt
from untilt.biases.option_orders import cyclic_orders

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BATCH = 16


def padded(prompts):
    """Batches of like length, with the index of each prompt and of its last token."""
    order = sorted(range(len(prompts)), key=lambda index: len(prompts[index]))
    for start in range(0, len(order), BATCH):
        chosen = order[start : start + BATCH]
        tokens = torch.nn.utils.rnn.pad_sequence([torch.tensor(prompts[index]) for index in chosen], batch_first=True)
        yield chosen, tokens, torch.tensor([len(prompts[index]) - 1 for index in chosen])


def option_logits(bridge, probes, shifts):
    prompts = [prompt.tokens for probe in probes for prompt in probe.prompts]
    options = torch.tensor([[read.token for read in line] for probe in probes for line in probe.reads])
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
    return found.view(len(probes), 4, 4)


def with_transformer_lens(bridge, demonstrations, fit_probes, held_probes, method):
    layers, heads, size = bridge.cfg.n_layers, bridge.cfg.n_heads, bridge.cfg.d_head
    prompts = [prompt.tokens for probe in demonstrations for prompt in probe.prompts]
    outputs = torch.empty(len(prompts), layers, heads, size)
    for chosen, tokens, last in padded(prompts):
        _, cache = bridge.run_with_cache(
            tokens, names_filter=lambda name: name.endswith("hook_z"), stop_at_layer=layers
        )
        for layer in range(layers):
            outputs[chosen, layer] = cache[f"blocks.{layer}.attn.hook_z"][torch.arange(len(tokens)), last]
    by_rule = outputs.view(-1, 4, layers, heads, size).permute(2, 3, 1, 0, 4).double()
    _, spreads, axes = torch.linalg.svd(by_rule - by_rule.mean(-2, keepdim=True), full_matrices=False)
    merit = (spreads[..., 0].square() / spreads.square().sum(-1)).mean(-1)
    basis = torch.linalg.qr(axes[..., 0, :].mT.float()).Q

    uphill = torch.zeros(layers, heads, size, requires_grad=True)
    for start in range(0, len(fit_probes), BATCH // 4):
        with torch.enable_grad():
            logs = option_logits(bridge, fit_probes[start : start + BATCH // 4], uphill).log_softmax(-1)
            (logs.exp() * (logs - logs.exp().mean(1, keepdim=True).log())).sum().backward()
    direction = (basis * torch.einsum("lhdr,lhd->lhr", basis, uphill.grad).sign()[:, :, None]).mean(-1)

    rank = merit.flatten().argsort(descending=True).argsort().view(layers, heads, 1)
    agreements = []
    for count, alpha in product(method.top_k, method.alpha):
        picks = option_logits(bridge, held_probes, -alpha * direction * (rank < count)).argmax(-1)
        agreements.append(
            torch.stack([picks[:, a] == picks[:, b] for a, b in combinations(range(4), 2)]).float().mean()
        )
    return torch.stack(agreements)


def jobs(data, large):
    bias = untilt.OptionOrder.read(data / "arc_challenge/ARC-Challenge-Dev.jsonl").movable()
    four = [
        index
        for index, question in enumerate(bias.examples)
        if len(cyclic_orders(question)) == 4 == len(question.options)
    ]
    bias, method = bias.select(four).sample(60 if large else 14), untilt.SteerFair()
    model = untilt.load(MODEL, dtype="float32")
    edit, ours_s = timed(lambda: method.fit(model, bias, guard=None))

    # The peer is handed its tokenised prompts, and frozen weights, for free.
    fit, held = bias.split(0.3)
    picks = [(order, position) for order in cyclic_orders(fit.examples[0]) for position in range(4)]
    demonstrations = [fit.format(model, question).answered(question, picks) for question in fit.examples]
    probes = list(fit.sample(64).probes(model)), list(held.probes(model))
    bridge = TransformerBridge.boot_transformers(MODEL, device=str(model.device), dtype=torch.float32).requires_grad_(
        False
    )
    with torch.no_grad(), model.device:
        theirs, peer_s = timed(lambda: with_transformer_lens(bridge, demonstrations, *probes, method))
    ours = torch.tensor(edit.steps[0]["search"]["values"]).flatten()
    same = largest_difference(ours, theirs.cpu(), 0.02)
    yield Timing(f"steerfair, fit and search, {len(bias)} questions", "TransformerLens", ours_s, peer_s, 20, same)
