"""Lays prompts out in rows. Prompts that begin alike become a tree, whose trunk is computed once."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, count, pairwise, repeat
from typing import Literal

lazy import torch
lazy from jaxtyping import Bool, Float, Int
lazy from torch import Tensor

from untilt.model.layout import Layout
from untilt.model.queries import Prompt, Query
from untilt.model.text import shared_length

# Two tokens are one node if all up to them is equal: the owner, reply and picture,
# then each token with its role.
ROLES = IN_PROMPT, ENDS_PROMPT, GENERATED = range(3)
Path = tuple[int, ...]
Apart = Literal["examples", "prompts"] | None

WIDTH_STEP = 1.05


@dataclass(frozen=True)
class Batch:
    indices: list[int]
    """The examples' places among all the queries of the job."""
    queries: list[Query]
    tokens: Int[Tensor, "row column"]
    layout: Layout
    sees: Bool[Tensor, "row column column"] | None
    """Which columns each token attends to. None when a row is one prompt, and the model's own mask serves."""
    slots: list[list[list[int]]]
    """The flat index of every token, by example and prompt."""
    read_slots: Int[Tensor, "read"]
    read_tokens: Int[Tensor, "read"]
    filled: Bool[Tensor, "example line cell"]
    """The cells of the result table that have a read, in the order of the reads."""

    def table(self, values: Float[Tensor, "*variant read"]) -> Float[Tensor, "*variant example line cell"]:
        empty = values.new_full((*values.shape[:-1], *self.filled.shape), -torch.inf)
        return empty.masked_scatter(self.filled.to(values.device), values)

    def replies(self, start: int) -> Int[Tensor, "row column"]:
        """For a decoder: each row's reply behind the start token. Padding follows it, where no read can see it."""
        rows, width = self.tokens.shape
        pairs = (
            pair
            for query, own in zip(self.queries, self.slots, strict=True)
            for pair in zip(query.prompts, own, strict=True)
        )
        by_row = {slots[0] // width: (start, *prompt.reply) for prompt, slots in pairs}
        longest = max(map(len, by_row.values()))
        return self.tokens.new_tensor([(*by_row[row], *[start] * (longest - len(by_row[row]))) for row in range(rows)])

    def last_slots(self) -> list[int]:
        """The flat index of each prompt's last token."""
        return [prompt[-1] for example in self.slots for prompt in example]


def pack(
    indices: Sequence[int], queries: Sequence[Query], *, even_width: int | None, apart: Apart, device: torch.device
) -> Batch:
    """Packs queries into one batch.

    Args:
        even_width: The row width at which attention costs as much as the rest of a layer. None forbids trees.
        apart: What is kept from sharing tokens, so that each can be changed on its own.
    """
    serial, roots = count(), dict[object, int]()

    def path(index: int, prompt: Prompt) -> Path:
        owner = {None: 0, "examples": index, "prompts": next(serial)}[apart]
        root = roots.setdefault((owner, prompt.reply, prompt.shown and prompt.shown[:2]), len(roots))
        before, later = prompt.answer_from, ENDS_PROMPT if prompt.is_text else GENERATED
        roles = chain([IN_PROMPT] * before, [ENDS_PROMPT], repeat(later))
        return root, *(len(ROLES) * token + role for token, role in zip(prompt.tokens, roles, strict=False))

    paths = [[path(index, prompt) for prompt in query.prompts] for index, query in enumerate(queries)]
    owners = {path: index for index in reversed(range(len(queries))) for path in paths[index]}
    ordered = sorted(owners)
    shared = [0, *(max(shared_length(*pair) - 1, 0) for pair in pairwise(ordered))]
    lengths = [len(path) - 1 for path in ordered]
    if even_width is None:
        starts, width = list(range(len(ordered))), max(lengths)
    else:
        starts, width = _cheapest_rows(lengths, shared, even_width)
    grid, slots_of = _fill(ordered, shared, owners, starts, width)
    coded, position, example, subtree_end = torch.tensor(grid, device=device).view(4, len(starts), width)
    source = torch.arange(coded.numel(), device=device).view_as(coded)
    slots = [[slots_of[path] for path in example_paths] for example_paths in paths]
    reads = [
        (slots[index][read.prompt][read.position], read.token)
        for index, query in enumerate(queries)
        for line in query.reads
        for read in line
    ]
    read_slots, read_tokens = torch.tensor(reads, dtype=torch.long, device=device).view(-1, 2).T
    # In depth-first order a node's descendants follow it without a gap.
    sees = (source[:, None, :] <= source[:, :, None]) & (source[:, :, None] < subtree_end[:, None, :])
    role = coded % len(ROLES)
    layout = Layout(position, role != IN_PROMPT, role == ENDS_PROMPT, example, source, torch.zeros_like(source))
    return Batch(
        list(indices), list(queries), coded // len(ROLES), layout, sees if even_width else None,
        slots, read_slots, read_tokens, _filled(queries).to(device),
    )  # fmt: skip


def distinct_tokens(query: Query) -> int:
    """The size of a query's own tree."""
    ordered = sorted((prompt.shown and prompt.shown.picture.view, prompt.tokens) for prompt in query.prompts)
    shared = sum(shared_length(one, other) for (view, one), (again, other) in pairwise(ordered) if view == again)
    return sum(len(tokens) for _, tokens in ordered) - shared


def _cheapest_rows(lengths: list[int], shared: list[int], even_width: int) -> tuple[list[int], int]:
    """Wide rows share more and pad less, but attention grows with the square of the width."""
    limits = [max(lengths)]
    while limits[-1] < min(sum(lengths) - sum(shared), limits[0] * 4 + even_width):
        limits.append(int(limits[-1] * WIDTH_STEP) + 1)
    plans = (_rows_within(limit, lengths, shared) for limit in limits)
    return min(plans, key=lambda plan: len(plan[0]) * plan[1] * (even_width + plan[1]))


def _rows_within(limit: int, lengths: list[int], shared: list[int]) -> tuple[list[int], int]:
    """The prompt that starts each row, and the widest row."""
    starts, used, widest = [0], 0, 0
    for index, (length, common) in enumerate(zip(lengths, shared, strict=True)):
        used += length - common
        if used > limit:
            starts.append(index)
            used = length
        widest = max(widest, used)
    return starts, widest


def _fill(
    ordered: list[Path], shared: list[int], owners: dict[Path, int], starts: list[int], width: int
) -> tuple[list[list[int]], dict[Path, list[int]]]:
    size = len(starts) * width
    coded, position, example, subtree_end = [0] * size, [-1] * size, [0] * size, list(range(1, size + 1))
    slots_of = {}
    for row, (first, stop) in enumerate(pairwise([*starts, len(ordered)])):
        slots: list[int] = []
        free = row * width
        for index in range(first, stop):
            path, common = ordered[index], shared[index] if index > first else 0
            fresh = slice(free, free + len(path) - 1 - common)
            slots = slots_of[path] = [*slots[:common], *range(fresh.start, fresh.stop)]
            coded[fresh], position[fresh] = path[1 + common :], range(common, len(slots))
            example[fresh] = [owners[path]] * (fresh.stop - fresh.start)
            free = fresh.stop
            for slot in slots:
                subtree_end[slot] = free
    return [coded, position, example, subtree_end], slots_of


def _filled(queries: Sequence[Query]) -> Bool[Tensor, "example line cell"]:
    lines = max(len(query.reads) for query in queries)
    counts = [[len(line) for line in query.reads] + [0] * (lines - len(query.reads)) for query in queries]
    cells = max((length for example in counts for length in example), default=0)
    return torch.arange(cells) < torch.tensor(counts, dtype=torch.long)[..., None]
