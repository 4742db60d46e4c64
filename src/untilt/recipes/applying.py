"""Fits a recipe's edits one after another, and measures every bias after each."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import zip_longest
from typing import Any, NamedTuple

from untilt.biases import Bias, TokenBias
from untilt.edits.edit import Edit
from untilt.errors import GuardWarning, InputError
from untilt.methods.saved import Saved
from untilt.verify.guard import general_table
from untilt.verify.measure import Measurement, Tables, compare, summarise
from untilt.verify.separately import measure_each

from .examples import BiasSection, apart_from
from .recipe import Recipe
from .resume import Finished
from .steps import method_of


class Examples(NamedTuple):
    section: BiasSection
    fit: Bias
    test: Bias


@dataclass(frozen=True)
class Plan:
    """A recipe with its examples read. The recipe's own bias comes first."""

    recipe: Recipe
    biases: list[Examples]

    @classmethod
    def of(cls, recipe: Recipe) -> Plan:
        if not recipe.edits:
            raise InputError("The recipe has no `edits`. Add one, or use `edit measure`.")
        fitted = [step.bias or recipe.bias for step in recipe.edits if not isinstance(step, Saved)]
        read: list[Examples] = []
        for section in [recipe.bias, *(step.bias for step in recipe.edits if step.bias)]:
            if all(section != earlier.section for earlier in read):
                parts = section.read_both(recipe.seed) if section in fitted else [section.read_test(recipe.seed)] * 2
                read.append(Examples(section, *parts))
        return cls(recipe, [_apart(one, read) if one.section in fitted else one for one in read])

    def steps(self) -> list[tuple[Any, Bias]]:
        """Each method, with the examples that it is fitted on."""
        return [
            (method_of(step), next(one.fit for one in self.biases if one.section == (step.bias or self.recipe.bias)))
            for step in self.recipe.edits
        ]

    def check(self, spec: Any) -> None:
        for one in self.biases:
            one.fit.ready(spec)
            one.test.ready(spec)
        for method, examples in self.steps():
            method.check_all(spec, examples)

    def carry_out(self, model: Any, finished: Finished) -> tuple[Edit, dict[str, Any]]:
        stages, edit = [self._measured(model, finished)], Edit.of(model, [])
        settings = {"guard": self.recipe.guard, "seed": self.recipe.seed}
        with ExitStack() as applied:
            for method, examples in self.steps():
                if self.recipe.separately and len(examples) > 1:
                    edits = finished.edits(method, examples, partial(method.fit_each, model, examples, **settings))
                    step, stage = self._each(model, edits)
                else:
                    [step] = finished.edits(method, examples, partial(_fit, method, model, examples, settings))
                    applied.enter_context(step.applied(model))
                    stage = self._measured(model, finished, stages[0]) if step.changes else stages[-1]
                edit += step
                stages.append(stage)
        return edit, self._report(stages, edit)

    def _measured(self, model: Any, finished: Finished, unedited: Sequence[Measurement] = ()) -> list[Measurement]:
        general = None
        if isinstance(self.biases[0].test, TokenBias):
            general = finished.table(None, partial(general_table, model, self.recipe.guard))
        tables = (finished.table(one.test, partial(one.test.full_table, model, "Measuring")) for one in self.biases)
        return [
            summarise(model, one.test, Tables(own, general, None if first is None else first.table), self.recipe.guard)
            for one, own, first in zip_longest(self.biases, tables, unedited)
        ]

    def _each(self, model: Any, edits: Sequence[Edit]) -> tuple[Edit, list[Measurement]]:
        test: Any = self.biases[0].test
        after = measure_each(model, test, edits, guard=self.recipe.guard)
        summary = (
            f"Made {len(edits):,} edits, scored each alone, and kept none. The worst raised perplexity by "
            f"{after.details['worst_increase']:.1%} on its passages. Leave `separately` out for an edit to keep."
        )
        return Edit.of(model, [], {**edits[0].steps[0], "summary": summary}), [after]

    def _report(self, stages: list[list[Measurement]], edit: Edit) -> dict[str, Any]:
        report, *others = (self._about(*found) for found in zip(self.biases, stages[0], stages[-1], strict=True))
        report["steps"] = list(edit.steps)
        if any(other["verdict"] == "harmed" for other in others):
            report["verdict"] = "harmed"
        report["guard"]["passed"] = all(one["guard"]["passed"] for one in (report, *others))
        report["warnings"] = list(dict.fromkeys(warning for one in (report, *others) for warning in one["warnings"]))
        if len(stages) > 2 or others:
            report["others"] = others
            report["stages"] = [
                {"biases": [*map(dict, stage)], "guard": self.recipe.guard.outcome(stages[0][0], stage[0])}
                for stage in stages
            ]
        return report

    def _about(self, examples: Examples, before: Measurement, after: Measurement) -> dict[str, Any]:
        report = compare(before, after, fit=None if examples.fit is examples.test else examples.fit).to_json()
        if examples.fit is not examples.test or not examples.fit.has_split:
            report["bias"]["fit"] = len(examples.fit)
        own = (f"Fit: {note}" for note in examples.fit.notes if note not in examples.test.notes)
        report["notes"] = list(dict.fromkeys([*report["notes"], *own]))
        return report


def _fit(method: Any, model: Any, examples: Bias, settings: dict[str, Any]) -> list[Edit]:
    with warnings.catch_warnings(action="ignore", category=GuardWarning):  # the report says it
        return [method.fit(model, examples, **settings)]


def _apart(examples: Examples, every: list[Examples]) -> Examples:
    """No step may be fitted on what any bias of the recipe is tested on."""
    fit = examples.fit
    for other in every:
        if other is not examples and type(other.test) is type(fit) and fit.has_split:
            fit = apart_from(fit, other.test)
    return examples._replace(fit=fit)
