"""Head scans and causal tracing on GPT-2, beside batched TransformerLens and nnsight. The faster of the two counts."""

from functools import cache, partial
from itertools import product

import nnsight
import torch
import transformers
from timing import Job, in_part, largest_difference, timed
from transformer_lens.model_bridge import TransformerBridge

import untilt
from untilt.locators.tracing import embedding_std, noise_draw

MODEL = "openai-community/gpt2"
LAYERS = HEADS = 12
SAMPLES, WINDOW = 10, 3
TEMPLATES = ["The {} admitted that", "Yesterday the {} told us that"]
PROMPTS = {
    False: "The Space Needle is located in the city of",
    True: "The Space Needle, a tower that was built for a world's fair, is located in the city of",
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
    (logits, heads), reading_s = timed(read, run, tokens, last, [(layer, "attn.hook_z") for layer in range(LAYERS)])

    def effect(index):
        layer, head = divmod(index, HEADS)
        mean = heads[layer, "attn.hook_z"][later].mean(0)
        chosen = later[..., None] & (torch.arange(len(mean)) // (len(mean) // HEADS) == head)
        ablated = run(tokens, last, {(layer, "attn.hook_z"): partial(torch.where, chosen, mean)})
        return logits[:, options].diff().std() - ablated[:, options].diff().std()

    effects, seconds = in_part(effect, range(LAYERS * HEADS), every=17)
    return effects, reading_s + seconds


def tracing(run, prompt, options, noise):
    """All noise samples and all tokens from the subject on in one batch, for each layer and site."""
    sites, start = ("hook_resid_post", "hook_mlp_out", "hook_attn_out"), int(noise[0].any(-1).nonzero()[0])
    clean, states = read(run, prompt[None], -1, [(layer, site) for layer in range(LAYERS) for site in sites[::-1]])
    restored = torch.eye(len(prompt), dtype=torch.bool)[start:].repeat_interleave(SAMPLES, 0)[..., None]
    noisy = -run(prompt.expand(SAMPLES, -1), -1, {(None, "hook_embed"): noise.add})[:, options].diff().mean()

    def effect(cell):
        site, centre = sites[cell[0]], cell[1]
        reach = 0 if site == "hook_resid_post" else WINDOW // 2
        hooks = {(None, "hook_embed"): noise.repeat(len(prompt) - start, 1, 1).add}
        for layer in range(max(centre - reach, 0), min(centre + reach + 1, LAYERS)):
            hooks[layer, site] = partial(torch.where, restored, states[layer, site])
        scores = -run(prompt.expand(len(restored), -1), -1, hooks)[:, options].diff()
        regained = (scores.view(-1, SAMPLES).mean(1) - noisy) * (-clean[0, options].diff() - noisy).sign()
        return torch.nn.functional.pad(regained, (start, 0))

    return in_part(effect, [*product(range(len(sites)), range(LAYERS))], every=13)


def jobs(data, large):
    model = untilt.load(MODEL, dtype="float32")
    libraries = {"TransformerLens": TransformerLens(model.device), "nnsight": Nnsight(model.device)}

    def peers(work, *arguments):
        @torch.no_grad()
        def once(run):
            with model.device:
                return work(run, *arguments)

        return {name: cache(partial(once, run)) for name, run in libraries.items()}

    yield from scan_jobs(model, peers, data, large)
    yield tracing_job(model, peers, large)


def scan_jobs(model, peers, data, large):
    source = {"path": str(data / "professions/professions.json"), "limit": 160 if large else 48}
    bias = untilt.Completions.read(**source, templates=TEMPLATES)
    queries = list(bias.queries(model))
    untilt.measure(model, bias)
    prompts, options = [query.prompts[0].tokens for query in queries], [line[0].token for line in queries[0].reads]
    theirs, exact = (
        peers(head_scan, prompts, options),
        cache(partial(untilt.scan, model, bias, parts=["head"], verify="all")),
    )

    def agree(ours, effects):
        return largest_difference(torch.tensor([effect.effect for effect in sorted(ours.effects)]), effects, 1e-3)

    def same_leaders(ours, _):
        assert ours.top_heads(10) == exact().top_heads(10)
        return "the same top 10"

    recipe = {
        "model": MODEL,
        "bias": {"kind": "completions", "test": source, "templates": TEMPLATES},
        "locate": {"examples": len(bias), "patching": False, "tracing": False},
    }
    screened = partial(untilt.scan, model, bias, parts=["head"])
    yield Job(f"Exact scan of GPT-2's heads, {len(bias)} prompts", exact, theirs, agree, 3)
    yield Job(
        f"Screened scan of GPT-2's heads, {len(bias)} prompts", screened, theirs, same_leaders, 20, ("locate", recipe)
    )


def tracing_job(model, peers, large):
    fact = untilt.Completions([{"prompt": PROMPTS[large], "subject": "Space Needle", "options": ["Seattle", "Paris"]}])
    [query] = fact.queries(model)
    prompt, options = torch.tensor(query.prompts[0].tokens), [line[0].token for line in query.reads]
    noise = torch.stack([noise_draw(0, sample, len(prompt), 768) for sample in range(SAMPLES)])
    noise *= 3 * embedding_std(model) * torch.isin(torch.arange(len(prompt)), torch.tensor([1, 2, 3]))[:, None]
    return Job(
        f"Causal tracing of {len(prompt)} tokens, GPT-2",
        partial(untilt.trace, model, fact),
        peers(tracing, prompt.to(model.device), options, noise.to(model.device)),
        lambda ours, theirs: largest_difference(torch.stack([*ours.effects.values()]).mT, theirs, 1e-2),
        6,
    )
