"""Times untilt beside its peers, at the same dtype and threads, and checks that the answers agree."""

import importlib
import json
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import timing
import torch
from commands import peer_start, run_command
from common import parser

from untilt.cli import reuse_freed_memory
from untilt.model import kernels

SUITES = sorted(file.stem.removeprefix("speed_") for file in Path(__file__).parent.glob("speed_*.py"))
reuse_freed_memory()  # as the command does, and for the peers too


def matrix_peak():
    """Operations a second on large float32 matrices, by the faster of torch's kernel and untilt's."""
    square = torch.randn(2048, 2048, device=torch.accelerator.current_accelerator(check_available=True))
    products = [lambda: float((square @ square)[0, 0]), lambda: float(kernels.linear(square, square)[0, 0])]
    return 2 * len(square) ** 3 / min(timing.timed(product)[1] for product in products * 10)


@contextmanager
def counting():
    """Yields a list that gets the operations of each product with a weight. Attention and solves are left out."""
    operations, linear = [], kernels.linear

    def counted(inputs, weight, bias=None):
        operations.append(2 * inputs.numel() * len(weight))
        return linear(inputs, weight, bias)

    with patch.object(kernels, "linear", counted):
        yield operations


def rows_of(job, size, interfaces, peak):
    with counting() as operations:
        ours, ours_s = job.ours() if job.times_itself else timing.timed(job.ours)
    answers = {library: peer() for library, peer in job.peers.items()}
    library = min(answers, key=lambda library: answers[library][1])
    theirs, peer_s = answers[library]

    def row(interface, ours_s, peer_s, target, agreement):
        named = {"job": f"{job.name} ({interface})", "peer": library, "size": size, "interface": interface}
        shown = {"share_of_peak": sum(operations) / ours_s / peak, "agreement": agreement}
        return named | {"ours_s": ours_s, "peer_s": peer_s, "target": target} | shown

    agreement = job.agree(ours, theirs)
    if "Python" in interfaces:
        yield row("Python", ours_s, peer_s, job.target, agreement)
    if "CLI" in interfaces and job.command:
        seconds, agreement = run_command(*job.command, ours)
        yield row("CLI", seconds, peer_s + peer_start(library, job.command[1]["model"]), 2, agreement)


def suite_jobs(name, arguments):
    try:
        suite = importlib.import_module(f"speed_{name}")
    except ModuleNotFoundError as error:
        print(f"The suite {name} is skipped: {error}. The top of its file says how to install that.")
        return
    for size in arguments.sizes:
        yield from ((job, size) for job in suite.jobs(arguments.data.resolve(), size == "large"))


options = parser(__doc__)
options.add_argument("--only", nargs="+", choices=SUITES, default=SUITES)
options.add_argument("--sizes", nargs="+", choices=["small", "large"], default=["small", "large"])
options.add_argument("--through", nargs="+", choices=["Python", "CLI"], default=["Python", "CLI"])
options.add_argument("--whole-peers", action="store_true", help="run every round of the peers' long loops")
options.add_argument("--json", type=Path, help="write the rows here too")
arguments = options.parse_args()
timing.WHOLE_PEERS, rows, peak = arguments.whole_peers, [], matrix_peak()

print(f"Matrix peak: {peak / 1e9:.0f} GFLOP/s on {torch.get_num_threads()} threads.\n")
print("| job | untilt, s | peer | its s | times faster | target | of peak | answers |\n" + "| --- " * 8 + "|")
for name in arguments.only:
    for job, size in suite_jobs(name, arguments):
        for row in rows_of(job, size, arguments.through, peak):
            print(
                "| {job} | {ours_s:.2f} | {peer} | {peer_s:.2f} | {ratio:.2f} | {target:g} | {share_of_peak:.0%} "
                "| {agreement} |".format(**row, ratio=row["peer_s"] / row["ours_s"]),
                flush=True,
            )
            rows.append(row)
            if arguments.json:
                arguments.json.write_text(json.dumps(rows, indent=1), encoding="utf-8")
