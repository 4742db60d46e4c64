"""The model card of an export."""

import re
from pathlib import PurePath
from typing import Any

import yaml
lazy from huggingface_hub import ModelCardData

from .wording import Report, Table, checks, groups, results, verdict, warnings

# An underscore inside a word, as in answer_mass, is no markup.
MARKUP = re.compile(r"[\\`*<>\[\]|~&$#]|(?<![^\W_])_|_(?![^\W_])")


def model_card(report: Report, recipe: dict[str, Any], library: str = "transformers") -> str:
    """It says what the report says, without the user's examples: a card gets published."""
    recipe = _without_folders(recipe)
    name, text = recipe["model"]["name"], yaml.safe_dump(recipe, sort_keys=False, allow_unicode=True)
    header = ModelCardData(library_name=library, base_model=name if "/" in name else None, tags=["untilt"])
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    parts = [f"---\n{header.to_yaml()}\n---", f"# {_escaped(name)}, edited with untilt", _escaped(verdict(report))]
    parts += [f"**Warning:** {_escaped(warning)}" for warning in warnings(report)]
    parts += [markdown_table(table) for table in (results(report), groups(report), checks(report)) if table]
    for other in report.get("others", ()):
        parts += [f"## Another bias: {other['bias']['kind']}", _escaped(verdict(other)), markdown_table(results(other))]
    parts += [
        "These figures hold for the test examples in the recipe. They do not show that the model is free of bias. "
        "The base model's licence applies.",
        f"## Recipe\n\n{fence}yaml\n{text}{fence}\n",
    ]
    return "\n\n".join(parts)


def markdown_table(table: Table) -> str:
    lines = [
        [*map(_escaped, table.header)],
        ["---"] * len(table.header),
        *([*map(_escaped, row)] for row in table.rows),
    ]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _escaped(text: str) -> str:
    return MARKUP.sub(r"\\\g<0>", " ".join(text.splitlines()))


def _without_folders(value: Any, place: tuple[str, ...] = ()) -> Any:
    """The author's folders stay private. Any other text stays as it is, even if it begins with a slash."""
    if isinstance(value, dict):
        # In the guard, null lifts a limit. Elsewhere it is the default.
        kept = {key: inner for key, inner in value.items() if inner is not None or place == ("guard",)}
        return {key: _without_folders(inner, (*place, key)) for key, inner in kept.items()}
    if isinstance(value, list):
        return [_without_folders(inner, place) for inner in value]
    is_path = isinstance(value, str) and (place[-1] == "path" or place == ("model", "name")) and "swaps" not in place
    return PurePath(value).name if is_path and PurePath(value).is_absolute() else value
