"""Attention patterns, which only a model's eager kernel writes down."""

from collections.abc import Iterable

lazy import torch
lazy from jaxtyping import Float
lazy from torch import Tensor

from .editable import frozen
from .model import Model
from .text import Tokens


def patterns(model: Model, tokens: Tokens, layers: Iterable[int]) -> dict[int, Float[Tensor, "head query key"]]:
    """Of an encoder-decoder model, the encoder's."""
    config = model.module.get_submodule(model.architecture.blocks.rpartition(".")[0]).config
    ids, kernel = torch.tensor([tokens], device=model.device), config._attn_implementation
    config._attn_implementation = "eager"
    try:
        with torch.no_grad(), frozen(model.module):
            output = model.text_module(**model.plain_inputs(ids), output_attentions=True)
    finally:
        config._attn_implementation = kernel
    every = output.encoder_attentions if model.architecture.kind == "encoder-decoder" else output.attentions
    return {layer: every[layer][0].float().cpu() for layer in layers}
