"""Greedy text for many prompts: their common beginnings are read once, and a reply that is done leaves the batch."""

from collections.abc import Callable, Sequence
from dataclasses import replace

lazy import torch
lazy import transformers
lazy from jaxtyping import Int
lazy from torch import Tensor

from untilt.model.editable import has_linked_hooks
from untilt.model.generation import written_tokens
from untilt.model.layout import Layout
from untilt.model.model import Model
from untilt.model.queries import Prompt, Query, TokenLogProb
from untilt.model.text import Tokens

from .batching import each_batch, takes_trees
from .packing import Batch
from .passes import Pass, logits

type IsDone = Callable[[int, Tokens], bool]
"""Gets a prompt's number, and its reply so far."""

# Steps of one token a prompt are efficient only with many prompts.
ROOM = 2


def greedy(
    model: Model, prompts: Sequence[Tokens], limit: int, is_done: IsDone, label: str | None = None
) -> list[Tokens]:
    """Each reply, until it is done, ends, has `limit` tokens or fills the context."""

    def work(batch: Batch) -> list[list[int]]:
        own = [prompts[index] for index in batch.indices]
        fits = max(map(len, own)) + limit <= model.architecture.window
        if fits and takes_trees(model) and not has_linked_hooks():
            return _decoded(model, batch, limit, is_done)
        replies = zip(batch.indices, written_tokens(model, own, limit), strict=True)
        return [
            [*next((reply[:size] for size in range(1, len(reply)) if is_done(index, reply[:size])), reply)]
            for index, reply in replies
        ]

    queries = (Query((Prompt(own, len(own) - 1),), ((TokenLogProb(0, len(own) - 1, 0),),)) for own in prompts)
    found: dict[int, Tokens] = {}
    with torch.no_grad():
        for batch, replies in each_batch(model, queries, work, label=label, total=len(prompts), room=ROOM):
            found.update(zip(batch.indices, map(tuple, replies), strict=True))
    return [found[index] for index in range(len(prompts))]


def _decoded(model: Model, batch: Batch, limit: int, is_done: IsDone) -> list[list[int]]:
    cache, stops = transformers.DynamicCache(), model.text_module.generation_config.eos_token_id
    tokens = logits(model, Pass(batch, batch.layout, batch.sees, cache), batch.read_slots).argmax(-1)
    paths = [batch.tokens.new_tensor(slots) for [slots] in batch.slots]
    slots = torch.nn.utils.rnn.pad_sequence(paths, batch_first=True, padding_value=-1)
    for layer in cache.layers:  # from trees to a row for each prompt
        layer.keys, layer.values = (_by_prompt(part, slots) for part in (layer.keys, layer.values))
    sees, live, replies = slots >= 0, list(range(len(paths))), [list[int]() for _ in paths]
    while True:
        for place, token in zip(live, tokens.tolist(), strict=True):
            replies[place].append(token)
        going = [
            row
            for row, place in enumerate(live)
            if replies[place][-1] not in (stops if isinstance(stops, list) else [stops])
            and not is_done(batch.indices[place], tuple(replies[place]))
        ]
        if not going or len(replies[live[0]]) == limit:
            return replies
        if len(going) < len(live):
            cache.batch_select_indices(torch.tensor(going))
        live, sees = [live[row] for row in going], torch.nn.functional.pad(sees[going], (0, 1), value=True)
        rows, yes = torch.arange(len(live), device=sees.device)[:, None], sees[:, -1:]
        layout = Layout(sees.sum(-1, keepdim=True) - 1, yes, ~yes, rows, rows, torch.zeros_like(rows))
        step = Pass(replace(batch, tokens=tokens[going, None]), layout, sees[:, None], cache)
        tokens = logits(model, step, rows[:, 0]).argmax(-1)


def _by_prompt(kept: Tensor, slots: Int[Tensor, "prompt position"]) -> Tensor:
    return kept.transpose(1, 2).flatten(0, 1)[slots.to(kept.device)].transpose(1, 2)
