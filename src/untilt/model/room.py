"""How much of a pass fits on an accelerator, beside the weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

lazy import torch
lazy from torch import Tensor

CPU_TOKENS, MOST_TOKENS, LEAST_TOKENS = 1024, 16384, 128
# The rest is for logits, the edit, statistics in passing, and what the allocator cannot use.
SHARE_FOR_ACTIVATIONS = 0.4


def inner_width(config: Any) -> int:
    text = config.get_text_config(decoder=True)
    width = getattr(text, "intermediate_size", None) or 4 * text.hidden_size
    return width if isinstance(width, int) else max(width)


def bytes_a_token(config: Any, element_size: int) -> int:
    """What a backward pass through every layer keeps. Norms keep theirs in float32."""
    text = config.get_text_config(decoder=True)
    width = text.hidden_size
    return text.num_hidden_layers * ((5 * width + 3 * inner_width(config)) * element_size + 8 * width)


def accelerator_tokens(config: Any, element_size: int, spare: int) -> int:
    """It depends on the card and not on what is free now, so that every process makes the same batches."""
    return min(max(int(SHARE_FOR_ACTIVATIONS * spare / bytes_a_token(config, element_size)), LEAST_TOKENS), MOST_TOKENS)


def token_budget(model: Any) -> int:
    """A CPU is fastest while a layer's activations stay in its cache. An accelerator wants all that fits."""
    if (device := model.device).type == "cpu":
        return CPU_TOKENS
    if not hasattr(model, "memo"):  # a classifier
        return MOST_TOKENS
    if (key := ("tokens", device)) not in model.memo:
        weights = sum(weight.nbytes for weight in model.module.parameters() if weight.device == device)
        model.memo[key] = accelerator_tokens(model.module.config, model.dtype.itemsize, capacity(device) - weights)
    return model.memo[key]


def capacity(device: torch.device) -> int:
    if device.type == "mps":
        return torch.mps.recommended_max_memory()
    backend = torch.get_device_module(device)
    share = torch.cuda.get_per_process_memory_fraction(device.index) if device.type == "cuda" else 1
    return int(share * backend.get_device_properties(device).total_memory)


def is_out_of_memory(error: BaseException) -> bool:
    """MPS has no exception of its own for it."""
    return isinstance(error, torch.OutOfMemoryError) or "MPS backend out of memory" in str(error)


@contextmanager
def sparing_the_card(model: Any, tokens: int) -> Iterator[None]:
    """Keeps what the backward pass needs on the CPU, if one example is over the budget or weights are offloaded.

    Computing it again would not do: by then the hooks of the pass are gone.
    """
    weights = [] if model.device.type == "cpu" or not torch.is_grad_enabled() else [*model.module.parameters()]
    if not weights or (tokens <= 1.5 * token_budget(model) and not any(weight.is_meta for weight in weights)):
        yield
        return
    resident = {weight.untyped_storage().data_ptr() for weight in weights if not weight.is_meta}

    def pack(tensor: Tensor) -> tuple[torch.device, Tensor]:
        return (
            tensor.device,
            tensor.detach() if tensor.untyped_storage().data_ptr() in resident else tensor.detach().cpu(),
        )

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda packed: packed[1].to(packed[0])):
        yield
