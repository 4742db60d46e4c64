"""The recipe: a model, a bias, the edits to fit and the guard."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import reduce
from operator import or_
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Self

from pydantic import BeforeValidator, Field, create_model, model_validator

from untilt.biases import BIASES
from untilt.data.files import read_text
from untilt.data.source import locate
from untilt.errors import InputError
from untilt.locators.locate import Locate
from untilt.methods import METHODS
from untilt.methods.method import Method
from untilt.model.loading import Checkpoint
from untilt.recipes.examples import BiasSection
from untilt.recipes.yaml_text import parse_yaml, write_yaml
from untilt.settings import Settings
from untilt.verify.guard import Guard, GuardOrSwitch

# What a bare string stands for under each of these keys.
SHORTHANDS = {
    "model": "name",
    "fit": "path",
    "test": "path",
    "text": "path",
    "templates": "path",
    "train": "path",
    "edits": "method",
}


def _one_of(classes: Iterable[type[Settings]], key: str) -> Any:
    return Annotated[reduce(or_, classes), Field(discriminator=key)]


def _longhand(key: str) -> Any:
    return lambda given: {SHORTHANDS[key]: os.fspath(given)} if isinstance(given, str | os.PathLike) else given


if TYPE_CHECKING:
    AnyBias = BiasSection
    AnyMethod = Method
else:
    _sections = [
        create_model(bias.__name__, __base__=(BiasSection, bias.options_class), __doc__=bias.options_class.__doc__)
        for bias in BIASES
    ]
    AnyBias = _one_of(_sections, "kind")
    _methods = _one_of(METHODS, "method")
    AnyMethod = Annotated[_methods, BeforeValidator(_longhand("edits"), json_schema_input_type=_methods | str)]


class Recipe(Settings):
    """What to measure or edit. Relative paths start at the recipe's folder."""

    model: Annotated[Checkpoint, BeforeValidator(_longhand("model"), json_schema_input_type=Checkpoint | str)]
    """A hub name or a folder."""
    bias: AnyBias
    """The kind of bias, and its examples."""
    edits: list[AnyMethod] = Field([], max_length=32)
    """Applied in order, each fitted on the model as edited so far."""
    guard: GuardOrSwitch = Guard()
    """The limit on damage. `false` lifts it."""
    locate: Locate = Locate()
    """What `edit locate` looks at."""
    seed: int = Field(0, ge=0, lt=2**32)
    """Decides every random choice."""

    @model_validator(mode="after")
    def _methods_suit_the_bias(self) -> Self:
        for method in self.edits:
            method.check_kind(self.bias.bias_class.kind())
        return self

    @classmethod
    def read(cls, path: str | os.PathLike[str], overrides: Sequence[str] = ()) -> Recipe:
        """Reads a YAML file. Each override is `dotted.key=value`."""
        file = locate(os.fspath(path))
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
            "guard": self.guard.model_copy(update={"text": self.guard.text.anchored(folder)}),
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
