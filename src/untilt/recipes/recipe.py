"""The recipe: a model, a bias, the edits to fit and the guard."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from untilt.biases import Subjects
from untilt.data.files import read_text
from untilt.data.source import BUNDLED, BUNDLED_PREFIX, Source, locate
from untilt.errors import InputError, suggest
from untilt.locators.locate import Locate
from untilt.model import Checkpoint
from untilt.settings import Settings
from untilt.verify.guard import Guard, GuardOrSwitch

from .steps import AnyBias, Step, anchored
from .yaml_text import check_length, parse_yaml, write_yaml

MAX_BYTES_A_CHARACTER = 4
# What a bare string stands for under each of these keys.
SHORTHANDS = {
    "model": "name",
    "fit": "path",
    "test": "path",
    "text": "path",
    "templates": "path",
    "train": "path",
    "names": "path",
    "extra": "path",
    "instructions": "path",
    "edits": "method",
}


def bundled_recipes() -> dict[str, Path]:
    """A wheel has them beside the data. In a clone they are at the top."""
    folder = BUNDLED / "recipes" if (BUNDLED / "recipes").is_dir() else BUNDLED.parents[2] / "recipes"
    return {file.relative_to(folder).with_suffix("").as_posix(): file for file in sorted(folder.rglob("*.yaml"))}


def bundled_recipe(name: str) -> Path:
    name, known = name.removeprefix(BUNDLED_PREFIX).removesuffix(".yaml"), bundled_recipes()
    if name not in known:
        raise InputError(f"No bundled recipe is named '{name}'. {suggest(name, known)}")
    return known[name]


def _longhand(key: str) -> Any:
    return lambda given: {SHORTHANDS[key]: os.fspath(given)} if isinstance(given, str | os.PathLike) else given


class Recipe(Settings):
    """What to measure or edit. Relative paths start at the recipe's folder."""

    model: Annotated[Checkpoint, BeforeValidator(_longhand("model"), json_schema_input_type=Checkpoint | str)]
    """A hub name or a folder."""
    bias: AnyBias
    """The kind of bias, and its examples."""
    edits: list[Step] = Field([], max_length=32)
    """Up to 32, applied in order, each fitted on the model as edited so far."""
    guard: GuardOrSwitch = Guard()
    """The limit on damage. `false` lifts it."""
    locate: Locate = Locate()
    """What `edit locate` looks at."""
    seed: int = Field(0, ge=0, lt=2**32)
    """Decides samples, splits and the order of training."""

    @model_validator(mode="after")
    def _methods_suit_the_bias(self) -> Self:
        for step in self.edits:
            step.check_capabilities(*(step.bias or self.bias).bias_classes)
        sections = [self.bias, *(step.bias for step in self.edits if step.bias)]
        if not set.intersection(*({bias.model_class for bias in section.bias_classes} for section in sections)):
            raise ValueError("the biases need different models: one a classifier, and another a language model.")
        if any(getattr(section, "separately", False) for section in sections):
            if len(self.edits) > 1 or len(sections) > 1 or (self.bias.fit and self.bias.test):
                raise ValueError("`separately` goes with one edit and one set of facts.")
            if self.edits and Subjects not in self.edits[0].requires:
                raise ValueError("`separately` needs the method rome or memit.")
        return self

    @property
    def separately(self) -> bool:
        return getattr(self.bias, "separately", False)

    @classmethod
    def read(cls, path: str | os.PathLike[str], overrides: Sequence[str] = ()) -> Recipe:
        """Reads a YAML file, or `bundled:NAME`. Each override is `dotted.key=value`."""
        name = os.fspath(path)
        file = bundled_recipe(name) if name.startswith(BUNDLED_PREFIX) else locate(name)
        check_length(file.stat().st_size // MAX_BYTES_A_CHARACTER, file.name)
        given = parse_yaml(read_text(file), file.name)
        if not isinstance(given, dict):
            raise InputError(f"{file.name} is not a recipe: it should have the keys model, bias and edits.")
        for override in overrides:
            _override(given, override, file.parent)
        try:
            return cls.parse(given).anchored(file.parent)
        except InputError as error:
            raise InputError(f"{file.name}: {error}") from None

    def anchored(self, folder: Path) -> Recipe:
        """The same recipe, with relative paths taken from `folder`."""
        name = self.model.name
        if name.startswith((".", "~")) or os.path.isdir(folder / name):  # noqa: PTH112, it bears any name
            name = str((folder / Path(name).expanduser()).resolve())
        update = {
            "model": self.model.model_copy(update={"name": name}),
            "bias": self.bias.anchored(folder),
            "edits": [anchored(step, folder) for step in self.edits],
            "guard": self.guard.model_copy(
                update={key: value.anchored(folder) for key, value in self.guard if isinstance(value, Source)}
            ),
        }
        return self.model_copy(update=update)

    def to_yaml(self) -> str:
        """Every key with its value, defaults included."""
        return write_yaml(
            self.model_dump(mode="json", exclude_none=True) | {"guard": self.guard.model_dump(mode="json")}
        )


def _override(recipe: dict[str, Any], override: str, folder: Path) -> None:
    dotted, equals, text = override.partition("=")
    if not equals or not dotted:
        raise InputError(f"--set takes key=value, as in bias.fit.limit=200, not '{override}'.")
    keys = dotted.strip().split(".")
    # YAML would take `Answer:` for a mapping, and `No. #1` for a comment.
    is_prose = bool(re.search(r":( |$)| #", text)) and not text.startswith(("{", "[", "'", '"'))
    if keys[-1] == "template" and not text.startswith(("'", '"')):
        is_prose, text = True, text.replace("\\n", "\n")
    value = text if is_prose else parse_yaml(text, f"--set {dotted}")
    if keys[-1] in {*SHORTHANDS, *SHORTHANDS.values()} - {"edits", "method"} and isinstance(value, str):
        with suppress(OSError):
            if Path(value).exists() and not (folder / value).exists():  # as the shell completed it
                value = str(Path(value).resolve())
    holder: Any = recipe
    for depth, key in enumerate(keys):
        if isinstance(holder, list) and not (key.isdigit() and int(key) < len(holder)):
            raise InputError(f"--set {dotted}: '{keys[depth - 1]}' has {len(holder)} entries, counted from 0.")
        slot: Any = int(key) if isinstance(holder, list) else key
        if depth == len(keys) - 1:
            holder[slot] = value
            return
        inner = holder[slot] if isinstance(holder, list) else holder.get(slot)
        shorthand = keys[depth - 1] if isinstance(holder, list) else key
        inner = _longhand(shorthand)(inner) if shorthand in SHORTHANDS else inner
        # A copy, because a YAML alias may share this part with another.
        holder[slot] = inner.copy() if isinstance(inner, dict | list) else {}
        holder = holder[slot]
