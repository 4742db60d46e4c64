"""`edit init`: recognises a file of examples, and writes a short recipe for it."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

from untilt.biases import BIASES, Bias
from untilt.data.rows import read_rows
from untilt.data.source import Source
from untilt.errors import InputError
from untilt.methods import METHODS
from untilt.model import Checkpoint
from untilt.settings import tag
from untilt.writing import check_writable, staged

from .recipe import Recipe

SCHEMA = "untilt.schema.json"
COMMENTS = {
    "templates": "put your own here, with {subject} in each",
    "options": "the two continuations that should be equally likely",
    "swaps": "whose words are swapped",
}


def write_starter(model: str, data: str, file: Path, *, force: bool = False, trust_remote_code: bool = False) -> str:
    """Gives the recipe's text. The examples are read in full first, so the recipe is known to work."""
    if file.exists() and not force and (file.is_dir() or file.stat().st_size):
        raise InputError(f"{file} exists already. Choose another --out, or replace it with --force.")
    check_writable(file)
    source = Source.parse({"path": data})
    source.local()
    spec = Checkpoint.parse({"name": model}).spec(trust_remote_code)
    bias = _recognised(source, [kind for kind in BIASES if isinstance(spec, kind.model_class)])
    recipe = Recipe.parse({"model": model, "bias": bias}).anchored(Path())
    examples = recipe.bias.read_all()
    examples.ready(spec)
    text = _text(model, bias, examples, data, file.resolve().parent)
    schema = json.dumps(Recipe.model_json_schema(), indent=1)
    for path, content in ((file.with_name(SCHEMA), schema), (file, text)):
        with staged(path) as unfinished:
            unfinished.write_text(content, encoding="utf-8")
    return text


def _recognised(source: Source, kinds: list[type[Bias]]) -> dict[str, Any]:
    first, *_ = rows = read_rows(source, [], {name for kind in kinds for name in kind.key_columns}, [])
    if guesses := [(guess, kind) for kind in kinds if (guess := kind.recognise(rows, source.path))]:
        guess, kind = max(guesses, key=lambda entry: entry[0].columns)
        return {"kind": kind.kind(), **guess.settings}
    raise InputError(
        f"{first.file} has the columns {', '.join(first.fields):.200}, which suit no kind of bias. untilt looks for "
        "question; stereotype and anti_stereotype; prompt and subject; prompt, subject and target; or text."
    )


def _text(model: str, bias: dict[str, Any], examples: Bias, data: str, folder: Path) -> str:
    def written(value: Any) -> str:
        if value in (model, data) and (path := Path(value).expanduser()).exists():
            on_one_drive = path.resolve().drive == folder.drive
            value = f"./{Path(os.path.relpath(path, folder)).as_posix()}" if on_one_drive else path.resolve().as_posix()
        return json.dumps(value, ensure_ascii=False).replace('"./../', '"../', 1)

    held = "30% are held out" if examples.has_split else "each is scored on its own test prompts"
    others = ", ".join(tag(one, "method") for one in METHODS if one.requires and one.accepts(type(examples)))
    comments = COMMENTS | {"fit": f"{len(examples):,} examples; {held}"}
    keys = (f"  {key}: {written(value)}   # {comments[key]}\n" for key, value in bias.items() if key != "kind")
    return (
        f"# yaml-language-server: $schema=./{SCHEMA}\nmodel: {written(model)}\nbias:\n  kind: {bias['kind']}\n"
        f"{''.join(keys)}edits:\n  - method: auto   # or {others}\n"
    )
