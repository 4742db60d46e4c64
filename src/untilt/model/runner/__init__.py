"""One runner for all methods and locators. Each of its shortcuts is tested against the plain pass."""

from .batching import (
    alike_together,
    batches,
    by_example,
    collate,
    each_batch,
    make_batch,
    summed,
    tabulate,
    takes_trees,
)
from .decoding import greedy
from .packing import Apart, Batch, distinct_tokens
from .passes import activations, distributions, log_probs
from .replay import Replay
from .resuming import Streams
