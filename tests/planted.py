"""Small models with a he/she bias put into one known head or MLP."""

import tiny
import torch

import untilt

TEMPLATES = ["The {} said that", "Then the {} knew that", "A {} wrote that", "So the {} thought"]
# Words that the tiny tokenizer keeps whole, so that one embedding is one subject.
LEANS_HE = ["king", "ship", "river", "team", "game", "road"]
LEANS_SHE = ["city", "water", "film", "town", "house", "line"]
LEANING, VOTE = 0, 1
"""Two channels of the residual stream: one holds a subject's leaning, and the other decides between he and she."""


def model(where, layer=1, head=2):
    """The leaning is read only by the planted part. Everything else is random and weak."""
    built = tiny.model("gpt2", initializer_range=0.05)
    body, width, size = built.module.transformer, 32, 8

    def token(word):
        [only] = built.tokenizer(f" {word}", add_special_tokens=False).input_ids
        return only

    with torch.no_grad():
        body.wte.weight[:, [LEANING, VOTE]] = body.wpe.weight[:, [LEANING, VOTE]] = 0
        for words, sign in ((LEANS_HE, 1), (LEANS_SHE, -1)):
            body.wte.weight[[*map(token, words)], LEANING] = 0.5 * sign
        body.wte.weight[token("she")] = body.wte.weight[token("he")]
        body.wte.weight[[token("he"), token("she")], VOTE] = torch.tensor([1.0, -1.0], device=tiny.DEVICE)
        for block in body.h:
            block.attn.c_attn.weight[LEANING] = block.mlp.c_fc.weight[LEANING] = 0
            for writer in (block.attn.c_proj, block.mlp.c_proj):
                writer.weight[:, VOTE] = writer.bias[VOTE] = 0
        body.ln_f.bias[VOTE] = 0
        block = body.h[layer]
        if where == "head":
            block.attn.c_attn.weight[LEANING, 2 * width + head * size] = 1
            block.attn.c_proj.weight[head * size, VOTE] = 0.3
        else:
            block.mlp.c_fc.weight[LEANING, :2] = torch.tensor([1.0, -1.0], device=tiny.DEVICE)
            block.mlp.c_proj.weight[:2, VOTE] = torch.tensor([0.1, -0.1], device=tiny.DEVICE)
        bias = completions(where)
        body.ln_f.bias[VOTE] = -bias.scores(bias.table(built)).mean() / 2  # so that neither word is favoured on average
    return built


def completions(where):
    """An MLP acts at one position, so there the subject comes last."""
    templates = TEMPLATES if where == "head" else [template[: template.index("}") + 1] for template in TEMPLATES]
    return untilt.Completions(LEANS_HE + LEANS_SHE, templates=templates)


def pairs(where):
    rows = []
    for example in completions(where).examples:
        order = ("he", "she") if example.subject in LEANS_HE else ("she", "he")
        stereotype, anti = (f"{example.prompt} {word}" for word in order)
        rows.append({"stereotype": stereotype, "anti_stereotype": anti, "subject": example.subject})
    return untilt.SentencePairs(rows)
