"""What the benchmarks share: a stopwatch, and one row of results."""

import time
from dataclasses import dataclass


@dataclass
class Timing:
    job: str
    peer: str
    ours_s: float
    peer_s: float
    target: float
    """How many times faster than the peer untilt should be."""
    agreement: str
    """How the two answers were found to be the same."""


def timed(work):
    started = time.perf_counter()
    result = work()
    return result, time.perf_counter() - started


def largest_difference(ours, theirs, tolerance):
    difference = float((ours - theirs).abs().max())
    assert difference <= tolerance, f"the answers differ by {difference}"
    return f"largest difference {difference:.0e}"
