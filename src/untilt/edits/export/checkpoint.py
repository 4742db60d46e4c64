"""Writes a checkpoint as a copy of the original's files, in which the edited tensors alone differ."""

import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

lazy import torch
lazy from safetensors import safe_open
lazy from safetensors.torch import load_file, save_file
lazy from torch import Tensor

from untilt.edits.changes import Affine, Change, RowDelta, WeightDelta
from untilt.edits.folding import check_foldable, fold, with_biases
from untilt.edits.lowering import Lowered
from untilt.errors import InputError
from untilt.model import Editable, oriented, saved_processor, state_key

from .sources import INDEX, Stored, companions, source_folder

SHARD_SIZE = "5GB"
# Where rounding to the nearest value holds less of a change than this, it is left to chance which way a value goes.
LEAST_HELD = 0.98
PARTS = "weight", "bias"


def write_checkpoint(model: Editable, edit: Lowered, folder: Path) -> list[Change]:
    """Gives the difference between the files that were written and the original ones."""
    switches, added = with_biases(model, edit.matrices)
    check_foldable(model, edit.matrices, added)
    paths = [*(model.site(change.point).path for change in edit.matrices), *(path for path, _ in edit.norms)]
    names = {state_key(path, part) for path in paths for part in PARTS} & dict(model.module.named_parameters()).keys()
    source, keys = _source(model, names, folder)
    old = {name: source[keys[name]].clone() for name in names}
    old |= {name: zeros.to(next(iter(old.values())).dtype) for name, zeros in added.items()}
    beside = {name: keys[name.removesuffix("bias") + "weight"] for name in added}
    keys |= {name: weight.removesuffix("weight") + "bias" for name, weight in beside.items()}
    new = dict(old)
    fold(model, edit, new, rounded=rounded)
    shards = {name: source.shard_of[beside.get(name, keys[name])] for name in new}
    for shard in set(source.shard_of.values()):
        _write_shard(
            source.folder / shard, folder / shard, {keys[one]: new[one] for one in new if shards[one] == shard}
        )
    if source.is_sharded and source.folder != folder:
        shutil.copyfile(source.folder / INDEX, folder / INDEX)
    if added:
        _switch_on(folder, switches, {keys[name]: shards[name] for name in added} if source.is_sharded else {})
    written = Stored(folder)
    return list(_differences(model, edit, old, {name: written[keys[name]] for name in new}))


def _source(model: Editable, names: set[str], folder: Path) -> tuple[Stored, dict[str, str]]:
    """The original, whose small files are copied now. A model that lives only in memory is saved first."""
    folder.mkdir()
    original = source_folder(model.module)
    if original is not None and (keys := (stored := Stored(original)).keys_of(model.module)) and names <= keys.keys():
        for file in companions(original):
            (copy := folder / file.relative_to(original)).parent.mkdir(exist_ok=True)
            shutil.copyfile(file, copy)
        if _described(saved_processor(folder, model.module.config)) != _described(model.processor):
            _write_processor(model, folder)
        return stored, keys
    model.module.save_pretrained(folder, max_shard_size=SHARD_SIZE)
    _write_processor(model, folder)
    if not (keys := Stored(folder).keys_of(model.module) or {}).keys() >= names:
        raise InputError(f"{type(model.module).__name__} stores {min(names - keys.keys())} in another form.")
    return Stored(folder), keys


def _described(processor: Any) -> tuple[Any, ...]:
    """Enough to tell a tokenizer that the user gave or changed from the one that came with the model."""
    tokenizer = getattr(processor, "tokenizer", processor)
    vocabulary = tokenizer.get_vocab() if hasattr(tokenizer, "get_vocab") else None
    return processor is None, getattr(processor, "chat_template", None), vocabulary


def _write_processor(model: Editable, folder: Path) -> None:
    try:
        model.processor.save_pretrained(folder)
    except Exception as error:  # tokenizers reports a full disk as a bare Exception
        raise OSError(f"Cannot write the tokenizer: {error}") from error


def _write_shard(source: Path, target: Path, edited: dict[str, Tensor]) -> None:
    if edited:
        with safe_open(source, "pt") as file:
            metadata = file.metadata()
        save_file(load_file(source) | edited, unfinished := target.with_suffix(".part"), metadata)
        unfinished.replace(target)
    elif source != target:
        shutil.copyfile(source, target)


def _switch_on(folder: Path, switches: set[str], shards: dict[str, str]) -> None:
    config = json.loads((file := folder / "config.json").read_text(encoding="utf-8"))
    config.get("text_config", config).update(dict.fromkeys(switches, True))
    file.write_text(json.dumps(config, indent=2), encoding="utf-8")
    if shards:
        index = json.loads((file := folder / INDEX).read_text(encoding="utf-8"))
        file.write_text(json.dumps(index | {"weight_map": index["weight_map"] | shards}, indent=2), encoding="utf-8")


def rounded(exact: Tensor, old: Tensor) -> Tensor:
    """In the type of `old`. Rounding to the nearest value would take a faint change back to where it began."""
    nearest, change = exact.to(old.dtype), exact - old.double()
    if ((nearest.double() - old.double()) * change).sum() >= LEAST_HELD * change.square().sum():
        return nearest
    other = torch.nextafter(nearest, torch.where(exact > nearest.double(), torch.inf, -torch.inf).to(nearest))
    chance = (exact - nearest.double()) / (other.double() - nearest.double())
    return torch.where(
        torch.rand(exact.shape, generator=torch.Generator().manual_seed(exact.numel())) < chance, other, nearest
    )


def _differences(model: Editable, edit: Lowered, old: dict[str, Tensor], new: dict[str, Tensor]) -> Iterator[Change]:
    for point, has_tokens in {change.point: bool(change.tokens) for change in edit.matrices}.items():
        weight, bias = (state_key(model.site(point).path, part) for part in PARTS)
        delta = oriented(model.module_at(point), new[weight].float() - old[weight].float())
        if has_tokens:
            yield RowDelta(point, torch.arange(len(delta)), delta)
        else:
            yield WeightDelta(point, delta, new[bias].float() - old[bias].float() if bias in new else 0 * delta[:, 0])
    for path, change in dict(edit.norms).items():
        (gain, shift), (old_gain, old_shift) = ([one[f"{path}.{part}"].float() for part in PARTS] for one in (new, old))
        gain = torch.where(old_gain == 0, 1, gain / old_gain)
        yield Affine(change.point, gain, shift - gain * old_shift)
