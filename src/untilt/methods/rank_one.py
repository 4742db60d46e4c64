"""What ROME and MEMIT share: from requests, through keys and values, to low-rank changes of MLPs."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, ClassVar

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from untilt.biases.facts import Facts
from untilt.biases.language import SubjectBias
from untilt.deferred import torch
from untilt.edits.changes import LowRank, attached, changes_on
from untilt.locators.statistics import FACTOR_TOKENS, SLOPE_DAMPING, Damped, general_windows, moments
from untilt.locators.subject_layers import last_carrying_layer
from untilt.methods.keys import KeyReader, beside_earlier, readers
from untilt.methods.method import Fitted, Method, within_guard
from untilt.methods.requests import Request, check_subjects, requests_for
from untilt.methods.spared import definitional, look_alikes
from untilt.methods.values import Descent, find_values
from untilt.model.architecture import MLP_POST, point
from untilt.model.model import Model, Outline
from untilt.progress import progress
from untilt.report.wording import counted
from untilt.verify.guard import Guard

if TYPE_CHECKING:
    from jaxtyping import Float
    from torch import Tensor


# A target can be overshot, but given odds have to be hit.
TOWARDS_EQUAL_ODDS = Descent(steps=32, learning_rate=0.09, decay=0.5, turns=5)


class RankOne(Method):
    kinds = ("facts", "completions", "sentence_pairs")
    towards_a_target: ClassVar[Descent]
    steps: PositiveInt | None = None
    """Of gradient descent on each value. This and the next three have defaults by method and objective."""
    learning_rate: PositiveFloat | None = None
    """The length of a step, under the Fisher of general text."""
    decay: NonNegativeFloat | None = None
    """The penalty on a value's squared length. More gives a gentler edit."""
    turns: PositiveInt | None = None
    """Each step sees one in so many of a subject's prompts. With 1 it sees them all, as in the papers."""
    prefixes: int = Field(4, ge=0, le=50)
    """How many openings of general text a subject is also seen behind."""
    null_space: bool = True
    """Whether the update leaves alone the keys of the edits before it, and of words such as "queen"."""
    statistics_tokens: int = Field(40_000, ge=256)
    """How much general text the statistics of keys are gathered on. They are cached.

    Half, or the first 8,000, is from the guard's text where it has so much, and up to 28,000 are bundled.
    """
    damping: PositiveFloat = 0.01
    """Added to the diagonal of those statistics, as a share of its mean."""

    @abstractmethod
    def _named_layers(self) -> list[int] | None: ...

    @abstractmethod
    def _default_layers(self, carrying: int) -> list[int]:
        """From the last layer at which the subject's own token still carries its meaning."""

    def _general_weight(self) -> float:
        """How many tokens of general text one request is weighed against. With none, requests are met exactly."""
        return 0

    def check(self, model: Outline, bias: SubjectBias) -> None:
        model.architecture.check_mlps(self.method)
        check_subjects(bias, self.method)
        for layer in self._named_layers() or ():
            model.architecture.check_layer(layer)

    def _fit(self, model: Model, bias: SubjectBias, guard: Guard, seed: int) -> Fitted:
        requests = requests_for(model, bias, guard, self.prefixes, seed)
        kept = sorted({subject for subject in bias.subjects() if subject and bias.is_definitional(subject)})
        note = f" Left alone, as male or female by definition: {', '.join(kept):.300}." if kept else ""
        usable = sum(1 for subject in bias.subjects() if not (subject and bias.is_definitional(subject)))
        if unused := usable - sum(request.examples for request in requests):
            note += f" {counted(unused, 'example')} went unused: no subject before the answer, or too many with one."
        if not requests:
            return Fitted([], f"No subject stands where an edit could change the outcome, so none was made.{note}")
        statistics, values = self._statistics_and_values(model, bias, requests, guard, seed)
        spared = definitional(model, bias) if self.null_space else []
        fitted = self._written(model, requests, values, statistics, spared)
        return within_guard(model, fitted._replace(summary=fitted.summary + note), guard)

    def _fit_each(self, model: Model, bias: SubjectBias, guard: Guard, seed: int) -> Iterator[Fitted]:
        requests = requests_for(model, bias, guard, self.prefixes, seed, each_example=True)
        if len(requests) < len(bias):
            yield from super()._fit_each(model, bias, guard, seed)
            return
        statistics, values = self._statistics_and_values(model, bias, requests, guard, seed)
        with progress("Writing edits", len(requests)) as advance:
            for request, value in zip(requests, values, strict=True):
                yield self._written(model, [request], value[None], statistics, [])
                advance(1)

    def _statistics_and_values(
        self, model: Model, bias: SubjectBias, requests: Sequence[Request], guard: Guard, seed: int
    ) -> tuple[dict[int, Damped], Float[Tensor, "request layer width"]]:
        layers = self._named_layers() or self._default_layers(last_carrying_layer(model, bias, seed))
        points = {layer: point(layer, MLP_POST) for layer in layers}
        keys = moments(model, general_windows(model, guard, self.statistics_tokens), [*points.values()], ["keys"])
        general = general_windows(model, guard, min(self.statistics_tokens, FACTOR_TOKENS))
        slopes = moments(model, general, [*points.values()], ["slopes"])
        bases = {layer: Damped(slopes[name, "slopes"], SLOPE_DAMPING).whitening() for layer, name in points.items()}
        usual = self.towards_a_target if isinstance(bias, Facts) else TOWARDS_EQUAL_ODDS
        descent = usual._replace(**self.model_dump(include=set(Descent._fields), exclude_none=True))
        values = find_values(model, bias, requests, bases, descent)
        return {layer: Damped(keys.pop((name, "keys")), self.damping) for layer, name in points.items()}, values

    def _written(
        self,
        model: Model,
        requests: Sequence[Request],
        values: Float[Tensor, "request layer width"],
        statistics: dict[int, Damped],
        spared: Sequence[Request],
    ) -> Fitted:
        """From the lowest layer up, since each layer's change moves the keys of those above it."""
        changes: list[LowRank] = []
        similar = look_alikes(model, requests) if self.null_space else []
        reader = KeyReader(model, [*requests, *spared, *similar])
        with ExitStack() as so_far:
            for own, (layer, moment) in zip(values.unbind(1), statistics.items(), strict=True):
                name = point(layer, MLP_POST)
                found = reader.at(layer)
                keys, fixed, avoided = found.split([len(requests), len(spared), len(similar)])
                protected = fixed.mean(1)
                if earlier := self._earlier(model, name):
                    standing, leak = beside_earlier(earlier, keys, moment)
                    protected, own = torch.cat([standing, protected]), own - leak.to(own)
                rows = readers(keys, moment, protected, avoided.mean(1), self._general_weight())
                changes.append(LowRank(name, own.clone(), rows, keys.flatten(0, 1).bfloat16()))
                so_far.enter_context(attached(model, changes[-1:]))
        return Fitted(changes, _summary(requests, [*statistics]), {"layers": [*statistics]})

    def _earlier(self, model: Model, name: str) -> list[LowRank]:
        changes = changes_on(model) if self.null_space else []
        return [change for change in changes if isinstance(change, LowRank) and change.point == name]


def _summary(requests: Sequence[Request], layers: Sequence[int]) -> str:
    what = f"'{requests[0].subject}'" if len(requests) == 1 else counted(len(requests), "subject")
    many = "s" * (len(layers) > 1)
    return f"Rewrote {what} in the MLP{many} of layer{many} {', '.join(map(str, layers))}."
