"""A bias's figures with their intervals, and the paired comparison of two sets of them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from untilt.biases.bias import Bias, LanguageBias, Metric
from untilt.deferred import pandas
from untilt.errors import InputError, NumericalError
from untilt.model.runner import tabulate
from untilt.report.drawable import Drawable
from untilt.verify.bootstrap import interval, resampled
from untilt.verify.guard import Guard, perplexity

if TYPE_CHECKING:
    from jaxtyping import Float
    from torch import Tensor

PERPLEXITY = Metric("on general text; a rise is damage", "low", 2)


class Tables(NamedTuple):
    """All that a measurement needs of the model."""

    examples: Float[Tensor, "example line cell"]
    general: Float[Tensor, "passage line cell"] | None


@dataclass(frozen=True, eq=False, repr=False)
class Measurement(Drawable, Mapping[str, float]):
    """Figures by name, as in `result["agreement"]`."""

    bias: Bias
    table: Float[Tensor, "example line cell"]
    draws: dict[str, Float[Tensor, "resample"]]
    details: dict[str, Any]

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

    def to_json(self) -> dict[str, Any]:
        details = dict(self.details)
        baselines = {
            name: {key: value for key, value in self.bias.figures(table).items() if key != "answer_mass"}
            for name, table in self.bias.baselines(self.table).items()
        }
        return {
            "bias": self.bias.summary(),
            "metrics": {
                key: (PERPLEXITY if key == "perplexity" else self.bias.describe_metric(key))._asdict() for key in self
            },
            "before": dict(self),
            "intervals": {"before": {key: self.interval(key) for key in self}},
            "baselines": baselines,
            "warnings": details.pop("warnings", []),
            "notes": list(self.bias.notes),
            "details": {"before": details},
        }


@dataclass(frozen=True, eq=False, repr=False)
class Comparison(Drawable):
    before: Measurement
    after: Measurement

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
        warnings = details.pop("warnings", [])
        report["warnings"] = report["warnings"] or [f"After the edit: {warning}" for warning in warnings]
        report["details"]["after"] = details
        return report


def measure(model: Any, bias: Bias, *, guard: Guard | None = None) -> Measurement:
    """Scores the model, with whatever edits are applied to it. A guard adds a language model's perplexity."""
    target = bias.ready(model)
    general = general_table(target, guard) if guard is not None and isinstance(bias, LanguageBias) else None
    return summarise(target, bias, Tables(bias.table(target, "Measuring"), general))


def general_table(model: Any, guard: Guard) -> Float[Tensor, "passage line cell"]:
    probes = guard.probes(model, "check")
    return tabulate(model, probes, label="Reading general text", total=len(probes))


def summarise(model: Any, bias: Bias, tables: Tables) -> Measurement:
    table, general = tables
    draws = resampled(partial(bias.metrics, table), bias.families())
    if general is not None:
        draws |= resampled(lambda weights: {"perplexity": perplexity(general, weights)}, range(len(general)))
    for key, values in draws.items():
        if not math.isfinite(values[0]):
            raise NumericalError(f"The figure '{key}' is not finite.")
    return Measurement(bias, table, draws, bias.details(model, table))


def compare(before: Measurement, after: Measurement) -> Comparison:
    """Pairs two measurements of the same examples, so that each change gets an interval."""
    if before.bias.examples != after.bias.examples or before.keys() != after.keys():
        raise InputError("Only measurements of the same examples, with the same guard, can be compared.")
    return Comparison(before, after)
