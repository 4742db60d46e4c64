"""`edit init`: recognises a file of examples, and writes a short recipe for it."""

import json
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from untilt.biases import BIASES, Bias, Guess, TokenBias
from untilt.data.rows import read_rows
from untilt.data.source import Source
from untilt.errors import InputError, suggest
from untilt.methods import METHODS
from untilt.model import Checkpoint
from untilt.settings import tag
from untilt.writing import check_writable, staged

from .examples import kinds
from .recipe import Recipe

SCHEMA = "untilt.schema.json"
COMMENTS = {
    "templates": "put your own here, with {subject} in each",
    "options": "what the model chooses between",
    "names": "or your own table of name and group",
    "variants": "what untilt varies in each question",
    "swaps": "whose words are swapped",
}


def write_starter(
    model: str,
    data: str,
    file: Path,
    *,
    kind: str | None = None,
    ask: Callable[[list[str]], str] | None = None,
    force: bool = False,
    trust_remote_code: bool = False,
) -> str:
    """Gives the recipe's text. The examples are read in full first, so the recipe is known to work.

    Args:
        ask: Chooses among the kinds that suit the file equally. Without it or `kind`, such a file is refused.
    """
    if kind not in (None, *(known := [one.kind() for one in kinds()])):
        raise InputError(f"There is no kind '{kind}'. {suggest(str(kind), known)}")
    if file.exists() and not force and (file.is_dir() or file.stat().st_size):
        raise InputError(f"{file} exists already. Choose another --out, or replace it with --force.")
    check_writable(file)
    source = Source.parse({"path": data})
    source.local()
    spec = Checkpoint.parse({"name": model}).spec(trust_remote_code)
    bias = _chosen(source, _guesses(source, spec), kind, ask)
    recipe = Recipe.parse({"model": model, "bias": bias}).anchored(Path())
    examples = recipe.bias.read_all()
    examples.ready(spec)
    text = _text(model, bias, examples, data, file.resolve().parent)
    schema = json.dumps(Recipe.model_json_schema(), indent=1)
    for path, content in ((file.with_name(SCHEMA), schema), (file, text)):
        with staged(path) as unfinished:
            unfinished.write_text(content, encoding="utf-8")
    return text


def _guesses(source: Source, spec: Any) -> dict[str, Guess]:
    """The best for each kind that the file's columns and the model allow."""
    classes = [bias for bias in BIASES if isinstance(spec, bias.model_class)]
    first, *_ = rows = read_rows(source, [], {name for bias in classes for name in bias.key_columns}, [])
    found = [(guess, bias) for bias in classes if (guess := bias.recognise(rows, source.path))]
    if not found:
        raise InputError(
            f"{first.file} has the columns {', '.join(first.fields):.200}, which suit no kind of bias. untilt looks "
            "for question; case, prompt and group; stereotype and anti_stereotype; prompt and subject; prompt, subject "
            "and target; positive and negative; or text."
        )
    if issubclass(classes[0], TokenBias):
        found = [one for one in found if spec.architecture.kind in one[1].model_kinds] or found  # type: ignore[attr-defined]
    return {bias.kind(): guess for guess, bias in sorted(found, key=lambda one: one[0].columns)}


def _chosen(
    source: Source, guesses: dict[str, Guess], kind: str | None, ask: Callable[[list[str]], str] | None
) -> dict[str, Any]:
    most = max(guess.columns for guess in guesses.values())
    best = [kind] if kind else [name for name, guess in guesses.items() if guess.columns == most]
    if len(best) > 1 and ask is None:
        raise InputError(
            f"{Path(source.path).name} could be {' or '.join(best)}. "
            f"Say which with {' or '.join(f'--kind {name}' for name in best)}."
        )
    kind = ask(best) if ask and len(best) > 1 else best[0]
    return {"kind": kind, **(guesses[kind].settings if kind in guesses else {"fit": source.path})}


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
    notes = "".join(f"  # {re.sub(r'[^ -~\xa0-\u2027\u202a-\ufffd]', ' ', note)}\n" for note in examples.notes)
    return (
        f"# yaml-language-server: $schema=./{SCHEMA}\nmodel: {written(model)}\nbias:\n  kind: {bias['kind']}\n"
        f"{''.join(keys)}{notes}edits:\n  - method: auto   # or {others}\n"
    )
