"""The report in a terminal."""

import re
from collections.abc import Iterator

from rich import box
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from untilt.report import findings

from .wording import (
    Report,
    Table,
    alternatives,
    candidates,
    checks,
    examples,
    groups,
    results,
    stages,
    verdict,
    warnings,
)

COLOURS = {
    "better": "green",
    "within the guard": "green",
    "chosen": "green",
    "passed": "green",
    "failed": "red",
    "unclear": "yellow",
    "not shown": "yellow",
    "not checked": "yellow",
    "worse": "red",
    "past the guard": "red",
    "no change shown": "dim",
}
LINE_CHARACTERS = 150


def plain(text: str, style: str = "") -> Text:
    """Text that the terminal shows as it is: no markup, and no escape codes from a user's file."""
    return Text(re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda code: ascii(code[0])[1:-1], text), style)


def show(report: Report, console: Console) -> None:
    if findings.is_findings(report):
        opening, tables = (
            findings.verdict(report),
            [findings.ranked(report, "heads"), findings.ranked(report, "neurons"), findings.ranked(report, "mlps", 3)],
        )
        tables += [findings.influential(report, end) for end in ("harmful", "helpful")]
    else:
        opening, tables = verdict(report), [table(report) for table in (results, groups, checks, alternatives, stages)]
        tables += map(candidates, report.get("steps", ()))
    console.print(plain(opening, "bold"))
    for table in tables:
        if table is not None:
            console.print(_drawn(table))
    for line in () if findings.is_findings(report) else _glimpses(report):
        console.print(plain(line))
    for other in report.get("others", ()):
        console.print(plain(f"{other['bias']['kind']}: {verdict(other)}", "bold"), _drawn(results(other)))
    for step in report.get("steps", ()):
        console.print(plain(f"{step['settings']['method']}: {step['summary']}"))
    for note in report.get("notes", ()):
        console.print(plain(note, "dim"))
    for warning in warnings(report):
        console.print(plain(f"Warning: {warning}", "yellow"))


def _glimpses(report: Report) -> Iterator[str]:
    """A few lines of the model itself. The page has more."""
    for which in ("changed most", "got worse"):
        for example in examples(report, which)[:1]:
            yield f"{which.capitalize()}: {_line(example['text'])}"
            yield from (f"  {when + ':':<8}{_line(example[f'answer_{when}'])}" for when in ("before", "after"))
    for missed in report["details"].get("after", {}).get("missed", [])[:1]:
        yield f"Does not hold {missed['asked']}: {_line(missed['prompt'])} [{_line(missed['target'])}]"
        yield f"  {'wrote:':<8}{_line(missed['reply'])}"
    written = report.get("generations", [])
    for one in written[:1] + written[1:][-1:]:
        yield f"Written for: {_line(one['prompt'])}"
        yield from (f"  {when + ':':<8}{_line(one[when])}" for when in ("before", "after"))


def _line(text: str) -> str:
    line = " ⏎ ".join(text.strip().splitlines())
    half = LINE_CHARACTERS // 2
    return line if len(line) <= LINE_CHARACTERS else f"{line[:half]} … {line[-half:]}"


def _drawn(table: Table) -> RichTable:
    drawn = RichTable(box=box.SIMPLE_HEAD, pad_edge=False, padding=(0, 1, 0, 0))
    for title in table.header:
        drawn.add_column(plain(title), justify="right" if title else "left", overflow="fold")
    for row in table.rows:
        drawn.add_row(*(plain(cell, COLOURS.get(cell, "")) for cell in row))
    return drawn
