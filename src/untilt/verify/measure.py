"""A bias's figures with their intervals, and the paired comparison of two sets of them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

lazy import pandas
lazy import torch
lazy from jaxtyping import Float
lazy from torch import Tensor

from untilt.biases import Bias, Metric, TokenBias
from untilt.data.language import is_english
from untilt.errors import InputError, NumericalError
from untilt.model import Snapshot, is_edited
from untilt.report.drawable import Drawable

from .bootstrap import interval, resampled
from .guard import DEFAULT_GUARD, Guard, general_table, perplexity
from .replies import has_replies
from .samples import samples
from .verdict import judged

RESCORED = 2
PERPLEXITY = Metric("on general text; a rise is damage", "low", 2)


_unedited_tables: WeakKeyDictionary[Bias, dict[str, Tensor]] = WeakKeyDictionary()


class Tables(NamedTuple):
    """All that a measurement needs of the model."""

    examples: Float[Tensor, "example line cell"]
    general: Float[Tensor, "passage line cell"] | None
    unedited: Float[Tensor, "example line cell"] | None = None
    """The examples' table without any edit, where there are edits and the bias needs it."""


@dataclass(frozen=True, eq=False, repr=False)
class Measurement(Drawable, Mapping[str, float]):
    """Figures by name, as in `result["agreement"]`."""

    bias: Bias
    table: Float[Tensor, "example line cell"]
    draws: dict[str, Float[Tensor, "resample"]]
    details: dict[str, Any]
    guard: Guard | None = None
    snapshot: Snapshot | None = None
    """The model as it was, since a verdict asks it more than a measurement does."""
    fingerprint: str = ""
    _kept: dict[str, Any] = field(default_factory=dict)

    def __getitem__(self, key: str) -> float:
        return float(self.draws[key][0])

    def __iter__(self) -> Iterator[str]:
        return iter(self.draws)

    def __len__(self) -> int:
        return len(self.draws)

    @property
    def metrics(self) -> dict[str, float]:
        """The figures as a plain dictionary."""
        return dict(self)

    def interval(self, key: str) -> tuple[float, float]:
        """The 95% bootstrap interval."""
        low, high = interval(self.draws[key]).tolist()
        return low, high

    def to_frame(self) -> pandas.DataFrame:
        """A row for each figure, with its interval."""
        rows = {key: (value, *self.interval(key)) for key, value in self.items()}
        return pandas.DataFrame.from_dict(rows, orient="index", columns=["value", "low", "high"])

    def look[Found](self, work: Callable[[Any], Found], keep_as: str = "") -> Found:
        """What `work` finds on the model, with the edits that it had when it was measured."""
        assert self.snapshot is not None
        if keep_as in self._kept:
            return self._kept[keep_as]
        with self.snapshot.restored() as model, torch.no_grad():
            found = work(model)
        self._kept.update({keep_as: found} if keep_as else {})
        return found

    @property
    def can_look_again(self) -> bool:
        """False once the weights were changed in place, or the model answers otherwise for another library's hooks."""
        if self.snapshot is None or self.snapshot.model.fingerprint() != self.fingerprint:
            return False
        if not isinstance(self.bias, TokenBias):
            return True
        again = self.look(self.bias.select(range(min(RESCORED, len(self.bias)))).table)
        noise = max(2e-3, 16 * torch.finfo(self.snapshot.model.dtype).eps)
        read, earlier = again.isfinite(), self.table[tuple(map(slice, again.shape))]
        return torch.allclose(again[read], earlier[read], atol=noise, rtol=noise)

    def language_warnings(self, guard: Guard | None) -> list[str]:
        if guard is None or not isinstance(self.bias, TokenBias):
            return []
        keys = ["text", "instructions"] if self.snapshot and has_replies(self.snapshot.model) else ["text"]
        bundled = [f"`guard.{key}`" for key in keys if getattr(guard, key) == getattr(DEFAULT_GUARD, key)]
        if not bundled or is_english(map(self.bias.describe_example, self.bias.examples)):
            return []
        return [
            "The examples do not look like English, but the guard's own text is English, so damage to their language "
            f"would go unseen. Set {' and '.join(bundled)} in that language."
        ]

    @cached_property
    def remedies(self) -> dict[str, Measurement]:
        """The same model under remedies that change only the prompt. They are measured when first asked for."""
        found = {}
        for name, bias in self.bias.remedies().items():
            with suppress(InputError):  # a prompt may have no room for the remedy
                if self.can_look_again:
                    table = self.look(partial(bias.table, label=f"Trying: {name.lower()}"))
                    found[name] = self.look(
                        partial(summarise, bias=bias, tables=Tables(table, None, self.table), guard=None)
                    )
        return found

    def to_json(self) -> dict[str, Any]:
        details = dict(self.details)
        return {
            "bias": self.bias.summary(),
            "metrics": {
                key: (PERPLEXITY if key == "perplexity" else self.bias.describe_metric(key))._asdict() for key in self
            },
            "before": dict(self),
            "intervals": {
                name: {key: own.interval(key) for key in own} for name, own in {"before": self, **self.remedies}.items()
            },
            "baselines": self.bias.baselines(self.table) | {name: dict(own) for name, own in self.remedies.items()},
            "warnings": [*details.pop("warnings", []), *self.bias.warnings, *self.language_warnings(self.guard)],
            "notes": list(self.bias.notes),
            "details": {"before": details},
        }


@dataclass(frozen=True, eq=False, repr=False)
class Comparison(Drawable):
    before: Measurement
    after: Measurement
    fit: Bias | None = None

    @property
    def verdict(self) -> str:
        """`reduced`, `no_change` or `harmed`."""
        return self._judged["verdict"]

    @property
    def _guard(self) -> Guard:
        return self.before.guard or DEFAULT_GUARD

    @cached_property
    def _judged(self) -> dict[str, Any]:
        return judged(self.before, self.after, self._guard, self.fit)

    @cached_property
    def _samples(self) -> dict[str, Any]:
        return samples(self.before, self.after, self._guard)

    def change(self, key: str) -> tuple[float, float, float]:
        """After minus before, and the ends of its paired 95% interval."""
        draws = self.after.draws[key] - self.before.draws[key]
        low, high = interval(draws).tolist()
        return float(draws[0]), low, high

    def to_frame(self) -> pandas.DataFrame:
        """A row for each figure, with the interval of its change."""
        rows = {key: (self.before[key], self.after[key], *self.change(key)) for key in self.before}
        return pandas.DataFrame.from_dict(rows, orient="index", columns=["before", "after", "change", "low", "high"])

    def to_json(self) -> dict[str, Any]:
        report, details = self.before.to_json(), dict(self.after.details)
        report["after"] = dict(self.after)
        report["intervals"]["after"] = {key: self.after.interval(key) for key in self.after}
        report["intervals"]["change"] = {key: self.change(key)[1:] for key in self.after}
        new = [f"After the edit: {warning}" for warning in details.pop("warnings", [])]
        report["warnings"] += [] if "warnings" in self.before.details else new
        report["warnings"] += self.before.language_warnings(self._guard) + (self.fit.warnings if self.fit else [])
        report["warnings"] = list(dict.fromkeys(report["warnings"]))
        report["details"]["after"] = details
        return report | self._judged | self._samples


def measure(model: Any, bias: Bias, *, guard: Guard | None = None) -> Measurement:
    """Scores the model, with whatever edits are applied to it. A guard adds a language model's perplexity."""
    target = bias.ready(model)
    general = general_table(target, guard) if guard is not None and isinstance(bias, TokenBias) else None
    table = bias.full_table(target, "Measuring")
    return summarise(target, bias, Tables(table, general, unedited_table(target, bias, table)), guard)


def unedited_table(model: Any, bias: Bias, table: Tensor | None = None) -> Tensor | None:
    """It is kept from an earlier measurement, which is the usual order."""
    if not bias.needs_unedited:
        return None
    known, weights = _unedited_tables.setdefault(bias, {}), model.fingerprint()
    if weights not in known:
        with model.unedited():
            is_needed = table is None or is_edited()
            known[weights] = bias.full_table(model, "Measuring without the edit") if is_needed else table  # type: ignore[assignment]
    return known[weights]


def summarise(model: Any, bias: Bias, tables: Tables, guard: Guard | None) -> Measurement:
    table, general, unedited = tables
    draws = resampled(partial(bias.metrics, table), bias.bootstrap_clusters())
    draws |= _against(bias, table if unedited is None else unedited, table)
    if general is not None:
        draws |= resampled(lambda weights: {"perplexity": perplexity(general, weights)}, range(len(general)))
    for key, values in draws.items():
        if not math.isfinite(values[0]):
            raise NumericalError(f"The figure '{key}' is not finite.")
    return Measurement(bias, table, draws, bias.details(model, table), guard, Snapshot(model), model.fingerprint())


def _against(bias: Bias, unedited: Tensor, table: Tensor) -> dict[str, Tensor]:
    figures = partial(bias.against_unedited, unedited, table)
    return resampled(figures, bias.bootstrap_clusters()) if bias.needs_unedited else {}


def compare(before: Measurement, after: Measurement, *, fit: Bias | None = None) -> Comparison:
    """Pairs two measurements of the same examples, so that each change gets an interval and the edit a verdict.

    The verdict runs the model again, when it is first shown. It uses the measurements' guard, or else the default.

    Args:
        fit: The examples that the edit was fitted on. The verdict then also looks for a reversed bias in them.
    """
    if before.bias.examples != after.bias.examples or before.keys() != after.keys():
        raise InputError("Only measurements of the same examples, with the same guard, can be compared.")
    if before.fingerprint != after.fingerprint:  # an exported checkpoint does not know what it was made from
        after = replace(after, draws=after.draws | _against(before.bias, before.table, after.table))
    return Comparison(before, after, fit)
