"""Models whose layers are not all alike: hybrids, and those with heads of several sizes. No weights are needed."""

from typing import Any

lazy import torch
lazy import transformers

from untilt.errors import InputError

ATTENTION = {"full_attention", "sliding_attention", "chunked_attention"}
# What stands where the attention's output matrix would: linear attention, a short convolution, or a state space.
OUTPUTS = ("linear_attn.out_proj", "conv.out_proj", "mamba.out_proj")


def skeleton(config: Any, class_name: str) -> Any:
    """The model without its weights."""
    with torch.device("meta"):
        return getattr(transformers, class_name)(config)


def is_uniform(config: Any) -> bool:
    text = config.get_text_config(decoder=True)
    kinds = getattr(text, "layer_types", None) or getattr(text, "layers_block_type", None) or ()
    return set(kinds) <= ATTENTION and not text.model_type.startswith("gemma4")


def mixers_and_widths(
    config: Any, class_name: str, blocks: str, attention: str, heads: int
) -> tuple[dict[int, str], tuple[int, ...]]:
    """The output matrix of each layer that has no attention, and the width of what every layer's reads."""
    mixers, widths = dict[int, str](), []
    for layer, block in enumerate(skeleton(config, class_name).get_submodule(blocks)):
        parts = dict(block.named_modules())
        path = next((path for path in (attention, *OUTPUTS) if path in parts), None)
        if path is None or parts[path].in_features % heads:
            raise InputError(f"The architecture {class_name} is not supported: untilt finds no heads in layer {layer}.")
        mixers |= {layer: path} if path != attention else {}
        widths.append(parts[path].in_features)
    return mixers, tuple(widths)
