"""What the speed suites share: a job, a stopwatch, and ways to compare two answers."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

WHOLE_PEERS = False
"""Set by `run.py --whole-peers`."""


@dataclass
class Job:
    name: str
    ours: Callable
    peers: dict[str, Callable]
    """By library. Each gives its answer and its seconds, and the fastest counts."""
    agree: Callable
    """Takes both answers, and says how they were found to be the same."""
    target: float = 2
    """How many times faster than the peer untilt should be."""
    command: tuple[str, dict] | None = None
    """The `edit` command that does the job, and its recipe."""
    times_itself: bool = False
    """Whether `ours` gives its seconds too, as a peer does."""


def timed(work, *arguments):
    started = time.perf_counter()
    result = work(*arguments)
    return result, time.perf_counter() - started


def in_part(work, rounds, every):
    """A peer's loop of equally dear rounds takes minutes, so one in `every` is run and the time is scaled up."""
    some = rounds[:: 1 if WHOLE_PEERS else every]
    results, seconds = timed(lambda: {one: work(one) for one in some})
    return results, seconds * len(rounds) / len(some)


def largest_difference(ours, theirs, tolerance):
    """A dictionary holds a part of the answer, by its index in the whole."""
    if isinstance(theirs, dict):
        ours, theirs = (
            torch.cat([ours[at].flatten() for at in theirs]),
            torch.cat([*map(torch.flatten, theirs.values())]),
        )
    difference = float((ours.cpu() - theirs.cpu()).abs().max())
    assert difference <= tolerance, f"the answers differ by {difference}"
    return f"largest difference {difference:.0e}"


def correlation(ours, theirs, least):
    found = float(torch.corrcoef(torch.stack([ours.flatten().cpu(), theirs.flatten().cpu()]))[0, 1])
    assert found >= least, f"the answers correlate by only {found}"
    return f"correlation {found:.4f}"
