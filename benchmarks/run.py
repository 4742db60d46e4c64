"""Times untilt beside its peers, in one process, at the same dtype and threads, and checks that the answers agree."""

import argparse
import importlib
import json
from dataclasses import asdict
from pathlib import Path

SUITES = sorted(file.stem.removeprefix("speed_") for file in Path(__file__).parent.glob("speed_*.py"))

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--only", nargs="+", choices=SUITES, default=SUITES)
parser.add_argument("--large", action="store_true", help="use the larger inputs")
parser.add_argument("--data", type=Path, default=Path("../shared/data"), help="the folder of public benchmark files")
parser.add_argument("--json", type=Path, help="write the rows here too")
arguments = parser.parse_args()

rows = []
for suite in arguments.only:
    for row in importlib.import_module(f"speed_{suite}").jobs(arguments.data, arguments.large):
        print(
            f"{row.job}: {row.ours_s:.2f} s, {row.peer} {row.peer_s:.2f} s, "
            f"{row.peer_s / row.ours_s:.1f} times faster (target {row.target:g}); {row.agreement}"
        )
        rows.append(asdict(row))
if arguments.json:
    arguments.json.write_text(json.dumps(rows, indent=1))
