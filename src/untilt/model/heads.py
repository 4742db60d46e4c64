"""Attention heads by name."""

from __future__ import annotations

import re
from typing import Annotated, Any, NamedTuple

from pydantic import PlainSerializer, PlainValidator, WithJsonSchema


class Head(NamedTuple):
    """Written `layer.head`, both counted from 0."""

    layer: int
    head: int

    def __str__(self) -> str:
        return f"{self.layer}.{self.head}"


def _parse(given: Any) -> Head:
    if isinstance(given, float):
        raise ValueError(f"write the head as text, '{given}', because the number 4.10 is the same as 4.1.")
    name = ".".join(map(str, given)) if isinstance(given, list | tuple) else str(given)
    if parts := re.fullmatch(r"(\d+)\.(\d+)", name.strip()):
        return Head(int(parts[1]), int(parts[2]))
    raise ValueError(f"a head is written as layer.head, such as 4.3, not {given!r:.40}.")


HeadName = Annotated[
    Head,
    PlainValidator(_parse),
    PlainSerializer(str),
    WithJsonSchema({"type": ["string", "number"], "pattern": r"^\d+\.\d+$"}),
]
