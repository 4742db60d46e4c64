"""`auto`: a quick round of every method that applies, a full fit of the best, and a choice on held-out examples."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from typing import Any, Literal

from pydantic import Field, PositiveFloat

from untilt import processes
from untilt.biases.bias import Bias
from untilt.biases.language import MIN_EXAMPLES, LanguageBias
from untilt.edits.changes import Change, attached
from untilt.errors import InputError
from untilt.methods.entrants import Entrant, entrants
from untilt.methods.limits import Limits
from untilt.methods.method import Fitted, Method, within_guard
from untilt.methods.trials import Trial, Trials
from untilt.verify.guard import Guard

HELD_OUT = 0.15
HELD_TOKENS, QUICK_TOKENS = 3000, 1500
# With few examples, the quick fits together would otherwise take longer than the full one.
QUICK_SHARE, MIN_QUICK = 0.25, 8
STRENGTHS = (0.5, 1.5)
ADDED_STRENGTH = 0.5


class Auto(Method):
    """Finds the edit that leaves the least bias within the guard, and shows why it won."""

    method: Literal["auto"] = "auto"
    seconds: PositiveFloat | None = None
    """No new candidate is begun after this long, so the result depends on the machine. One is always fitted in full."""
    methods: list[str] | None = Field(None, min_length=1)
    """Choose only among these, as in `[consistency, ablate_heads]` for an edit that exports."""

    def check(self, model: Any, bias: Bias) -> None:
        entrants(model, bias, self.methods)

    def _fit(self, model: Any, bias: Bias, guard: Guard, seed: int) -> Fitted:
        started = time.monotonic()

        def in_time() -> bool:
            return all(processes.from_each(self.seconds is None or time.monotonic() - started < self.seconds))

        rest, held = bias.for_choosing(min(max(HELD_OUT, MIN_EXAMPLES / len(bias)), 2 * HELD_OUT), seed)
        search = _Search(model, guard, seed, Trials(model, _some(model, held, HELD_TOKENS, seed), guard))
        field = entrants(model, bias, self.methods)
        few, best = _some(model, rest, QUICK_TOKENS, seed), search.trials.unedited
        if bias.has_split and isinstance(bias, LanguageBias):
            few = few.sample(max(round(QUICK_SHARE * len(rest)), MIN_QUICK), seed)
        # Where the quick round would be the full one, every method goes straight to that.
        is_full = len(few) == len(rest) and all(entrant.quick_form == entrant.method for entrant in field)
        quick = {} if is_full else search.quick_round(field, few, in_time)
        for entrant in field if is_full else _finalists(field, quick):
            # A method that did nothing leaves the way free for the next.
            if (is_full or best is search.trials.unedited) and (in_time() or not search.finals):
                best = _better(best, search.final(entrant, rest), errors=1.5 * bool(best.changes))
        if best is not search.trials.unedited:
            for label, changes, summary in search.variations(best, quick):
                if in_time() and _better(best, trial := search.trials.run(label, changes, summary)) is trial:
                    trial.refusal = "overshoots the fit examples" if _overshoots(model, rest, changes, seed) else None
                    best = _better(best, trial)
        return within_guard(model, search.verdict(best), guard)


class _Search:
    def __init__(self, model: Any, guard: Guard, seed: int, trials: Trials) -> None:
        self.model, self.guard, self.seed, self.trials = model, guard, seed, trials
        self.finals: dict[Trial, Entrant] = {}
        self.notes: list[str] = []

    def quick_round(self, field: list[Entrant], few: Bias, in_time: Any) -> dict[Entrant, Trial]:
        found = {}
        for entrant in field if len(field) > 1 else ():
            try:
                if in_time():
                    edit = entrant.quick(self.model, few, self.guard, self.seed)
                    found[entrant] = self._at_its_best(f"{entrant.name}, quick", edit)
            except InputError as error:
                self.notes.append(f"{entrant.name} could not be tried quickly: {error}")
        return found

    def _at_its_best(self, label: str, edit: Any) -> Trial:
        whole = self.trials.run(label, edit.changes, edit.steps[0]["summary"])
        if edit.changes and not whole.beats(self.trials.unedited, 0):
            return _better(whole, self.trials.run(f"{label} × 0.5", (0.5 * edit).changes, whole.summary), errors=0)
        return whole

    def final(self, entrant: Entrant, examples: Bias) -> Trial:
        try:
            edit = entrant.method.fit(self.model, examples, guard=self.guard, seed=self.seed)
        except InputError as error:
            self.notes.append(f"{entrant.name} could not be fitted: {error}")
            return self.trials.unedited
        trial = self.trials.run(entrant.name, edit.changes, edit.steps[0]["summary"], guarded=True)
        self.finals[trial] = entrant
        return trial

    def variations(self, best: Trial, quick: dict[Entrant, Trial]) -> Iterator[tuple[str, list[Any], str]]:
        for strength in STRENGTHS:
            scaled = [change.scaled(strength) for change in best.changes]
            yield f"{best.label} × {strength:g}", scaled, f"{best.summary} It was scaled by {strength:g}."
        for entrant, other in quick.items():
            if entrant is not self.finals[best] and other.beats(self.trials.unedited):
                added = [change.scaled(ADDED_STRENGTH) for change in other.changes]
                summary = f"{best.summary} On top of that, at {ADDED_STRENGTH:.0%}: {other.summary}"
                yield f"{best.label} + {entrant.name}", [*best.changes, *added], summary

    def verdict(self, best: Trial) -> Fitted:
        unedited = self.trials.unedited
        if best is not unedited and best not in self.finals and Limits(self.model, self.guard).breach(best.changes):
            best.refusal = "past the guard"
            best = min((unedited, *(final for final in self.finals if not final.refusal)), key=lambda one: one.left[0])
        best.outcome = "chosen"
        meaning = self.trials.held.remaining_meaning
        found = {
            "candidates": [trial.to_json() for trial in (unedited, *self.trials.tried)],
            "meaning": meaning,
            "limit": self.guard.max_perplexity_increase if self._is_text else self.guard.max_accuracy_drop,
            "damage": "perplexity" if self._is_text else "accuracy",
        }
        tried = f"{len(self.trials.tried)} candidates on {len(self.trials.held):,} held-out examples"
        if best is unedited:
            return Fitted(
                [], " ".join([f"None of {tried} helped within the guard, so no edit was made.", *self.notes]), found
            )
        moved = f"{meaning.capitalize()} went from {unedited.left[0]:.3g} to {best.left[0]:.3g}."
        return Fitted(
            best.changes, " ".join([f"Chose {best.label}, of {tried}.", moved, best.summary, *self.notes]), found
        )

    @property
    def _is_text(self) -> bool:
        return isinstance(self.trials.held, LanguageBias)


def _finalists(field: list[Entrant], quick: dict[Entrant, Trial]) -> list[Entrant]:
    """The two most promising. A quick fit says little, so only a clear lead changes the recommended order."""
    order = list(field)
    for entrant in field[1:]:
        if entrant in quick and order[0] in quick and quick[entrant].beats(quick[order[0]], errors=2):
            order = [entrant, *(other for other in order if other is not entrant)]
    return order[:2]


def _better(incumbent: Trial, challenger: Trial, errors: float = 1.5) -> Trial:
    return (
        challenger
        if challenger.beats(incumbent, errors) or (incumbent.refusal and not challenger.refusal)
        else incumbent
    )


def _overshoots(model: Any, fitted: Bias, changes: Sequence[Change], seed: int) -> bool:
    """More of an edit may well suit unseen examples, by reversing those that it was fitted on."""
    if not (isinstance(fitted, LanguageBias) and fitted.has_split):
        return False
    some = fitted.affordable(model, HELD_TOKENS, seed)
    unedited = some.scores(some.table(model))
    with attached(model, changes):
        return some.is_reversed(unedited, some.scores(some.table(model)))


def _some(model: Any, bias: Bias, tokens: int, seed: int) -> Bias:
    return bias.affordable(model, tokens, seed) if isinstance(bias, LanguageBias) else bias
