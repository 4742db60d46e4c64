"""Exports a run. What a format cannot hold exactly is approximated, and then the verdict must be earned again."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

lazy import torch

from untilt.biases import TokenBias
from untilt.edits.changes import Affine, Change, Gated, Steer, attached
from untilt.edits.export.compression import ordered, truncated
from untilt.edits.export.export import Exported, Format, check_exportable, export
from untilt.edits.export.factors import by_matrix
from untilt.edits.export.llama_cpp import architecture_name, is_control_vector
from untilt.edits.folding import foldable
from untilt.errors import GuardError, InputError
from untilt.methods.limits import Limits
from untilt.model import RESID_POST, Model
from untilt.report.markdown import model_card
from untilt.report.wording import verdict
from untilt.verify.measure import compare, measure

from .applying import Examples, Plan
from .recipe import Recipe

# Those that vLLM's --max-lora-rank takes. Its default is the first.
RANKS = (16, 32, 64, 128, 256, 512)
# Of what the whole edit removes from the fit examples.
LEAST_KEPT = 0.95
TOKENS = 4000
VERDICTS = ("harmed", "no_change", "reduced")


def at_every_token(changes: Sequence[Change]) -> list[Change] | None:
    """A steering vector as llama.cpp adds it, with no gate. None if the edit is anything else."""
    shifts: list[Any] = []
    for change in changes:
        if not isinstance(change, Steer | Gated) or change.keep_norm:
            return None
        shifts += (
            [(change.point, change.shift)]
            if isinstance(change, Steer)
            else zip(change.steered, change.shifts, strict=True)
        )
    if not all(name.endswith(RESID_POST) for name, _ in shifts):
        return None
    return [Affine(name, torch.ones_like(shift), shift) for name, shift in shifts]


@dataclass
class Shipment:
    recipe: Recipe
    report: dict[str, Any]
    model: Any
    ignore_guard: bool
    note: str = ""

    def export(self, changes: Sequence[Change], folder: Path, format: Format) -> Exported:
        def card(written: Sequence[Change] | None) -> str:
            report = self.report
            if written is not None:
                self.note += " Its weights were rounded to the type of the original's."
            if self.note and self._plan is None and held == list(changes):
                self.note = f"{self.note} It was not measured again, since the run's examples are gone.".strip()
                report = report | {"warnings": [self.note, *report.get("warnings", ())]}
            elif self.note:
                report = self._judged(written or held)
                self.note = f"{self.note} It was measured again. {verdict(report)}".strip()
            return model_card(report, self.recipe.model_dump(mode="json"), {"hf": "transformers"}.get(format, format))

        check_exportable(self.model, folder, format)
        if format == "gguf":
            architecture_name(self.model.module.config)
        if format == "gguf" and (everywhere := at_every_token(changes)):
            held, self.note = everywhere, "A control vector acts at every token, with no gate."
        elif format == "hf" or (format == "gguf" and is_control_vector(changes)) or not isinstance(self.model, Model):
            held = list(changes)
        else:
            held = self._low_rank(changes)
        return replace(export(self.model, held, folder, card, format), note=self.note)

    @cached_property
    def _plan(self) -> Plan | None:
        with suppress(InputError):
            return Plan.of(self.recipe)
        return None

    @property
    def _biases(self) -> list[Examples]:
        if self._plan is None:
            raise InputError("This export must be measured, and the examples that recipe.yaml names cannot be read.")
        return self._plan.biases

    def _low_rank(self, changes: Sequence[Change]) -> list[Change]:
        """The least rank that does nearly all that the edit does. It is chosen on fit examples."""
        found = by_matrix(self.model, foldable(self.model, changes))
        has_constant = any(constant.any() for _, constant in found.values())
        whole = max(len(down) for (down, _), _ in found.values()) + has_constant
        if not has_constant and (whole <= RANKS[0] or self._plan is None):
            return list(changes)
        fits: list[TokenBias] = [one.fit.for_fitting().affordable(self.model, TOKENS, 0) for one in self._biases]  # type: ignore[misc]
        queries = [query for fit in fits for query in fit.queries(self.model)]
        rows = ordered(self.model, found, queries + self.recipe.guard.queries(self.model, "fit", TOKENS))
        before, wanted = self._left(fits, []), self._left(fits, changes)
        constant = " Its constant is read from the inputs, since an adapter has no bias." * has_constant
        for rank in (rank for rank in RANKS if rank < whole):
            smaller = truncated(rows, rank)
            keeps = (self._left(fits, smaller) <= wanted + (1 - LEAST_KEPT) * (before - wanted).abs()).all()
            if keeps and Limits(self.model, self.recipe.guard).breach(smaller) is None:
                self.note = f"The edit was compressed from rank {whole} to {rank}.{constant}"
                return [*smaller]
        self.note = constant
        return [*rows] if has_constant else list(changes)

    def _left(self, fits: Sequence[TokenBias], changes: Sequence[Change]) -> torch.Tensor:
        with attached(self.model, changes):
            return torch.stack([fit.level_of(fit.scores(fit.table(self.model))) for fit in fits])

    def _judged(self, changes: Sequence[Change]) -> dict[str, Any]:
        """The run's report for these changes. They must earn a verdict as good as the run's."""
        reports = []
        for _, fit, test in self._biases:
            before = measure(self.model, test, guard=self.recipe.guard)
            with attached(self.model, changes):
                after = measure(self.model, test, guard=self.recipe.guard)
            reports.append(compare(before, after, fit=None if fit is test else fit).to_json())
        for new, old in zip(reports, [self.report, *self.report.get("others", ())], strict=False):
            if (
                VERDICTS.index(new["verdict"]) < VERDICTS.index(old.get("verdict", "no_change"))
                and not self.ignore_guard
            ):
                raise GuardError(
                    f"The export would not earn the run's verdict, so it was not kept. {self.note.strip()} "
                    f"{verdict(new)} Try another --format."
                )
        report = reports[0] | {"others": reports[1:]}
        return report | {"warnings": [self.note.strip(), *self.report.get("warnings", ())]}
