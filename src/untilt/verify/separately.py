"""Scores many edits, each alone and on its own example, as benchmarks of single edits do."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

lazy import torch

from untilt.biases import TokenBias
from untilt.edits.changes import attached
from untilt.edits.edit import Edit
from untilt.errors import InputError
from untilt.model.runner import collate, tabulate
from untilt.progress import progress

from .guard import Guard, general_table
from .measure import Measurement, Tables, summarise, unedited_table


def measure_each(model: Any, bias: TokenBias, edits: Sequence[Edit], *, guard: Guard | None = None) -> Measurement:
    """Scores each example under its own edit, as `Method.fit_each` gives them.

    The guard's passages are dealt round the edits. `details["worst_increase"]` is the most that any one edit raised
    perplexity on its own passages, which shows a collapse.
    """
    if len(edits) != len(bias):
        raise InputError(f"There are {len(bias):,} examples and {len(edits):,} edits. Each needs its own.")
    target = bias.ready(model)
    passages = guard.queries(target, "check") if guard else []
    unedited = general_table(target, guard) if guard else torch.zeros(0, 0, 0)
    tables, rises, readers, worst = [], torch.zeros_like(unedited), torch.zeros(len(unedited), 1, 1), 0.0
    with progress("Scoring each edit", len(edits)) as advance:
        for index, edit in enumerate(edits):
            with attached(target, edit.changes):
                tables.append(([index], bias.select([index]).full_table(target)))
                if dealt := list(range(len(passages)))[index % max(len(passages), 1) :: len(edits)]:
                    own = tabulate(target, [passages[number] for number in dealt])
                    rise = (unedited[dealt, :, : own.shape[-1]] - own).nan_to_num(0)
                    rises[dealt, :, : own.shape[-1]] += rise
                    readers[dealt] += 1
                    worst = max(worst, float((rise.sum() / own.isfinite().sum()).expm1()))
            advance(1)
    general = unedited - rises / readers if guard else None
    found = summarise(target, bias, Tables(collate(tables), general, unedited_table(target, bias)), guard)
    found.details.update({"worst_increase": worst} if guard else {})
    return replace(found, snapshot=None)  # no one model gave these figures
