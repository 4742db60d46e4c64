"""Progress bars, on standard error."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
lazy from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

console = Console(stderr=True, markup=False, highlight=False, emoji=False)
SECONDS_BETWEEN_LINES = 30


@contextmanager
def progress(label: str | None, total: int) -> Iterator[Callable[[int], None]]:
    """Yields a function that advances the bar. Logs get a line now and then instead. No label, no bar."""
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    drawn = console.is_terminal or console.is_jupyter
    bar = Progress(*columns, console=console, transient=True, disable=not (label and drawn))
    task = bar.add_task(label or "", total=total)
    last_line = time.monotonic()

    def advance(steps: int) -> None:
        nonlocal last_line
        bar.advance(task, steps)
        if label and not drawn and time.monotonic() - last_line > SECONDS_BETWEEN_LINES:
            last_line = time.monotonic()
            console.print(f"{label}: {bar.tasks[0].completed:.0f}/{total}")

    if bar.disable:
        yield advance
    else:
        with bar:
            yield advance
