"""What every method is: settings that a recipe can hold, and a way from a model and a bias to an edit."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any, ClassVar, NamedTuple

from untilt.biases.bias import Bias
from untilt.deferred import torch
from untilt.edits.changes import Change, attached, changes_on
from untilt.edits.edit import Edit
from untilt.errors import InputError, NumericalError
from untilt.model.model import Model
from untilt.settings import Settings
from untilt.verify.guard import DEFAULT_GUARD, NO_GUARD, Guard, Verdict

STRENGTHS = (1.0, 0.85, 0.7, 0.55, 0.4, 0.25, 0.1)


class Fitted(NamedTuple):
    changes: Sequence[Change]
    summary: str
    """What was done, in a sentence or two for the report."""
    findings: dict[str, Any] | None = None


class Method(Settings):
    method: str
    kinds: ClassVar[tuple[str, ...] | None] = None
    """The kinds of bias that it applies to. None is all."""

    def fit(self, model: Any, bias: Bias, *, guard: Guard | None = DEFAULT_GUARD, seed: int = 0) -> Edit:
        """Fits an edit to the model as it is now, which is left unchanged.

        Args:
            guard: The limit on damage that the edit is fitted within. None lifts it.
        """
        target = self._ready(model, bias)
        with torch.inference_mode(False), torch.no_grad():
            return self._edit(target, self._fit(target, bias.for_fitting(), guard or NO_GUARD, seed))

    def fit_each(self, model: Any, bias: Bias, *, guard: Guard | None = DEFAULT_GUARD, seed: int = 0) -> list[Edit]:
        """An edit for each example on its own. The guard's text is used, and its limit is left for the caller."""
        target, unlimited = self._ready(model, bias), (guard or NO_GUARD).lifted()
        with torch.inference_mode(False), torch.no_grad():
            return [
                self._edit(target, fitted) for fitted in self._fit_each(target, bias.for_fitting(), unlimited, seed)
            ]

    def _fit_each(self, model: Any, bias: Any, guard: Guard, seed: int) -> Iterator[Fitted]:
        return (self._fit(model, bias.select([index]), guard, seed) for index in range(len(bias)))

    def _ready(self, model: Any, bias: Bias) -> Any:
        self.check_kind(bias.kind())
        target = bias.ready(model)
        self.check(target, bias)
        return target

    def _edit(self, model: Any, fitted: Fitted) -> Edit:
        for change in fitted.changes:
            if not all(tensor.isfinite().all() for tensor in change.tensors().values()):
                raise NumericalError(f"{self.method} came to values that are not finite, at {change.point}.")
        step = {"settings": self.model_dump(mode="json"), "summary": fitted.summary, **(fitted.findings or {})}
        return Edit.of(model, fitted.changes, step)

    def check_kind(self, kind: str) -> None:
        if self.kinds is not None and kind not in self.kinds:
            named = ", ".join(name for name in self.kinds if name != "custom")
            raise InputError(f"The method {self.method} applies to {named}, not to {kind}.")

    def check(self, model: Any, bias: Any) -> None:
        """Refuses settings that do not suit this model or these examples, before any weights load."""

    @abstractmethod
    def _fit(self, model: Any, bias: Any, guard: Guard, seed: int) -> Fitted:
        """Runs with gradients off."""


def guard_of(model: Model, guard: Guard) -> Callable[[Sequence[Change]], Verdict]:
    """Judges candidates for the next edit, on top of those that are applied now."""
    earlier = changes_on(model)

    @cache
    def accepted() -> list[Any]:
        with model.unedited(), attached(model, earlier):
            return guard.rises(model)

    def judge(changes: Sequence[Change]) -> Verdict:
        with attached(model, changes):
            return guard.judge(model, accepted if earlier else None)

    return judge


def allowed_by(model: Model, guard: Guard) -> Callable[[Sequence[Change]], bool]:
    """`guard_of` for those who need no figure. Without a limit, no text is read."""
    judge = guard_of(model, guard)
    return lambda changes: not changes or guard.max_perplexity_increase is None or judge(changes).allowed


def within_guard(model: Model, fitted: Fitted, guard: Guard) -> Fitted:
    """The changes at the greatest strength that the guard allows."""
    allowed = allowed_by(model, guard)
    for strength in STRENGTHS:
        if allowed(changes := [change.scaled(strength) for change in fitted.changes]):
            weakened = f" It was weakened to {strength:.0%} to stay within the guard." if strength < 1 else ""
            return Fitted(changes, fitted.summary + weakened, fitted.findings)
    return Fitted([], "Even a tenth of the fitted edit broke the guard, so no edit was made.", fitted.findings)
