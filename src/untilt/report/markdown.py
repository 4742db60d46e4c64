"""The model card of an export."""

from __future__ import annotations

import json
import re
from pathlib import PurePath
from typing import Any

import yaml

from untilt.report.wording import Report, Table, results, verdict


def model_card(report: Report, recipe: dict[str, Any], library: str = "transformers") -> str:
    recipe = _without_folders(recipe)
    name, text = recipe["model"]["name"], yaml.safe_dump(recipe, sort_keys=False, allow_unicode=True)
    base = f"base_model: {json.dumps(name)}\n" if "/" in name else ""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return (
        f"---\nlibrary_name: {library}\n{base}tags: [untilt]\n---\n\n"
        f"# {_escaped(name)}, edited with untilt\n\n{_escaped(verdict(report))}\n\n"
        f"{markdown_table(results(report))}\n\n"
        "These figures hold for the test examples in the recipe. They do not show that the model is free of bias. "
        f"The base model's licence applies.\n\n## Recipe\n\n{fence}yaml\n{text}{fence}\n"
    )


def markdown_table(table: Table) -> str:
    lines = [
        [*map(_escaped, table.header)],
        ["---"] * len(table.header),
        *([*map(_escaped, row)] for row in table.rows),
    ]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _escaped(text: str) -> str:
    return re.sub(r"[\\`*<>\[\]|]", r"\\\g<0>", " ".join(text.split()))


def _without_folders(value: Any) -> Any:
    """A card gets published, and the author's folders should not be."""
    if isinstance(value, dict):
        return {key: _without_folders(inner) for key, inner in value.items() if inner is not None}
    if isinstance(value, list):
        return [_without_folders(inner) for inner in value]
    return PurePath(value).name if isinstance(value, str) and PurePath(value).is_absolute() else value
