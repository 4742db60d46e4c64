"""One runner for all methods and locators. Each of its shortcuts is tested against the plain pass."""

from untilt.model.runner.batching import (
    alike_together,
    by_example,
    collate,
    each_batch,
    make_batch,
    summed,
    tabulate,
    takes_trees,
)
from untilt.model.runner.packing import Apart, Batch, distinct_tokens
from untilt.model.runner.passes import activations, distributions, log_probs
from untilt.model.runner.replay import Replay
from untilt.model.runner.resuming import Streams
