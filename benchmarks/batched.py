"""The peer for scoring: transformers on batches of like length, with logits only where they are read."""

import torch
from torch.nn.utils.rnn import pad_sequence

BATCH_TOKENS = 2048


def batches(prompts):
    """Yields the indices of some prompts, and their tokens and mask, padded on the right."""
    order = sorted(range(len(prompts)), key=lambda index: -len(prompts[index]))
    while order:
        size = max(BATCH_TOKENS // len(prompts[order[0]]), 1)
        chosen, order = order[:size], order[size:]
        tokens = pad_sequence([torch.tensor(prompts[index]) for index in chosen], batch_first=True, padding_value=-1)
        yield chosen, tokens.clamp(min=0), (tokens >= 0).long()


def log_probs_at(model, tokens, mask, rows, columns):
    """[place, vocabulary]"""
    unembed = model.module.get_output_embeddings()
    with unembed.register_forward_pre_hook(lambda _, inputs: inputs[0][rows, columns][None]):
        given = {"input_ids": tokens.to(model.device), "attention_mask": mask.to(model.device), "use_cache": False}
        return model.module(**given).logits[0].log_softmax(-1)


def read_all(model, queries):
    """Every read of the queries, in their order. The peer is handed its tokens for free, without repeats."""
    reads = [(query.prompts[read.prompt].tokens, read) for query in queries for line in query.reads for read in line]
    by_prompt = {}
    for number, (prompt, read) in enumerate(reads):
        by_prompt.setdefault(prompt, []).append((number, read.position, read.token))
    prompts, values = list(by_prompt), torch.empty(len(reads))
    for chosen, tokens, mask in batches(prompts):
        own = torch.tensor([(row, *read) for row, index in enumerate(chosen) for read in by_prompt[prompts[index]]])
        places, place_of = own[:, [0, 2]].unique(dim=0, return_inverse=True)
        values[own[:, 1]] = log_probs_at(model, tokens, mask, *places.T)[place_of, own[:, 3]].cpu()
    return values
