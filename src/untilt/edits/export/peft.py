"""Writes weight edits as a PEFT LoRA adapter, exactly."""

from __future__ import annotations

from collections.abc import Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any, NamedTuple

lazy import peft
lazy import torch
lazy import transformers
lazy from jaxtyping import Float
lazy from safetensors.torch import save_file
lazy from torch import Tensor

from untilt.edits.changes import Change, WeightDelta
from untilt.edits.folding import check_foldable, folded
from untilt.edits.lowering import Lowered
from untilt.errors import InputError
from untilt.model import Editable, matrix


class Factors(NamedTuple):
    down: Float[Tensor, "rank input"]
    up: Float[Tensor, "output rank"]
    bias: Float[Tensor, "output"]


def write_adapter(model: Editable, edit: Lowered, folder: Path) -> Any:
    """Gives a copy of the model with the adapter loaded from `folder`."""
    if edit.norms:
        raise InputError("This edit changes a LayerNorm, which an adapter cannot. Export a checkpoint.")
    if not (changes := edit.matrices):
        raise InputError("This edit changes nothing, so there is no adapter to write.")
    check_foldable(model, changes, [f"{model.site(change.point).path}.bias" for change in changes])
    points = list(dict.fromkeys(change.point for change in changes))
    modules = {model.site(point).path: model.module_at(point) for point in points}
    found = {
        path: _factors(module, [change for change in changes if change.point == point])
        for point, (path, module) in zip(points, modules.items(), strict=True)
    }
    has_bias, tensors = any(factors.bias.any() for factors in found.values()), dict[str, Any]()
    for path, (down, up, bias) in found.items():
        named = {"lora_A.weight": down, "lora_B.weight": up} | ({"lora_B.bias": bias} if has_bias else {})
        if isinstance(modules[path], torch.nn.Embedding):
            named = {"lora_embedding_A": up.T, "lora_embedding_B": down.T}
        tensors |= {f"base_model.model.{path}.{name}": value.float().contiguous() for name, value in named.items()}
    ranks = {path: len(factors.down) for path, factors in found.items()}
    own = type(model.module)
    peft.LoraConfig(
        base_model_name_or_path=model.name,
        auto_mapping={"base_model_class": own.__name__, "parent_library": own.__module__},
        task_type="CAUSAL_LM" if own.__name__.endswith(("ForCausalLM", "LMHeadModel")) else None,
        target_modules=list(ranks),
        rank_pattern=ranks,
        alpha_pattern=ranks,  # so that the scale α/r is 1
        lora_bias=has_bias,
        fan_in_fan_out=any(isinstance(module, transformers.Conv1D) for module in modules.values()),
        inference_mode=True,
    ).save_pretrained(str(folder))
    save_file(tensors, folder / "adapter_model.safetensors", metadata={"format": "pt"})
    return peft.PeftModel.from_pretrained(deepcopy(model.module), folder)


def _factors(module: Any, changes: Sequence[Change]) -> Factors:
    shifts = [change.bias for change in changes if isinstance(change, WeightDelta) and not change.weight.any()]
    if (own := [factors for change in changes if (factors := change.lora())]) and len(own + shifts) == len(changes):
        down, up = map(torch.cat, zip(*own, strict=True))
        return Factors(down, up.T, sum(shifts, up.new_zeros(up.shape[1])))
    weight = matrix(module).detach().cpu().double()
    edited, bias = folded(changes, weight, weight.new_zeros(len(weight)))
    delta = edited - weight
    # An ablation changes a few columns, and an edit of embeddings a few rows. A dense change keeps its full rank.
    rows, columns = (delta.any(axis).nonzero()[:, 0] if delta.any() else torch.zeros(1).long() for axis in (1, 0))
    if len(columns) < len(rows):
        return Factors(torch.nn.functional.one_hot(columns, delta.shape[1]), delta[:, columns], bias)
    return Factors(delta[rows], torch.nn.functional.one_hot(rows, len(delta)).T, bias)
