"""Writes a LoRA adapter that PEFT, vLLM and llama.cpp's converter read alike: one rank, a scale of one, no bias."""

from pathlib import Path

lazy import peft
lazy import torch
lazy import transformers
lazy from safetensors.torch import load_file, save_file
lazy from torch import Tensor

from untilt.edits.changes import Change
from untilt.edits.lowering import Lowered
from untilt.model import Editable

from .factors import as_change, without_constants
from .sources import revision_of

FILE = "adapter_model.safetensors"


def write_adapter(model: Editable, edit: Lowered, folder: Path) -> list[Change]:
    """Gives what the files hold."""
    found, tensors, own = without_constants(model, edit), dict[str, Tensor](), type(model.module)
    rank = max(len(down) for down, _ in found.values())
    for point, factors in found.items():
        down, up = (torch.nn.functional.pad(factor, (0, 0, 0, rank - len(factor))) for factor in factors)
        tensors |= dict(zip(_names(model, point), (up, down.T) if _embeds(model, point) else (down, up.T), strict=True))
    peft.LoraConfig(
        # The author's folders stay private.
        base_model_name_or_path=Path(model.name).name if Path(model.name).is_absolute() else model.name,
        revision=revision_of(model.module),
        auto_mapping={"base_model_class": own.__name__, "parent_library": own.__module__},
        task_type="CAUSAL_LM" if own.__name__.endswith(("ForCausalLM", "LMHeadModel")) else None,
        target_modules=[model.site(point).path for point in found],
        r=rank,
        lora_alpha=rank,
        fan_in_fan_out=any(isinstance(model.module_at(point), transformers.Conv1D) for point in found),
        inference_mode=True,
    ).save_pretrained(str(folder))
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / FILE, {"format": "pt"})
    config, written = peft.LoraConfig.from_pretrained(str(folder)), load_file(folder / FILE)
    changes = []
    for point in found:
        first, second = (written[name].clone() for name in _names(model, point))
        down, up = (second.T, first) if _embeds(model, point) else (first, second.T)
        changes.append(as_change(model, point, down, up * (config.lora_alpha / config.r)))
    return changes


def _embeds(model: Editable, point: str) -> bool:
    return isinstance(model.module_at(point), torch.nn.Embedding)


def _names(model: Editable, point: str) -> list[str]:
    form = "lora_embedding_{}" if _embeds(model, point) else "lora_{}.weight"
    return [f"base_model.model.{model.site(point).path}.{form.format(side)}" for side in "AB"]
