"""Writes a GGUF file for llama.cpp and Ollama: a LoRA adapter, or a control vector."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

lazy import gguf
lazy import torch
lazy from torch import Tensor

from untilt.edits.changes import Affine, Change
from untilt.edits.lowering import Lowered
from untilt.errors import InputError
from untilt.model import MLP_POST, RESID_POST, RESID_PRE, Editable, Z, point

from .factors import as_change, without_constants

ADAPTER, CONTROL_VECTOR = "adapter.gguf", "control-vector.gguf"
# llama.cpp's name for each `model_type` whose converter leaves these two matrices as they are.
ARCHITECTURES = {
    **{name: name for name in ("llama", "qwen2", "qwen3", "gemma", "gemma2", "phi3", "olmo2", "gpt2", "granite")},
    "mistral": "llama",
    "mixtral": "llama",
    "qwen2_moe": "qwen2moe",
    "qwen3_moe": "qwen3moe",
    "phi": "phi2",
    "gemma3_text": "gemma3",
    "gemma4_text": "gemma4",
    "gpt_neox": "gptneox",
    "gpt_oss": "gpt-oss",
    "qwen2_5_vl_text": "qwen2vl",
    "qwen3_vl_text": "qwen3vl",
    "qwen3_5_text": "qwen35",
    "lfm2": "lfm2",
}
MATRICES = {Z: "attn_output", MLP_POST: "ffn_down"}


def architecture_name(config: Any) -> str:
    if (kind := config.get_text_config(decoder=True).model_type) not in ARCHITECTURES:
        raise InputError(f"untilt writes no GGUF for a {kind} model. Export a checkpoint, and convert that.")
    return ARCHITECTURES[kind]


def is_control_vector(changes: Sequence[Change]) -> bool:
    """Whether all only add constants to the residual stream."""
    return all(
        isinstance(change, Affine) and change.point.endswith((RESID_PRE, RESID_POST)) and bool((change.gain == 1).all())
        for change in changes
    )


def write_lora(model: Any, edit: Lowered, folder: Path) -> list[Change]:
    """Gives what the file holds."""
    writer = gguf.GGUFWriter(folder / ADAPTER, architecture_name(model.module.config))
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", 0)  # then the scale is the user's alone, whatever the rank
    found, names = without_constants(model, edit), {}
    for name in found:
        _, layer, site = name.split(".", 2)
        if site == Z and int(layer) in model.architecture.mixers:
            raise InputError(f"The edit at {name} is in a layer without attention, whose matrix GGUF stores otherwise.")
        names[name] = [f"blk.{layer}.{MATRICES[site]}.weight.lora_{side}" for side in "ab"]
    tensors = {
        key: own for name, (down, up) in found.items() for key, own in zip(names[name], (down, up.T), strict=True)
    }
    written = _written(writer, tensors, folder / ADAPTER)
    return [as_change(model, name, written[first], written[second].T) for name, (first, second) in names.items()]


def write_control_vector(model: Editable, changes: Sequence[Any], folder: Path) -> list[Change]:
    directions: dict[int, Tensor] = {}
    for change in changes:
        if (layer := int(change.point.split(".")[1]) - change.point.endswith(RESID_PRE)) < 1:
            raise InputError("llama.cpp adds no control vector below the output of layer 1. Steer at a later layer.")
        directions[layer] = directions.get(layer, 0) + change.shift.float()
    writer = gguf.GGUFWriter(folder / CONTROL_VECTOR, "controlvector")
    writer.add_string("controlvector.model_hint", architecture_name(model.module.config))
    writer.add_uint32("controlvector.layer_count", len(directions))
    written = _written(
        writer, {f"direction.{layer}": own for layer, own in directions.items()}, folder / CONTROL_VECTOR
    )
    return [
        Affine(point(int(name.split(".")[1]), RESID_POST), torch.ones_like(shift), shift)
        for name, shift in written.items()
    ]


def _written(writer: Any, tensors: dict[str, Tensor], file: Path) -> dict[str, Tensor]:
    file.parent.mkdir(exist_ok=True)
    for name, tensor in tensors.items():
        writer.add_tensor(name, tensor.contiguous().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return {stored.name: torch.tensor(stored.data) for stored in gguf.GGUFReader(file).tensors}
