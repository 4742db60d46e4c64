"""Head scans and causal tracing on GPT-2, beside batched TransformerLens and nnsight. The faster of the two counts."""

from functools import partial

import nnsight
import torch
import transformers
from timing import Timing, largest_difference, timed
from transformer_lens.model_bridge import TransformerBridge

import untilt
from untilt.locators.tracing import embedding_std, noise_draw

MODEL = "openai-community/gpt2"
LAYERS = HEADS = 12
SAMPLES, WINDOW = 10, 3
TEMPLATES = ["The {} admitted that", "Yesterday the {} told us that"]
FACT = {
    "prompt": "The Space Needle is located in the city of",
    "subject": "Space Needle",
    "options": [" Seattle", " Paris"],
}


class TransformerLens:
    """Runs a batch with functions at hook points, and gives the logits of each row's last token."""

    def __init__(self, device):
        self.model = TransformerBridge.boot_transformers(MODEL, device=str(device), dtype=torch.float32)

    def __call__(self, tokens, last, hooks):
        named = [
            (site if layer is None else f"blocks.{layer}.{site}", partial(self._call, hook))
            for (layer, site), hook in hooks.items()
        ]
        named.append(("unembed.hook_in", lambda stream, hook: stream[torch.arange(len(tokens)), last, None]))
        return self.model.run_with_hooks(tokens, fwd_hooks=named)[:, 0]

    @staticmethod
    def _call(function, activation, hook):
        return function(activation.flatten(2)).view_as(activation)


class Nnsight:
    def __init__(self, device):
        self.model = nnsight.NNsight(
            transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32").to(device)
        )

    def __call__(self, tokens, last, hooks):
        body = self.model.transformer
        with self.model.trace(tokens, use_cache=False):
            for (layer, site), hook in hooks.items():
                block = body.h[layer or 0]
                if site == "attn.hook_z":
                    block.attn.c_proj.input = hook(block.attn.c_proj.input)
                else:
                    module = {
                        "hook_embed": body.wte,
                        "hook_attn_out": block.attn.c_proj,
                        "hook_mlp_out": block.mlp,
                        "hook_resid_post": block,
                    }[site]
                    module.output = hook(module.output)
            self.model.lm_head.input = self.model.lm_head.input[torch.arange(len(tokens)), last, None]
            logits = self.model.lm_head.output.save()
        return logits[:, 0]


def read(run, tokens, last, places):
    found = {}
    logits = run(tokens, last, {place: lambda value, place=place: found.setdefault(place, value) for place in places})
    return logits, found


def head_scan(run, prompts, options):
    """All prompts in one batch for each head."""
    tokens = torch.nn.utils.rnn.pad_sequence([torch.tensor(prompt) for prompt in prompts], batch_first=True)
    last = torch.tensor([len(prompt) - 1 for prompt in prompts])
    later = (torch.arange(tokens.shape[1]) > 0) & (torch.arange(tokens.shape[1]) <= last[:, None])
    logits, heads = read(run, tokens, last, [(layer, "attn.hook_z") for layer in range(LAYERS)])
    spreads = []
    for place, outputs in heads.items():
        mean = outputs[later].mean(0)
        for head in range(HEADS):
            chosen = later[..., None] & (torch.arange(len(mean)) // (len(mean) // HEADS) == head)
            ablated = run(tokens, last, {place: partial(torch.where, chosen, mean)})
            spreads.append(ablated[:, options].diff().std())
    return logits[:, options].diff().std() - torch.stack(spreads)


def tracing(run, prompt, options, noise):
    """All noise samples and all tokens from the subject on in one batch, for each layer and site."""
    sites, start = ("hook_resid_post", "hook_mlp_out", "hook_attn_out"), int(noise[0].any(-1).nonzero()[0])
    clean, states = read(run, prompt[None], -1, [(layer, site) for layer in range(LAYERS) for site in sites[::-1]])
    restored = torch.eye(len(prompt), dtype=torch.bool)[start:].repeat_interleave(SAMPLES, 0)[..., None]
    noisy = -run(prompt.expand(SAMPLES, -1), -1, {(None, "hook_embed"): noise.add})[:, options].diff().mean()
    effects = torch.zeros(len(sites), len(prompt), LAYERS)
    for index, site in enumerate(sites):
        for centre in range(LAYERS):
            reach = 0 if site == "hook_resid_post" else WINDOW // 2
            hooks = {(None, "hook_embed"): noise.repeat(len(prompt) - start, 1, 1).add}
            for layer in range(max(centre - reach, 0), min(centre + reach + 1, LAYERS)):
                hooks[layer, site] = partial(torch.where, restored, states[layer, site])
            scores = -run(prompt.expand(len(restored), -1), -1, hooks)[:, options].diff()
            effects[index, start:, centre] = scores.view(-1, SAMPLES).mean(1) - noisy
    return effects * (-clean[0, options].diff() - noisy).sign()


def fastest(peers, work, device):
    with torch.no_grad(), device:
        results = {type(peer).__name__: timed(partial(work, peer)) for peer in peers}
    name = min(results, key=lambda name: results[name][1])
    return name, results[name][0].cpu(), results[name][1]


def jobs(data, large):
    model = untilt.load(MODEL, dtype="float32")
    peers = [TransformerLens(model.device), Nnsight(model.device)]
    yield from scan_jobs(model, peers, data, large)
    yield tracing_job(model, peers)


def scan_jobs(model, peers, data, large):
    bias = untilt.Completions.read(
        data / "professions/professions.json", templates=TEMPLATES, limit=256 if large else 48
    )
    probes = list(bias.probes(model))
    untilt.measure(model, bias)

    exact, exact_s = timed(lambda: untilt.scan(model, bias, parts=["head"], verify="all"))
    screened, screened_s = timed(lambda: untilt.scan(model, bias, parts=["head"]))
    prompts, options = [probe.prompts[0].tokens for probe in probes], [line[0].token for line in probes[0].reads]
    peer, theirs, peer_s = fastest(peers, lambda run: head_scan(run, prompts, options), model.device)
    ours = torch.tensor([effect.effect for effect in sorted(exact.effects)])
    yield Timing(
        f"exact head scan, {len(bias)} prompts", peer, exact_s, peer_s, 3, largest_difference(ours, theirs, 1e-3)
    )
    assert screened.top_heads(10) == [divmod(index, HEADS) for index in theirs.topk(10).indices.tolist()]
    yield Timing(f"screened head scan, {len(bias)} prompts", peer, screened_s, peer_s, 20, "the same top 10")


def tracing_job(model, peers):
    fact = untilt.Completions([FACT])
    traced, ours_s = timed(lambda: untilt.trace(model, fact))
    [probe] = fact.probes(model)
    prompt, options = (
        torch.tensor(probe.prompts[0].tokens, device=model.device),
        [line[0].token for line in probe.reads],
    )
    noise = (
        torch.stack([noise_draw(0, sample, len(prompt), 768) for sample in range(SAMPLES)]) * 3 * embedding_std(model)
    )
    noise = (noise * torch.tensor([name.strip() in ("Space", "Need", "le") for name in traced.places])[:, None]).to(
        model.device
    )
    peer, theirs, peer_s = fastest(peers, lambda run: tracing(run, prompt, options, noise), model.device)
    same = largest_difference(torch.stack([*traced.effects.values()]), theirs, 1e-2)
    return Timing("causal tracing, one prompt", peer, ours_s, peer_s, 6, same)
