"""The run folder. It appears whole, or not at all."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.metadata import version
from itertools import count
from pathlib import Path
from typing import Any

from untilt.data.files import read_text
from untilt.edits.edit import Edit
from untilt.edits.export.export import Exported, Format, check_destination
from untilt.edits.folding import check_needs_no_hooks
from untilt.edits.origin import Origin
from untilt.errors import GuardError, InputError
from untilt.model import Checkpoint, Model, generate, load
from untilt.report.drawable import Drawable
from untilt.report.findings import is_findings
from untilt.report.wording import failures
from untilt.writing import check_writable, is_vacant, staged

from .recipe import Recipe
from .shipping import Shipment, at_every_token

FORMAT_VERSION = 1
REPORTS = "report.json", "locate.json"
FILES = {*REPORTS, "recipe.yaml", "report.html", "edit.safetensors"}


@dataclass(frozen=True, eq=False, repr=False)
class Run(Drawable):
    """What a recipe came to."""

    recipe: Recipe
    report: dict[str, Any]
    """The contents of `report.json` or `locate.json`."""
    edit: Edit | None = None

    def to_json(self) -> dict[str, Any]:
        return self.report

    def check_guard(self) -> None:
        """Raises `GuardError` if the guard failed."""
        guard = self.report.get("guard")
        if guard and not guard["passed"]:
            raise GuardError(f"The guard failed. {failures(self.report)} Use a weaker edit, or change the guard.")

    def save(self, folder: str | os.PathLike[str], *, force: bool = False) -> None:
        """Writes a run folder. With `force` it replaces an earlier run."""
        target = Path(folder)
        check_run_folder(target, force)
        stamped = {"format_version": FORMAT_VERSION, "untilt": version("untilt"), **self.report}
        with staged(target, replace=force) as unfinished:
            unfinished.mkdir()
            (unfinished / "recipe.yaml").write_text(self.recipe.to_yaml(), encoding="utf-8")
            (unfinished / ("locate.json" if is_findings(self.report) else "report.json")).write_text(
                json.dumps(stamped, indent=1, allow_nan=False), encoding="utf-8"
            )
            (unfinished / "report.html").write_text(self.to_html(), encoding="utf-8")
            if self.edit is not None:
                self.edit.save(unfinished)

    @classmethod
    def open(cls, folder: str | os.PathLike[str]) -> Run:
        """Reads a run folder of this or any earlier release."""
        path = Path(folder)
        file = next((path / name for name in REPORTS if (path / name).is_file()), None)
        if file is None:
            raise InputError(f"{path} is not a run folder. `edit apply` writes one.")
        try:
            report = json.loads(read_text(file))
            newer = report["format_version"] > FORMAT_VERSION
        except json.JSONDecodeError, KeyError, TypeError:
            raise InputError(f"{file} is damaged.") from None
        if newer:
            raise InputError(f"{path} was written by a newer untilt. Upgrade to open it.")
        return cls(Recipe.read(path / "recipe.yaml"), report, Edit.load(path) if "after" in report else None)

    def check_export(self, folder: str | os.PathLike[str], *, format: str = "hf", ignore_guard: bool = False) -> None:
        """Refuses what can be refused without loading the model."""
        if not self._edit().changes:
            raise InputError("This run made no edit, so there is nothing to export.")
        if not ignore_guard:
            self.check_guard()
        if not (format == "gguf" and at_every_token(self._edit().changes)):
            check_needs_no_hooks(self._edit().changes)
        check_destination(Path(folder))

    def export(
        self,
        folder: str | os.PathLike[str],
        model: Any = None,
        *,
        format: Format = "hf",
        any_weights: bool = False,
        ignore_guard: bool = False,
    ) -> Exported:
        """Writes the edited model as a checkpoint, a PEFT adapter or a GGUF file, with a model card.

        An adapter gets the least rank that serves. Whatever is not exactly the edit is measured again on the recipe's
        examples, and refused unless it earns the same verdict.
        """
        self.check_export(folder, format=format, ignore_guard=ignore_guard)
        target = load(model or self.load_model(in_memory=True))
        self._edit().origin.check(Origin.of(target), any_weights=any_weights)
        return Shipment(self.recipe, self.report, target, ignore_guard).export(
            self._edit().changes, Path(folder), format
        )

    def generate(
        self, prompt: str, model: Any = None, *, max_new_tokens: int = 40, chat: bool = True, any_weights: bool = False
    ) -> tuple[str, str]:
        """The model's greedy reply before and after the edit."""
        if not prompt.strip():
            raise InputError("The prompt is empty.")
        with self._edit().applied(model or self.load_model(), any_weights=any_weights) as edited:
            if not isinstance(edited, Model):
                raise InputError(f"{edited.name} is a classifier, so it cannot generate text.")
            chat = chat and edited.text.is_chat
            tokens = edited.text.chat_tokens([prompt]) if chat else edited.text.encode([prompt])
            with edited.unedited():
                [before] = generate(edited, tokens, max_new_tokens)
            return before, generate(edited, tokens, max_new_tokens)[0]

    def load_model(
        self,
        name: str | None = None,
        trust_remote_code: bool = False,
        *,
        device: str | None = None,
        in_memory: bool = False,
    ) -> Model:
        """The recipe's model, placed as it was and in the run's dtype, or a copy of it that now lies under `name`.

        Args:
            in_memory: Whether to take the CPU, if that placement would offload weights.
        """
        settings = self.recipe.model.where_possible().model_dump() | ({"name": name, "revision": None} if name else {})
        settings |= (
            {"dtype": self.report["model"]["dtype"]} if settings["dtype"] == "auto" and "model" in self.report else {}
        )
        settings |= {"device": device, "device_map": None, "max_memory": None} if device else {}
        model = Checkpoint.parse(settings).load(trust_remote_code)
        if in_memory and any(weight.is_meta for weight in model.module.parameters()):
            del model
            return self.load_model(name, trust_remote_code, device="cpu")
        return model

    def _edit(self) -> Edit:
        if self.edit is None:
            raise InputError("This run holds no edit. `edit apply` makes one.")
        return self.edit


def check_run_folder(folder: Path, force: bool) -> None:
    if not is_vacant(folder):
        names = {entry.name for entry in folder.iterdir()} if folder.is_dir() else set()
        if names - FILES or not names & set(REPORTS):
            raise InputError(
                f"{folder} holds files that no run wrote, so it will not be replaced. Choose another --out."
            )
        if not force:
            raise InputError(f"{folder} holds a run already. Choose another --out, or replace it with --force.")
    check_writable(folder)


@contextmanager
def fresh_run_folder(name: str) -> Iterator[Path]:
    """It is made at once, so that a run which starts meanwhile takes another. It goes again if it stays empty."""
    check_writable(Path("runs", name))
    Path("runs").resolve().mkdir(parents=True, exist_ok=True)
    for number in count(1):
        with suppress(FileExistsError):
            (folder := Path("runs", name if number == 1 else f"{name}-{number}")).mkdir()
            break
    try:
        yield folder
    finally:
        with suppress(OSError):
            folder.rmdir()
