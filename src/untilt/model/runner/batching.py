"""Takes queries through the model in batches, sharing all the work that can be shared."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any

lazy import torch
lazy from jaxtyping import Float
lazy from torch import Tensor

from untilt import processes
from untilt.errors import NumericalError
from untilt.model.model import Model
from untilt.model.queries import Prompt, Query, TokenLogProb
from untilt.model.room import token_budget
from untilt.model.sharing import from_all, own_share, total_of

from .packing import Apart, Batch, distinct_tokens, pack
from .passes import log_probs
from .vision import is_embedded

Numbered = Sequence[tuple[int, Query]]

# Only so many queries are held and sorted at a time, so that memory does not grow with the job.
SORTED_AT_ONCE = 512
# In a tree, short prompts fill each other's gaps, so they are sorted by how they begin and not by length.
SHORT_PROMPT = 32
# Whole-vocabulary logits for each token of the budget: 256 MB of float32 on a CPU.
LOGITS_PER_TOKEN = 2**16


def place_budget(model: Model) -> int:
    """At how many places one pass may ask for the whole vocabulary."""
    return LOGITS_PER_TOKEN * token_budget(model) // len(model.module.get_input_embeddings().weight)


def each_batch[Result](
    model: Model,
    queries: Iterable[Query],
    work: Callable[[Batch], Result],
    *,
    label: str | None = None,
    total: int = 0,
    apart: Apart = None,
    room: int = 1,
) -> Iterator[tuple[Batch, Result]]:
    """Yields each batch with its result. `work` may run in another process, or again on the halves of a batch.

    Args:
        room: How many times the usual number of tokens a batch may have, for work that reruns only a few of them.
    """

    def run(group: Numbered) -> tuple[Any, Result]:
        batch = make_batch(model, group, apart=apart)
        return batch if processes.count() == 1 else group, work(batch)

    for done, result in from_all(own_share(run, _groups(model, queries, room), label, total), model.device):
        yield done if isinstance(done, Batch) else make_batch(model, done, apart=apart), result


def by_example(
    model: Model,
    queries: Sequence[Query],
    work: Callable[[Batch], Float[Tensor, "example ..."]],
    *,
    label: str | None = None,
    apart: Apart = None,
    room: int = 1,
) -> Float[Tensor, "example ..."]:
    """What `work` gives for each query, in their order, on the CPU. Gradients are off."""
    with torch.no_grad():
        batches = each_batch(model, queries, work, label=label, total=len(queries), apart=apart, room=room)
        indices, values = zip(*((batch.indices, value.cpu()) for batch, value in batches), strict=True)
    return torch.cat(values)[torch.tensor([*chain(*indices)]).argsort()]


def summed[Key](
    model: Model,
    queries: Sequence[Query],
    work: Callable[[Batch], dict[Key, Tensor]],
    *,
    label: str | None = None,
    apart: Apart = None,
) -> dict[Key, Tensor]:
    """The sum over all batches of each tensor that `work` returns."""

    def run(group: Numbered) -> dict[Key, Tensor]:
        return work(make_batch(model, group, apart=apart))

    return total_of(own_share(run, _groups(model, queries), label, len(queries)))


def batches(model: Model, queries: Iterable[Query]) -> Iterator[Batch]:
    """For work whose results must stay in this process. Every process gets them all."""
    return (make_batch(model, group) for group in _groups(model, queries))


def _groups(model: Model, queries: Iterable[Query], room: int = 1) -> Iterator[Numbered]:
    numbered = enumerate(queries)
    while window := list(islice(numbered, SORTED_AT_ONCE)):
        yield from _batched(model, window, room * token_budget(model))


def make_batch(model: Model, group: Numbered, *, apart: Apart = None) -> Batch:
    indices, queries = zip(*group, strict=True)
    longest = max(queries, key=lambda query: query.longest)
    model.check_length(longest.longest, longest.where)
    trees = longest.longest <= model.architecture.window and takes_trees(model)
    trees = trees and (not queries[0].shown or is_embedded(model, queries[0].shown))
    return pack(indices, queries, even_width=_even_width(model) if trees else None, apart=apart, device=model.device)


def tabulate(
    model: Model, queries: Iterable[Query], *, normalise: bool = True, label: str | None = None, total: int = 0
) -> Float[Tensor, "example line cell"]:
    """All reads of all queries, in their order, on the CPU."""
    with torch.no_grad():
        work = each_batch(
            model, queries, lambda batch: log_probs(model, batch, normalise=normalise), label=label, total=total
        )
        return collate((batch.indices, table) for batch, table in work)


def collate(
    pieces: Iterable[tuple[Sequence[int], Float[Tensor, "*variant example line cell"]]],
) -> Float[Tensor, "*variant example line cell"]:
    """Joins the tables of batches into one, in the order of the examples."""
    kept = [(list(indices), table.cpu()) for indices, table in pieces]
    lines, cells = (max(table.shape[axis] for _, table in kept) for axis in (-2, -1))
    count = sum(len(indices) for indices, _ in kept)
    whole = torch.full((*kept[0][1].shape[:-3], count, lines, cells), -torch.inf)
    for indices, table in kept:
        whole[..., indices, : table.shape[-2], : table.shape[-1]] = table
    return whole


def takes_trees(model: Model) -> bool:
    """Whether the model obeys a mask and positions of our making. Its class must promise so, and a trial must agree."""
    kernel = model.module.config.get_text_config(decoder=True)._attn_implementation
    if ("trees", kernel) not in model.memo:
        promised = model.module._supports_attention_backend and not model.module._is_stateful
        suitable = model.architecture.kind == "causal" and model.architecture.window > 0 and kernel in ("sdpa", "eager")
        model.memo["trees", kernel] = promised and suitable and _tree_matches_plain_rows(model)
    return model.memo["trees", kernel]


def _tree_matches_plain_rows(model: Model) -> bool:
    prompts = Prompt((5, 6, 7, 8, 9), 4), Prompt((5, 6, 10, 11), 3)
    query = Query(prompts, (tuple(TokenLogProb(1, 3, token) for token in range(12)),))
    with torch.no_grad(), model.unedited():
        plain = log_probs(model, pack([0], [query], even_width=None, apart=None, device=model.device))
        try:
            tree = log_probs(model, pack([0], [query], even_width=1000, apart=None, device=model.device))
        except RuntimeError, ValueError, TypeError, IndexError, NumericalError:
            return False
    tolerance = max(1e-4, 4 * torch.finfo(model.dtype).eps)
    return torch.allclose(tree, plain, rtol=tolerance, atol=tolerance)


def _even_width(model: Model) -> int:
    # By operations it is about six times the model's width, but attention kernels run four times slower than matrices.
    return 3 * model.module.get_input_embeddings().weight.shape[-1] // 2


def _batched(model: Model, window: Numbered, budget: int) -> Iterator[Numbered]:
    """Queries of like length, as many at a time as the budgets for tokens and logits allow."""
    max_places = place_budget(model)
    group: list[tuple[int, Query]] = []
    tokens = places = 0
    for index, query in alike_together(model, window):
        size = distinct_tokens(query) if takes_trees(model) else len(set(query.prompts)) * query.longest
        read_at = min(size, len({read[:2] for line in query.reads for read in line}))
        # Without trees every row is as wide as the longest, and they come in rising order.
        tokens = tokens if takes_trees(model) else sum(len(set(one.prompts)) for _, one in group) * query.longest
        unlike = bool(group) and bool(group[0][1].shown) != bool(query.shown)
        if group and (unlike or tokens + size > budget or places + read_at > max_places):
            yield group
            group, tokens, places = [], 0, 0
        group.append((index, query))
        tokens, places = tokens + size, places + read_at
    yield group


def alike_together(model: Model, window: Numbered) -> Numbered:
    """Sorts queries so that neighbours need little padding."""

    def likeness(entry: tuple[int, Query]) -> tuple[object, ...]:
        query = entry[1]
        if query.shown:  # the questions about one picture share its tokens
            return 1, query.shown.picture, query.longest
        if not takes_trees(model):
            return 0, query.longest
        return 0, distinct_tokens(query) if query.longest > SHORT_PROMPT else 0, query.prompts

    return sorted(window, key=likeness)
