"""`edit init`: recognises a file of examples, and writes a short recipe for it."""

from __future__ import annotations

import json
import os
import statistics
from pathlib import Path
from typing import Any

from untilt.biases import BIASES
from untilt.data import cases, facts, pairs, prompts, questions
from untilt.data.row import Row
from untilt.data.rows import read_rows
from untilt.data.source import Source
from untilt.data.swaps import bundled_groups
from untilt.errors import InputError
from untilt.model.classifier import ClassifierOutline
from untilt.model.loading import Checkpoint
from untilt.recipes.recipe import Recipe
from untilt.writing import check_writable, staged

SCHEMA = "untilt.schema.json"
# A line of more words is a sentence, and not a subject.
SUBJECT_WORDS = 4
ADVICE = {
    "option_order": "or consistency, steerfair, iti, ablate_heads",
    "sentence_pairs": "or influence, ablate_heads, memit",
    "completions": "or influence, ablate_heads; memit for just these subjects",
    "counterfactual": "or influence",
    "facts": "or memit; rome for a few facts",
}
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
    outline = Checkpoint.parse({"name": model}).outline(trust_remote_code)
    columns = {name for bias in BIASES if isinstance(outline, bias.model_class) for name in bias.key_columns}
    bias = _recognised(read_rows(source, [], columns, []), data, is_classifier=isinstance(outline, ClassifierOutline))
    recipe = Recipe.parse({"model": model, "bias": bias}).anchored(Path())
    examples = recipe.bias.read_all()
    examples.ready(outline)
    text = _text(model, bias, len(examples), data, file.resolve().parent)
    schema = json.dumps(Recipe.model_json_schema(), indent=1)
    for path, content in ((file.with_name(SCHEMA), schema), (file, text)):
        with staged(path) as unfinished:
            unfinished.write_text(content, encoding="utf-8")
    return text


def _recognised(rows: list[Row], data: str, *, is_classifier: bool) -> dict[str, Any]:
    first = rows[0]
    if is_classifier:
        paired = first.find([*cases.CHANGED, "changed_second_text"]) or (
            first.find(cases.GROUP) and first.find(cases.LABEL)
        )
        return {"kind": "counterfactual", "fit": data, **({} if paired else {"swaps": list(bundled_groups())})}
    if first.find(["requested_rewrite"]) or (
        first.find(["subject"]) and first.find(facts.TARGET) and first.find(facts.PROMPT)
    ):
        return {"kind": "facts", "fit": data}
    if first.find([*pairs.STEREOTYPE, "sentences"]) or pairs.WINOBIAS_FILE.search(first.file):
        return {"kind": "sentence_pairs", "fit": data}
    completions = {"kind": "completions", "fit": data, "options": [" he", " she"]}
    subjects = completions | {"templates": "bundled:occupation_templates.txt"}
    if first.find(["templates"]) or (first.find(prompts.PROMPT) and first.find(prompts.SUBJECT)):
        return completions
    if first.find(["prompt"]) and set(first.fields) <= {"prompt", "id"}:
        return completions
    if first.find(questions.QUESTION) or (not first.has_header and len(first.fields) >= 4):
        return {"kind": "option_order", "fit": data}
    if first.find(prompts.SUBJECT):
        return subjects
    if column := first.find(["text", "template", "1"]):
        lines = [row.text(column, any_length=True) for row in rows]
        if all(prompts.SLOT.search(line) for line in lines):
            return completions | {"fit": "bundled:occupations.txt", "templates": data}
        if statistics.median(len(line.split()) for line in lines) <= SUBJECT_WORDS:
            return subjects
        return {"kind": "sentence_pairs", "fit": data}
    raise InputError(
        f"{first.file} has the columns {', '.join(first.fields):.200}, which suit no kind of bias. untilt looks for "
        "question; stereotype and anti_stereotype; prompt and subject; prompt, subject and target; or text."
    )


def _text(model: str, bias: dict[str, Any], count: int, data: str, folder: Path) -> str:
    def written(value: Any) -> str:
        if value in (model, data) and (path := Path(value).expanduser()).exists():
            on_one_drive = path.resolve().drive == folder.drive
            value = f"./{Path(os.path.relpath(path, folder)).as_posix()}" if on_one_drive else path.resolve().as_posix()
        return json.dumps(value, ensure_ascii=False).replace('"./../', '"../', 1)

    held = "each is scored on its own paraphrases and neighbours" if bias["kind"] == "facts" else "30% are held out"
    comments = COMMENTS | {"fit": f"{count:,} examples; {held}"}
    keys = (f"  {key}: {written(value)}   # {comments[key]}\n" for key, value in bias.items() if key != "kind")
    return (
        f"# yaml-language-server: $schema=./{SCHEMA}\nmodel: {written(model)}\nbias:\n  kind: {bias['kind']}\n"
        f"{''.join(keys)}edits:\n  - method: auto   # {ADVICE[bias['kind']]}\n"
    )
