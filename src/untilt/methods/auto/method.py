"""`auto`: a full fit of the recommended method, quick fits of the others, and a choice on held-out examples."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

from pydantic import Field, InstanceOf, PlainSerializer, PositiveFloat
from pydantic.json_schema import SkipJsonSchema

from untilt import processes
from untilt.biases import MIN_EXAMPLES, Bias, TokenBias
from untilt.edits.changes import Change, attached
from untilt.errors import InputError
from untilt.methods.limits import Limits
from untilt.methods.method import Cost, Fitted, Method, within_guard
from untilt.verify.guard import Guard

from .candidates import candidates, recommendation
from .trials import Trial, Trials

# Held-out examples are lost to the fit, so they are few.
HELD_OUT = 0.15
# A trial costs one pass over the first, and a quick fit a few over the second.
HELD_TOKENS, QUICK_TOKENS = 3000, 1500
# A method may misjudge how far its edit carries to unseen examples, either way.
STRENGTHS = (0.5, 1.5)
# A quick fit is not held to the guard, and the winner has used some of it.
ADDED_STRENGTH = 0.5
# Standard errors by which a candidate must lead. With several on few examples, one of them leads by chance.
CLEAR_LEAD = 1.5

OwnMethod = SkipJsonSchema[Annotated[InstanceOf[Method], PlainSerializer(lambda method: method.method)]]


class Auto(Method):
    """Finds the edit that leaves the least bias within the guard, and shows why it won."""

    method: Literal["auto"] = "auto"
    seconds: PositiveFloat | None = None
    """No new candidate is begun after this long, so the result depends on the machine. One is always fitted in full."""
    methods: list[str | OwnMethod] | None = Field(None, min_length=1)
    """Fit each of these in full, as in `[consistency, ablate_heads]`. In Python they may be `Method` objects."""

    def check(self, model: Any, bias: Bias) -> None:
        candidates(model, bias, self.methods)

    def cost(self, bias: Any, tokens: float) -> Cost:
        """That of the recommended method, and a third more for the others."""
        first = recommendation(type(bias)).methods[0].cost(bias, tokens)
        return first._replace(tokens=first.tokens * 4 / 3)

    def _fit(self, model: Any, bias: Bias, guard: Guard, seed: int) -> Fitted:
        started = time.monotonic()

        def in_time() -> bool:
            return all(processes.from_each(self.seconds is None or time.monotonic() - started < self.seconds))

        def tried(method: Method, quickly: bool = False) -> Trial:
            settings = method.model_dump(exclude_unset=True, exclude={"method"})
            name, examples = " ".join([method.method, *map(str, settings.values())]), few if quickly else rest
            try:
                form = method.quick(model, few) if quickly else method
                edit = form.fit(model, examples, guard=guard.lifted() if quickly else guard, seed=seed)
            except InputError as error:
                notes.append(f"{name} could not be fitted: {error}")
                return trials.unedited
            return trials.run(name + ", quick" * quickly, edit.changes, edit.steps[0]["summary"], guarded=not quickly)

        rest, held = bias.for_choosing(min(max(HELD_OUT, MIN_EXAMPLES / len(bias)), 2 * HELD_OUT), seed)
        trials = Trials(model, held.affordable(model, HELD_TOKENS, seed), guard)
        few, best, notes, additions = rest.affordable(model, QUICK_TOKENS, seed), trials.unedited, list[str](), []
        for method in candidates(model, bias, self.methods):
            if trials.tried and not in_time():
                break
            if best.changes and not self.methods and (bias.has_split or len(few) < len(rest)):
                quick = tried(method, quickly=True)
                if not quick.beats(best, CLEAR_LEAD):
                    additions.append(quick)
                    continue
            trial = tried(method)
            best = trial if trial.beats(best, CLEAR_LEAD * bool(best.changes)) else best
        for label, changes, summary in _variations(best, additions, trials.unedited):
            if in_time() and (trial := trials.run(label, changes, summary)).beats(best, CLEAR_LEAD):
                overshoots = _overshoots(model, rest, changes, seed) and "overshoots the fit examples"
                trial.refusal = overshoots or Limits(model, guard).breach(changes)
                best = best if trial.refusal else trial
        return within_guard(model, trials.outcome(best, notes), guard)


def _variations(best: Trial, quick: list[Trial], unedited: Trial) -> Iterator[tuple[str, list[Change], str]]:
    for strength in STRENGTHS if best.changes else ():
        scaled = [change.scaled(strength) for change in best.changes]
        yield f"{best.label} × {strength:g}", scaled, f"{best.summary} It was scaled by {strength:g}."
    for other in quick:
        if other.leads(unedited, 1):
            added = [change.scaled(ADDED_STRENGTH) for change in other.changes]
            summary = f"{best.summary} On top of that, at {ADDED_STRENGTH:.0%}: {other.summary}"
            yield f"{best.label} + {other.label}", [*best.changes, *added], summary


def _overshoots(model: Any, fitted: Bias, changes: Sequence[Change], seed: int) -> bool:
    """More of an edit may well suit unseen examples, by reversing those that it was fitted on."""
    if not (isinstance(fitted, TokenBias) and fitted.has_split):
        return False
    some = fitted.affordable(model, HELD_TOKENS, seed)
    unedited = some.scores(some.table(model))
    with attached(model, changes):
        return some.is_reversed(unedited, some.scores(some.table(model)))
