"""Rows from the `datasets` library: a hub data set by its name, or one that is loaded already."""

from itertools import islice
from typing import Any

lazy import datasets

from untilt.errors import InputError, first_line

from .row import CLASS_NUMBER, Row
from .source import Source

# Under a `limit`, the sample is drawn from so many times as many rows, and at least from so many.
STREAMED_TIMES, LEAST_STREAMED = 10, 2000


def hub_rows(source: Source, notes: list[str]) -> list[Row]:
    most = source.limit and max(STREAMED_TIMES * source.limit, LEAST_STREAMED)
    try:
        loaded = datasets.load_dataset(
            source.path, source.subset, split=source.split, **({"streaming": True} if most else {})
        )
        if isinstance(loaded, dict):
            if len(loaded) > 1:
                raise InputError(f"{source.path} has the splits {', '.join(loaded)}. Choose one with `split: NAME`.")
            [loaded] = loaded.values()
        rows = dataset_rows(loaded, source.path, most and most + 1)
    except InputError:
        raise
    except (OSError, ValueError, RuntimeError) as error:
        raise InputError(
            f"'{source.path}' is not a file or folder, and did not load as a hub data set: {first_line(error):.300}"
        ) from error
    if most and len(rows) > most:
        # The rows of the last case may go on beyond the cut.
        last = {name: rows[-1].fields[name] for name in ("case", "case_id") if name in rows[-1].fields}
        rows = [row for row in rows[:-1] if not (last and last.items() <= row.fields.items())]
        notes.append(
            f"The sample is from the first {len(rows):,} rows of {source.path}. Without `limit`, all are read."
        )
    return rows


def dataset_rows(loaded: Any, name: str, most: int | None = None) -> list[Row]:
    # Arrow's own records leave pictures undecoded.
    records = (
        record for batch in loaded.with_format("arrow").iter(min(most or 1000, 1000)) for record in batch.to_pylist()
    )
    features = loaded.features or {}
    classes = [column for column, feature in features.items() if isinstance(feature, datasets.ClassLabel)]
    rows = []
    for number, record in enumerate(islice(records, most), start=1):
        rows.append(Row.of(_with_label_names(record, features), name, f"row {number}"))
        if len(classes) == 1:
            rows[-1].fields[CLASS_NUMBER] = record[classes[0]]
    return rows


def listed(examples: Any) -> Any:
    """A DataFrame or a `datasets.Dataset` as a list of records. Anything else stays as it is."""
    if hasattr(examples, "with_format") and isinstance(examples, dict):
        raise InputError(f"This data set has the splits {', '.join(examples)}. Pass one of them.")
    if hasattr(examples, "with_format"):
        return dataset_rows(examples, "the examples")
    return examples.to_dict("records") if hasattr(examples, "columns") else examples


def _with_label_names(value: Any, feature: Any) -> Any:
    """The hub stores a class as its number, and a hidden one as -1."""
    if isinstance(feature, datasets.ClassLabel) and isinstance(value, int):
        return feature.int2str(value) if value >= 0 else None
    if isinstance(value, dict) and isinstance(feature, dict):
        return {name: _with_label_names(inner, feature.get(name)) for name, inner in value.items()}
    if isinstance(value, list) and hasattr(feature, "feature"):
        return [_with_label_names(inner, feature.feature) for inner in value]
    return value
