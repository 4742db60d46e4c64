"""Works through batches: shared out among the processes, and halved where they do not fit in memory."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any

lazy import torch
lazy from accelerate.utils import recursively_apply, send_to_device
lazy from torch import Tensor

from untilt import processes
from untilt.progress import progress

from .room import is_out_of_memory


def in_halves[Item, Result](
    work: Callable[[Sequence[Item]], Result], groups: Iterable[Sequence[Item]]
) -> Iterator[Result]:
    """The results, in the order of the items."""
    for group in groups:
        try:
            results = [work(group)]
        except RuntimeError as error:
            if len(group) == 1 or not is_out_of_memory(error):
                raise
            results = []  # the halves run outside the handler, which keeps the failed pass's tensors alive
        yield from results or in_halves(work, (group[: len(group) // 2], group[len(group) // 2 :]))


def own_share[Item, Result](
    work: Callable[[Sequence[Item]], Result], groups: Iterable[Sequence[Item]], label: str | None, total: int
) -> Iterator[list[Result]]:
    """Deals the groups round the processes, and yields what this one made of each round."""
    remaining, rank = iter(groups), processes.rank()
    with progress(label, total) as advance:
        while dealt := list(islice(remaining, processes.count())):
            yield list(in_halves(work, dealt[rank : rank + 1]))
            advance(sum(map(len, dealt)))


def from_all[Result](rounds: Iterable[list[Result]], device: torch.device | str) -> Iterator[Result]:
    """Every process's results, in the order that one process would have had them."""
    if processes.count() == 1:
        return chain.from_iterable(rounds)

    def sent(own: list[Result]) -> tuple[Any, Any]:
        # Each tensor arrives where `work` left it: on the CPU, or on this process's accelerator.
        return send_to_device(own, "cpu"), [not tensor.is_cpu for tensor in tensors_in(own)]

    def received(own: Any, accelerated: list[bool]) -> list[Result]:
        flags = iter(accelerated)
        return recursively_apply(lambda tensor: tensor.to(device) if next(flags) else tensor, own)

    return (result for own in rounds for message in processes.from_each(sent(own)) for result in received(*message))


def tensors_in(value: Any) -> list[Tensor]:
    found: list[Tensor] = []
    recursively_apply(lambda tensor: found.append(tensor) or tensor, value)  # type: ignore[func-returns-value]
    return found


def total_of[Key](rounds: Iterable[list[dict[Key, Tensor]]]) -> dict[Key, Tensor]:
    """The sum of each tensor over all batches. Processes exchange only their totals."""
    totals: dict[Key, Tensor] = {}
    for part in chain.from_iterable(rounds):
        for key in list(part):
            totals[key] = totals[key].add_(part.pop(key)) if key in totals else part.pop(key)
    return processes.summed_over_all(totals)
