"""The files that a model was loaded from, and which stored tensor is which of its weights."""

import json
import re
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any

lazy import torch
lazy from huggingface_hub import snapshot_download
lazy from safetensors import safe_open
lazy from torch import Tensor

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
# What belongs to a model. Its folder may also hold logs, an optimiser, or the unedited weights in another format.
COMPANIONS = (
    *(
        "config.json",
        "generation_config.json",
        "*processor_config.json",
        "chat_template.*",
        "additional_chat_templates/*",
    ),
    *("tokenizer*", "special_tokens_map.json", "added_tokens.json", "vocab.*", "merges.txt", "tekken.json"),
    *(
        "*.model",
        "*.spm",
        "*.tiktoken",
        "qformer_tokenizer/*",
        "configuration_*.py",
        "modeling_*.py",
        "tokenization_*.py",
    ),
    *("LICEN[SC]E*", "licen[sc]e*", "NOTICE*", "USE_POLICY*"),
)


def revision_of(module: Any) -> str | None:
    return getattr(module.config, "_commit_hash", None)


def source_folder(module: Any) -> Path | None:
    """For a hub model, the commit that was loaded. Files such as its licence are fetched now."""
    name = str(module.name_or_path)
    if name and Path(name).is_dir():
        return Path(name)
    with suppress(OSError, ValueError):
        return (
            Path(snapshot_download(name, revision=revision_of(module), allow_patterns=[*COMPANIONS], max_workers=1))
            if name
            else None
        )
    return None


def companions(folder: Path) -> list[Path]:
    return sorted({file for pattern in COMPANIONS for file in folder.glob(pattern) if file.is_file()})


class Stored:
    """The safetensors files of a folder. No more than one tensor is read at a time."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.shard_of = folder, dict[str, str]()
        self.is_sharded = not (folder / WEIGHTS).is_file() and (folder / INDEX).is_file()
        if self.is_sharded:
            self.shard_of = json.loads((folder / INDEX).read_text(encoding="utf-8"))["weight_map"]
        elif (folder / WEIGHTS).is_file():
            with safe_open(folder / WEIGHTS, "pt") as file:
                self.shard_of = dict.fromkeys(file.keys(), WEIGHTS)

    def __getitem__(self, key: str) -> Tensor:
        with safe_open(self.folder / self.shard_of[key], "pt") as file:
            return file.get_tensor(key)

    def keys_of(self, module: Any) -> dict[str, str] | None:
        """The stored name of each parameter that has one, or None if the model is no longer what was stored.

        transformers renames and fuses tensors as it loads them, so they are known by their endings and their values.
        """
        alike, found = defaultdict[tuple[str, ...], list[str]](list), {}
        for key in self.shard_of:
            alike[_ending(key)].append(key)
        for name, weight in module.named_parameters():
            if not (candidates := alike[_ending(name)]) or weight.is_meta:
                continue
            for key in sorted(candidates, key=lambda key: not (name.endswith(key) or key.endswith(name))):
                if torch.equal(self[key].to(weight), weight):
                    found[name] = key
                    break
            else:
                return None
        return found or None


def _ending(name: str) -> tuple[str, ...]:
    return *re.findall(r"\.(\d+)(?=\.)", f".{name}"), *name.split(".")[-2:]
