"""Attention patterns, which only a model's eager kernel writes down."""

from collections.abc import Iterable

lazy import torch
lazy from jaxtyping import Float
lazy from torch import Tensor

from untilt.errors import InputError

from .editable import frozen
from .model import Model
from .text import Tokens


def patterns(model: Model, tokens: Tokens, layers: Iterable[int]) -> dict[int, Float[Tensor, "head query key"]]:
    """Of an encoder-decoder model, the encoder's."""
    attending = [layer for layer in range(model.architecture.n_layers) if layer not in model.architecture.mixers]
    if without := sorted(set(layers := list(layers)) - set(attending)):
        raise InputError(f"Layer {without[0]} of {model.name} has no attention, and so no pattern.")
    config = model.module.get_submodule(model.architecture.blocks.rpartition(".")[0]).config
    ids, kernel = torch.tensor([tokens], device=model.device), config._attn_implementation
    config._attn_implementation = "eager"
    try:
        with torch.no_grad(), frozen(model.module):
            output = model.text_module(**model.plain_inputs(ids), output_attentions=True)
    finally:
        config._attn_implementation = kernel
    every = output.encoder_attentions if model.architecture.kind == "encoder-decoder" else output.attentions
    by_layer = dict(zip(attending, (own for own in every if own is not None), strict=False))
    return {layer: by_layer[layer][0].float().cpu() for layer in layers}
