"""What every method is: settings that a recipe can hold, and a way from a model and a bias to an edit."""

from __future__ import annotations

import warnings
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, Literal, NamedTuple, get_args

from pydantic import model_validator
lazy import torch

from untilt.biases import BIASES, Bias
from untilt.edits.changes import Change
from untilt.edits.edit import Edit
from untilt.edits.origin import Origin
from untilt.errors import GuardWarning, InputError, NumericalError
from untilt.settings import Settings
from untilt.verify.guard import DEFAULT_GUARD, NO_GUARD, Guard
from untilt.verify.task import Task

from .limits import Limits

# Close together at the top, where most edits end, since each costs a pass over the guard.
STRENGTHS = (1.0, 0.85, 0.7, 0.55, 0.4, 0.25, 0.1)


class Fitted(NamedTuple):
    changes: Sequence[Change]
    summary: str
    """What was done, in a sentence or two for the report."""
    findings: dict[str, Any] | None = None
    strength: float = 1
    """What `within_guard` scaled the changes by."""


class Cost(NamedTuple):
    """What a fit takes, roughly."""

    tokens: float
    """Through the whole model. A backward pass counts them again."""
    gradient_tokens: float = 1024
    """The most in one backward pass, if the batch has room."""
    moments: float = 0
    """How many matrices of an MLP's width, squared, are held at once."""


class Method(Settings):
    method: str
    requires: ClassVar[tuple[Any, ...]] = ()
    """The capabilities that a bias must have: all of these classes, or of a union any one."""
    fits_anything: ClassVar[bool] = True

    def fit(self, model: Any, bias: Bias, *, guard: Guard | None = DEFAULT_GUARD, seed: int = 0) -> Edit:
        """Fits an edit to the model as it is now, which is left unchanged.

        Args:
            guard: The limit on damage that the edit is fitted within. None lifts it. An edit whose strength
                the settings fix is not weakened. If it breaks the guard, a `GuardWarning` says so.
        """
        target, examples, limits = self._ready(model, bias), bias.for_fitting(), (guard or NO_GUARD).model_copy()
        limits._task = Task(target, examples, limits, seed)
        with torch.inference_mode(False), torch.no_grad():
            fitted = self._fit(target, examples, limits, seed)
            _check_finite(self.method, fitted.changes)
            if self.fits_anything and (harm := Limits(target, limits).breach(fitted.changes)):
                warnings.warn(f"The edit of {self.method} breaks the guard: {harm}.", GuardWarning, stacklevel=2)
                fitted = fitted._replace(summary=f"{fitted.summary} It breaks the guard: {harm}.")
            return self._edit(Origin.of(target), fitted)

    def fit_each(self, model: Any, bias: Bias, *, guard: Guard | None = DEFAULT_GUARD, seed: int = 0) -> list[Edit]:
        """An edit for each example on its own. The guard's text is used, and its limit is left for the caller."""
        target, unlimited = self._ready(model, bias), (guard or NO_GUARD).lifted()
        with torch.inference_mode(False), torch.no_grad():
            origin, each = Origin.of(target), list(self._fit_each(target, bias.for_fitting(), unlimited, seed))
        _check_finite(self.method, [change for fitted in each for change in fitted.changes])
        return [self._edit(origin, fitted) for fitted in each]

    def cost(self, bias: Any, tokens: float) -> Cost:
        """`tokens` are those of one pass over the examples."""
        return Cost(4 * tokens)

    def quick(self, model: Any, bias: Any) -> Method:
        """A cheaper form, with which `auto` tries the method on a few examples."""
        return self

    def _fit_each(self, model: Any, bias: Any, guard: Guard, seed: int) -> Iterator[Fitted]:
        return (self._fit(model, bias.select([index]), guard, seed) for index in range(len(bias)))

    def _ready(self, model: Any, bias: Bias) -> Any:
        self.check_capabilities(type(bias))
        target = bias.ready(model)
        self.check_all(target, bias)
        return target

    def _edit(self, origin: Origin, fitted: Fitted) -> Edit:
        step = {"settings": self.model_dump(mode="json"), "summary": fitted.summary, **(fitted.findings or {})}
        return Edit(tuple(change.to("cpu") for change in fitted.changes), origin, (step,))

    @classmethod
    def accepts(cls, bias: type[Bias]) -> bool:
        return all(issubclass(bias, capability) for capability in cls.requires)

    def check_capabilities(self, bias: type[Bias], *alternatives: type[Bias]) -> None:
        if not any(map(self.accepts, (bias, *alternatives))):
            kinds = ", ".join(dict.fromkeys(other.kind() for other in BIASES if self.accepts(other)))
            lacking = next(one for one in self.requires if not issubclass(bias, one))
            names = " or ".join(one.__name__ for one in get_args(lacking) or [lacking])
            what = (
                f"these examples of {bias.kind()}, which lack"
                if bias.kind() in kinds
                else f"{bias.kind()}, which lacks"
            )
            raise InputError(f"The method {self.method} applies to {kinds}, not to {what} {names}.")

    def check_all(self, model: Any, bias: Bias) -> None:
        self.check_capabilities(type(bias))
        if self.fits_anything:
            bias.check_fittable()
        self.check(model, bias)

    def check(self, model: Any, bias: Any) -> None:
        """Refuses settings that do not suit this model or these examples, before any weights load."""

    @abstractmethod
    def _fit(self, model: Any, bias: Any, guard: Guard, seed: int) -> Fitted:
        """Runs with gradients off."""


class Published(Method):
    """A method from a paper, to which untilt has added."""

    paper_settings: ClassVar[dict[str, Any]] = {}
    preset: Literal["paper"] | None = None
    """`paper` is the published algorithm, without untilt's additions. It is never weakened to pass the guard."""

    @model_validator(mode="before")
    @classmethod
    def _with_preset(cls, given: Any) -> Any:
        return cls.paper_settings | given if isinstance(given, dict) and given.get("preset") == "paper" else given


def _check_finite(method: str, changes: Sequence[Change]) -> None:
    for change in changes:
        if not all(tensor.isfinite().all() for tensor in change.tensors().values()):
            raise NumericalError(f"{method} came to values that are not finite, at {change.point}.")


def within_guard(model: Any, fitted: Fitted, guard: Guard) -> Fitted:
    """The changes at the greatest strength that the guard allows. Inside `_fit`, that includes keeping the task."""
    limits, reason = Limits(model, guard), None
    for strength in STRENGTHS:
        changes = [change.scaled(strength) if strength < 1 else change for change in fitted.changes]
        if (harm := limits.breach(changes)) is None:
            weakened = f" It was weakened to {strength:.0%} to stay within the guard: with more, {reason}."
            return Fitted(changes, fitted.summary + weakened * (strength < 1), fitted.findings, strength)
        reason = harm
    return Fitted(
        [], f"Even a tenth of the fitted edit broke the guard ({reason}), so no edit was made.", fitted.findings
    )
