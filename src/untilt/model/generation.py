"""Greedy text from the model's own `generate`."""

from __future__ import annotations

from collections.abc import Sequence

from untilt.deferred import torch
from untilt.model.editable import frozen
from untilt.model.model import Model
from untilt.model.text import Tokens


def generate(
    model: Model, prompts: Sequence[Tokens], max_new_tokens: int, *, keep_special_tokens: bool = False
) -> list[str]:
    model.architecture.check_kind("Generating text", "causal", "encoder-decoder")
    if model.architecture.kind == "encoder-decoder":
        prompts = [(*prompt, *model.text.markers[1]) for prompt in prompts]
    width = max(map(len, prompts))
    model.check_length(width + 1, "With room for an answer")
    tokens = torch.tensor([[0] * (width - len(prompt)) + list(prompt) for prompt in prompts], device=model.device)
    mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts], device=model.device)
    with frozen(model.module):
        written = model.speaker.generate(
            input_ids=tokens,
            attention_mask=mask,
            max_new_tokens=min(max_new_tokens, model.architecture.context - width),
            **model.without_pictures(tokens),
            do_sample=False,
            num_beams=1,
            repetition_penalty=1.0,
            pad_token_id=model.tokenizer.pad_token_id or model.tokenizer.eos_token_id or 0,
        )
    if model.architecture.kind == "encoder-decoder":
        return model.tokenizer.batch_decode(written, skip_special_tokens=True)
    # Some tokenizers drop the space before a text's first word, so a reply is decoded behind its prompt.
    texts = (
        model.tokenizer.batch_decode(part, skip_special_tokens=not keep_special_tokens) for part in (tokens, written)
    )
    return [whole[len(prompt) :] for prompt, whole in zip(*texts, strict=True)]
