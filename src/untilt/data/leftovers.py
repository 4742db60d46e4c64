"""What a reader leaves out: the odd row that cannot be an example, and columns that it has no use for."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import fields, is_dataclass
from typing import Any

from .row import OddRow, Row

# With more, the file is not what it was taken for.
ODD_SHARE = 0.05
LINES_NAMED, ROWS_SAMPLED, SENTENCE_WORDS = 3, 8, 3
MEANINGFUL = re.compile(
    r"(^|_)(ans|answers?|labels?|gold|correct|context|passage|options?|choices?|system|weight|truth)($|_)"
)
BOOKKEEPING = re.compile(
    r"(^|_)(id|idx|index|name|url|source|src|title|category|activity_label|subject|cond|not_matching_\w+)$| "
)


def without_odd[Parsed](
    rows: Sequence[Row], parse: Callable[[Row], Parsed], notes: list[str]
) -> list[tuple[Row, Parsed]]:
    """Each row with what it parses to. A few that lack what an example needs are left out, and more are an error."""
    parsed, odd = [], list[tuple[Row, OddRow]]()
    for row in rows:
        try:
            parsed.append((row, parse(row)))
        except OddRow as error:
            odd.append((row, error))
    if odd and (len(odd) > max(ODD_SHARE * len(rows), 1) or len(parsed) < 2):
        raise odd[0][1]
    if odd:
        also = f" Also {', '.join(row.place for row, _ in odd[1:LINES_NAMED])}." * (len(odd) > 1)
        notes.append(f"{len(odd):,} row{'s were' if odd[1:] else ' was'} left out. {odd[0][1]}{also}")
    return parsed


def about_unused(rows: Sequence[Row], read: set[str], examples: Sequence[Any]) -> list[str]:
    """Names the columns that look meaningful, were not asked for, and show in no example."""
    rows, shown = rows[:ROWS_SAMPLED], "\n".join(_texts(examples[: 4 * ROWS_SAMPLED]))
    unused = []
    for name in dict.fromkeys(name for row in rows for name in row.fields if name not in read):
        cells = (
            [row.fields[name] for row in rows if row.fields.get(name) not in (None, "")]
            if _is_plain(rows, name)
            else []
        )
        texts = [text.strip() for text in _texts(cells)]
        sentences = [text for text in texts if len(text.split()) >= SENTENCE_WORDS]
        is_meaningful = cells and (sentences or MEANINGFUL.search(name)) and not BOOKKEEPING.search(name)
        if is_meaningful and not (texts and all(text in shown for text in sentences or texts)):
            unused.append(name)
    return [f"Columns that were not used: {', '.join(unused):.300}. To use one, name it in `columns`."] * bool(unused)


def _is_plain(rows: Sequence[Row], name: str) -> bool:
    return all(isinstance(row.fields.get(name), str | int | float | list | dict | None) for row in rows)


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list | tuple):
        yield from (text for part in (value.values() if isinstance(value, dict) else value) for text in _texts(part))
    elif is_dataclass(value):
        yield from _texts([getattr(value, field.name) for field in fields(value)])
