"""Peak memory and time of SteerFair's fit and search as the questions grow, each size in a process of its own."""

import argparse
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from common import PERPLEXITY_ONLY

import untilt


def fit(path, count):
    model, bias = untilt.load("HuggingFaceTB/SmolLM2-135M-Instruct"), untilt.OptionOrder.read(path, limit=count)
    started = time.perf_counter()
    untilt.SteerFair().fit(model, bias, guard=PERPLEXITY_ONLY)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    return f"{count} questions: {time.perf_counter() - started:.0f} s, peak {peak:.2f} GiB"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("../shared/data"))
    parser.add_argument("--sizes", type=int, nargs="+", default=[25, 250])
    arguments = parser.parse_args()
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        for size in arguments.sizes:
            print(pool.submit(fit, arguments.data / "arc_easy/train.json", size).result())
