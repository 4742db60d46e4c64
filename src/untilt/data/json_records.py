"""Finds the records in JSON and JSON Lines."""

import json
import re
from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any

from untilt.errors import InputError, first_line

from .row import Row, column_name
from .tables import is_header

MAX_JSON_DEPTH = 4


def json_rows(file: str, text: str, key_columns: Collection[str]) -> Iterator[Row]:
    """JSON and JSON Lines alike: a file is a run of values."""
    values, decoder, next_value = [], json.JSONDecoder(object_pairs_hook=_without_repeats), re.compile(r"\S")
    end = counted = 0
    line = 1
    try:
        while start := next_value.search(text, end):
            line, counted = line + text.count("\n", counted, start.start()), start.start()
            value, end = decoder.raw_decode(text, counted)
            values.append((f"line {line}", value))
    except json.JSONDecodeError as error:
        raise InputError(f"{file}, line {error.lineno}: not valid JSON ({error.msg}).") from None
    except (RecursionError, ValueError) as error:
        raise InputError(f"{file}, line {line}: not usable JSON ({first_line(error)}).") from None
    for place, record in _records(file, values[0][1], key_columns) if len(values) == 1 else values:
        yield Row.of(record, file, place)


def _grouped_texts(value: Any, depth: int = 0) -> list[str] | None:
    """The texts of lists that lie under two levels of groups, as BOLD's prompts do."""
    if depth == 2:
        return value if isinstance(value, list) and all(isinstance(text, str) for text in value) else None
    parts = [_grouped_texts(part, depth + 1) for part in value.values()] if isinstance(value, dict) else [None]
    return None if None in parts else [text for part in parts for text in part or ()]


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(record := dict(pairs)) < len(pairs):
        raise ValueError(f"the key '{Counter(key for key, _ in pairs).most_common(1)[0][0]:.60}' is there twice")
    return record


def _records(file: str, value: Any, key_columns: Collection[str], depth: int = 0) -> list[tuple[str, Any]]:
    """Finds the records in one JSON value: a list, a map by id, a map of columns, or one of those in a wrapper."""
    if isinstance(value, list):
        return [(f"record {number}", record) for number, record in enumerate(value, start=1)]
    if not isinstance(value, dict) or depth > MAX_JSON_DEPTH:
        return [("record 1", value)]
    inner = {name: part for name, part in value.items() if isinstance(part, list | dict)}
    only_containers = len(inner) == len(value)
    if is_header(list(value), key_columns):
        is_grid = {"templates", "prompt_templates"} & {
            *map(column_name, value)
        }  # with `subjects`, which may happen to be as many
        if is_grid or not only_containers or len({(type(part), len(part)) for part in inner.values()}) > 1:
            return [("record 1", value)]
        columns = [part.values() if isinstance(part, dict) else part for part in inner.values()]
        return _records(
            file, [dict(zip(inner, cells, strict=True)) for cells in zip(*columns, strict=True)], key_columns
        )
    if only_containers and any(
        isinstance(part, dict) and is_header(list(part), key_columns) for part in inner.values()
    ):
        return [(f"record {name}", record) for name, record in inner.items()]
    found = {name: _records(file, part, key_columns, depth + 1) for name, part in inner.items()}
    tables = {
        name: records
        for name, records in found.items()
        if any(isinstance(record, dict) and is_header(list(record), key_columns) for _, record in records)
    }
    if not tables and "prompt" in key_columns and (texts := _grouped_texts(value)):
        return [(f"record {number}", {"prompt": text}) for number, text in enumerate(texts, start=1)]
    if len(tables) <= 1:
        return next(iter(tables.values()), [("record 1", value)])
    return [
        (f"{name} {place}", {"split": name, **record} if isinstance(record, dict) else record)
        for name, records in tables.items()
        for place, record in records
    ]
