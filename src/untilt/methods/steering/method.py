"""What the steering methods share: held-out examples, and the choice of whether to gate."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, PositiveFloat, PositiveInt

from untilt.biases import TokenBias
from untilt.edits.changes import Steer
from untilt.errors import InputError
from untilt.methods.limits import Limits
from untilt.methods.method import Fitted, Method
from untilt.model import Model, ModelSpec
from untilt.verify.guard import Guard

from .gate import fit_gate, usual_layer
from .search import Finish, Outcome

Strengths = PositiveFloat | Annotated[list[PositiveFloat], Field(min_length=1, max_length=32)]
type Attempt = Callable[[int, Finish], Outcome]
"""Gets the lowest layer that it may steer."""


class Steering(Method):
    quick_settings: ClassVar[dict[str, Any]] = {}
    """What `auto` tries in place of the search."""
    gate: bool | Literal["auto"] = "auto"
    """Whether to steer only on prompts like the examples. `auto` does where that lets it do more within the guard."""
    validation: PositiveInt = 200
    """A search holds out this many of the examples, but at most 30% of them."""

    def check(self, model: ModelSpec, bias: Any) -> None:
        model.architecture.check_kind(f"The method {self.method}", "causal")
        if self.gate is True and not self._gate_layer(model):
            raise InputError("A gate reads what the first layer has written, so with one, layer 0 cannot be steered.")

    def quick(self, model: Model, bias: TokenBias) -> Method:
        return self.model_copy(update=self.quick_settings)

    def _named_layers(self) -> list[int]:
        """Those that the settings ask for."""
        return []

    def _gate_layer(self, model: ModelSpec) -> int:
        return min([usual_layer(model), *self._named_layers()])

    def _split[Examples: TokenBias](self, bias: Examples, seed: int) -> tuple[Examples, Examples]:
        return bias.split(min(0.3, self.validation / len(bias)), seed)

    def _with_or_without_gate(self, model: Model, bias: TokenBias, guard: Guard, seed: int, attempt: Attempt) -> Fitted:
        layer, plain = self._gate_layer(model), None if self.gate is True else attempt(0, list)
        if plain and not (self.gate and layer and plain.held_back):
            return plain.fitted
        gated = attempt(layer, fit_gate(model, bias, guard, layer, seed).before)
        if plain and gated.loss >= plain.loss:
            return plain.fitted
        said = f" A gate before layer {layer} lets it act only on prompts like these." * bool(gated.fitted.changes)
        return gated.fitted._replace(summary=gated.fitted.summary + said)


def as_given(model: Model, changes: Sequence[Steer], summary: str, guard: Guard) -> Outcome:
    """For settings that leave nothing to choose but the gate."""
    breaks = Limits(model, guard).breach(changes) is not None
    return Outcome(Fitted(changes, f"{summary}."), breaks, breaks)


def listed[Value](values: Value | list[Value]) -> list[Value]:
    return sorted(set(values)) if isinstance(values, list) else [values]  # type: ignore[type-var]
