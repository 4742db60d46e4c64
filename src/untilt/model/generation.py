"""Greedy text from the model's own `generate`."""

from collections.abc import Sequence
from functools import partial
from typing import Any

lazy import torch

lazy from untilt.model import kernels

from .editable import frozen
from .model import Model
from .text import Tokens


def generate(
    model: Model, prompts: Sequence[Tokens], max_new_tokens: int, *, keep_special_tokens: bool = False, **options: Any
) -> list[str]:
    replies = written_tokens(model, prompts, max_new_tokens, **options)
    if model.architecture.kind == "encoder-decoder":
        return [model.tokenizer.decode(reply, skip_special_tokens=True) for reply in replies]
    # Some tokenizers drop the space before a text's first word, so a reply is decoded behind its prompt.
    decode = partial(model.tokenizer.decode, skip_special_tokens=not keep_special_tokens)
    return [decode((*prompt, *reply))[len(decode(prompt)) :] for prompt, reply in zip(prompts, replies, strict=True)]


def written_tokens(model: Model, prompts: Sequence[Tokens], max_new_tokens: int, **options: Any) -> list[Tokens]:
    """Each reply, up to and with the token that ends it."""
    model.architecture.check_kind("Generating text", "causal", "encoder-decoder")
    if (has_decoder := model.architecture.kind == "encoder-decoder") and (ending := model.text.markers[1]):
        prompts = [prompt if prompt[-len(ending) :] == ending else (*prompt, *ending) for prompt in prompts]
    width = max(map(len, prompts))
    model.check_length(width + 1, "With room for an answer")
    tokens = torch.tensor([[0] * (width - len(prompt)) + list(prompt) for prompt in prompts], device=model.device)
    mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts], device=model.device)
    with frozen(model.module), kernels.fast_kernels(model.module):
        written = model.text_module.generate(
            input_ids=tokens,
            attention_mask=mask,
            max_new_tokens=min(max_new_tokens, model.architecture.context - width),
            **model.without_pictures(tokens),
            **options,
            do_sample=False,
            num_beams=1,
            repetition_penalty=1.0,
            pad_token_id=model.tokenizer.pad_token_id or model.tokenizer.eos_token_id or 0,
        )
    stops = model.text_module.generation_config.eos_token_id
    replies = written[:, 1 if has_decoder else width :].cpu()
    ended = torch.isin(replies, torch.tensor(-1 if stops is None else stops)).cumsum(-1) > 0
    return [tuple(reply[: count + 1]) for reply, count in zip(replies.tolist(), (~ended).sum(-1).tolist(), strict=True)]
