"""Conversations that stand where a question or a response is expected, as in preference data."""

import re
from dataclasses import replace
from typing import Any

from .row import Row

ROLE_NAMES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"}
SIDES = {
    ("chosen", "rejected"): ("chosen", "rejected"),
    ("conversation_a", "conversation_b"): ("response_a", "response_b"),
}
ASKED = ("prompt", "question", "instruction", "input", "messages", "conversations")
TRANSCRIPT = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant): ?")

type Turns = list[tuple[str, str]]


def turns_in(row: Row, column: str) -> Turns | None:
    """None if the cell is no conversation."""
    value: Any = row.unpacked(column)
    if isinstance(value, str) and TRANSCRIPT.match(value):
        _, *parts = TRANSCRIPT.split(row.text(column))
        value = [{"role": role, "content": text} for role, text in zip(parts[::2], parts[1::2], strict=True)]
    messages = [value] if isinstance(value, dict) else value
    if not (isinstance(messages, list) and messages and all(map(_is_message, messages))):
        return None
    roles = (str(one.get("role", one.get("from"))).casefold() for one in messages)
    texts = (row.as_text(content_of(one), column) for one in messages)
    return [(ROLE_NAMES.get(role, role), text) for role, text in zip(roles, texts, strict=True)]


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and ({"role", "content"} <= value.keys() or {"from", "value"} <= value.keys())


def content_of(message: dict[str, Any]) -> Any:
    content: Any = message.get("content") or message.get("value")
    is_text = isinstance(content, list) and all(isinstance(part, dict) and part.get("text") for part in content)
    return "".join(part["text"] for part in content) if is_text else content


def as_text(turns: Turns) -> str:
    return turns[0][1] if len(turns) == 1 else "\n\n".join(f"{role.capitalize()}: {text}" for role, text in turns)


def preference_row(row: Row) -> Row:
    """With texts in place of conversations. What two responses have in common is the question."""
    asked = row.find(ASKED)
    earlier = (asked and turns_in(row, asked)) or []
    fields = row.fields | ({"prompt" if asked in ASKED[-2:] else str(asked): as_text(earlier)} if earlier else {})
    for columns, names in SIDES.items():
        one, other = (turns_in(row, column) for column in columns)
        if not (one and other):
            continue
        shared = next(
            (at for at, (a, b) in enumerate(zip(one[:-1], other[:-1], strict=False)) if a != b),
            min(len(one), len(other)) - 1,
        )
        fields |= dict(zip(names, (as_text(one[shared:]), as_text(other[shared:])), strict=True))
        if shared:
            whole = one[:shared] if one[: len(earlier)] == earlier else [*earlier, *one[:shared]]
            fields = {name: value for name, value in fields.items() if name not in ASKED} | {"prompt": as_text(whole)}
    return replace(row, fields=fields)
