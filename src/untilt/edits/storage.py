"""The edit file: safetensors, with one JSON document in its header. No code is stored or run."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

from pydantic import BaseModel, StrictFloat, StrictStr
lazy from safetensors import SafetensorError, safe_open
lazy from safetensors.torch import save_file

from untilt.errors import InputError, first_line
from untilt.writing import staged

from .changes import CHANGES, Change
from .origin import Origin

FORMAT_VERSION = 1
FILE_NAME = "edit.safetensors"
HEADER_KEY = "untilt"

Steps = tuple[Mapping[str, Any], ...]


class _Described(BaseModel, defer_build=True):
    kind: StrictStr
    point: StrictStr


class _Step(BaseModel, defer_build=True):
    summary: StrictStr = ""
    strength: StrictFloat = 1


class _Header(BaseModel, defer_build=True):
    """What the rest of untilt relies on. Changes and steps have more keys."""

    origin: Origin
    changes: list[_Described]
    steps: list[_Step]


def save(path: Path, changes: Sequence[Change], origin: Origin, steps: Steps, *, overwrite: bool) -> Path:
    file = _file(path)
    if file.exists() and not overwrite:
        raise InputError(f"{file} exists already. Pass overwrite=True to replace it.")
    if any(change.kind not in CHANGES for change in changes):
        raise InputError("An edit file holds no code, so an edit made of your own function cannot be saved.")
    tensors: dict[str, Any] = {}
    described = []
    for index, change in enumerate(changes):
        own = change.tensors()
        tensors |= {f"{index}.{name}": tensor.detach().contiguous().clone() for name, tensor in own.items()}
        plain = {field.name: getattr(change, field.name) for field in fields(change) if field.name not in own}
        described.append({"kind": change.kind, **plain})
    header = {"format_version": FORMAT_VERSION, "origin": asdict(origin), "changes": described, "steps": steps}
    with staged(file) as unfinished:
        save_file(tensors, unfinished, metadata={HEADER_KEY: json.dumps(header, allow_nan=False)})
    return file


def load(path: Path) -> tuple[tuple[Change, ...], Origin, Steps]:
    file = _file(path)
    if not file.is_file():
        raise InputError(f"There is no edit at {file}.")
    try:
        with safe_open(file, framework="pt") as stored:
            header = json.loads(stored.metadata()[HEADER_KEY])
            tensors = {name: stored.get_tensor(name).clone() for name in stored.keys()}  # noqa: SIM118
        if header["format_version"] > FORMAT_VERSION or any(part["kind"] not in CHANGES for part in header["changes"]):
            raise InputError(f"{file} was saved by a newer untilt. Upgrade to open it.")
        origin = _Header.model_validate(header).origin
        changes = tuple(_change(index, part, tensors) for index, part in enumerate(header["changes"]))
        return changes, origin, tuple(header["steps"])
    except InputError:
        raise
    except (SafetensorError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{file} is damaged, or is not an untilt edit: {first_line(error)}") from None


def _change(index: int, described: dict[str, Any], tensors: dict[str, Any]) -> Change:
    change = CHANGES[described.pop("kind")]
    own = {field.name: tensors[f"{index}.{field.name}"] for field in fields(change) if field.name not in described}
    if not all(tensor.isfinite().all() for tensor in own.values()):
        raise TypeError("it holds values that are not finite")
    return change(**described, **own)


def _file(path: Path) -> Path:
    return path if path.suffix == ".safetensors" else path / FILE_NAME
