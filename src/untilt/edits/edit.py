"""The edit: an immutable value that can be applied, undone, composed, saved and exported."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

lazy import torch
lazy from torch import Tensor

from untilt.edits import storage
from untilt.edits.export.export import Exported, Format, export
from untilt.errors import InputError
from untilt.model import Editable, Hook, Model, Prompt, Query, load
from untilt.model.cache import tokens_of
from untilt.model.runner import Batch, activations, by_example
from untilt.report.wording import counted

from .changes import Change, Gated, Intervention, attached
from .folding import folding_state_dict
from .lens import LensHooks, fwd_hooks
from .origin import Origin


@dataclass(frozen=True, eq=False, repr=False)
class Edit:
    """Changes at hook points. `first + second` applies both, in that order, and `0.5 * edit` is half as strong."""

    changes: tuple[Change, ...]
    origin: Origin
    steps: tuple[Mapping[str, Any], ...] = ()
    """How it was made, as JSON: for each method its `settings`, a `summary`, and what it found."""

    @classmethod
    def of(cls, model: Editable, changes: Iterable[Change], *steps: Mapping[str, Any]) -> Edit:
        return cls(tuple(change.to("cpu") for change in changes), Origin.of(model), steps)

    @classmethod
    def of_functions(cls, model: Any, functions: Mapping[str, Hook]) -> Edit:
        """An edit made of your own functions, by hook point. Each gets the activation and its `Layout`."""
        target = load(model)
        for point in functions:
            target.module_at(point)
        step = {"settings": {"method": "functions"}, "summary": f"Ran functions at {', '.join(functions)}."}
        return cls.of(target, [Intervention(point, function) for point, function in functions.items()], step)

    def __repr__(self) -> str:
        summaries = " ".join(
            step.get("summary", "") + (f" Scaled by {step['strength']:g}." if "strength" in step else "")
            for step in self.steps
        )
        return f"Edit({counted(len(self.changes), 'change')} to {self.origin.name}. {summaries})"

    def __add__(self, later: Edit) -> Edit:
        if not isinstance(later, Edit):
            return NotImplemented
        self.origin.check(later.origin)
        return Edit(self.changes + later.changes, self.origin, self.steps + later.steps)

    def __radd__(self, nothing: int) -> Edit:
        """For `sum(edits)`."""
        return self if nothing == 0 else NotImplemented

    def __mul__(self, strength: float) -> Edit:
        if not math.isfinite(strength):
            raise InputError(f"An edit cannot be scaled by {strength}.")
        steps = tuple({**step, "strength": step.get("strength", 1) * strength} for step in self.steps)
        return Edit(tuple(change.scaled(strength) for change in self.changes), self.origin, steps)

    __rmul__ = __mul__

    @contextmanager
    def applied(self, model: Any, *, any_weights: bool = False) -> Iterator[Any]:
        """Edits the model until the block ends. Only hooks are added, so it is bit-identical afterwards.

        Args:
            model: What `untilt.load` returned, or the transformers model itself.
            any_weights: Whether to accept a model of the same shape that the edit was not fitted on.
        """
        target = load(model)
        self.origin.check(Origin.of(target), any_weights=any_weights)
        with attached(target, self.changes), folding_state_dict(target):
            yield target

    def gate_opens(self, model: Any, prompts: str | Iterable[str]) -> list[bool]:
        """For each prompt, whether the edit would act on it. Prompts are taken as they are, with no chat template."""
        target = Model.required(load(model), "gate_opens")
        encoded = tokens_of(target, [prompts] if isinstance(prompts, str) else list(prompts))
        if not all(isinstance(change, Gated) for change in self.changes):
            return [True] * len(encoded)
        gates: list[Any] = list(self.changes)
        queries = [Query((Prompt(tokens, len(tokens) - 1),)) for tokens in encoded]

        def work(batch: Batch) -> Tensor:
            streams = activations(target, batch, [gate.point for gate in gates], batch.last_slots())
            return torch.stack([gate.opens(streams[gate.point]).cpu() for gate in gates]).any(0)

        return by_example(target, queries, work).tolist() if gates else [False] * len(encoded)

    def fwd_hooks(self) -> LensHooks:
        """For TransformerLens's `run_with_hooks` and `hooks`. Steering acts on each row's last column."""
        return fwd_hooks(self.changes)

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> Path:
        """Writes `edit.safetensors` into the folder `path`, or writes `path` itself if it ends in `.safetensors`."""
        return storage.save(Path(path), self.changes, self.origin, self.steps, overwrite=overwrite)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Edit:
        """Opens what `save` wrote, or a run folder."""
        return cls(*storage.load(Path(path)))

    def export(
        self,
        model: Any,
        folder: str | os.PathLike[str],
        *,
        format: Format = "hf",
        any_weights: bool = False,
        card: str = "",
    ) -> Exported:
        """Writes a checkpoint, a PEFT adapter or a GGUF file, and reads it back to check that it holds the edit."""
        target = load(model)
        self.origin.check(Origin.of(target), any_weights=any_weights)
        return export(target, self.changes, Path(folder), card, format)
