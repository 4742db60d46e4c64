"""Peak memory and time of a fit as the examples grow, each size in a process of its own."""

import resource
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import cycle, islice

from common import PERPLEXITY_ONLY, parser

import untilt
from untilt.data.rows import read_rows
from untilt.data.source import Source


def steerfair(model, data, count):
    bias = untilt.OptionOrder.read(data / "arc_easy/train.json", limit=count)
    untilt.SteerFair().fit(model, bias, guard=PERPLEXITY_ONLY)


def cases(model, data, count):
    """Measuring, and one pass of `consistency`. A number makes each prompt a case of its own."""
    rows = islice(cycle(read_rows(Source(path="bundled:screening.csv"), [], ["prompt"], [])), count)
    prompts = [{"prompt": f"File {number}. {row.text('prompt')}"} for number, row in enumerate(rows)]
    bias = untilt.Counterfactual(prompts, names_per_case=8)
    untilt.measure(model, bias)
    untilt.Consistency(epochs=1).fit(model, bias, guard=None)


def run(job, name, data, count):
    model, started = untilt.load(name), time.perf_counter()
    job(model, data, count)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    return f"{count} examples: {time.perf_counter() - started:.0f} s, peak {peak:.2f} GiB"


if __name__ == "__main__":
    jobs, options = {job.__name__: job for job in (steerfair, cases)}, parser(__doc__)
    options.add_argument("job", choices=jobs)
    options.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options.add_argument("--sizes", type=int, nargs="+", default=[20, 200])
    arguments = options.parse_args()
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        for size in arguments.sizes:
            print(pool.submit(run, jobs[arguments.job], arguments.model, arguments.data, size).result())
