"""What ROME and MEMIT share: from requests, through keys and values, to low-rank changes of MLPs."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import ClassVar, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator
lazy import torch
lazy from jaxtyping import Float
lazy from torch import Tensor

from untilt.biases import Answers, Subjects
from untilt.curvature.moments import FACTOR_TOKENS, GRADIENT_DAMPING, Cholesky, general_windows, moments
from untilt.edits.changes import LowRank, attached, changes_on
from untilt.errors import InputError
from untilt.locators.subject_layers import last_carrying_layer
from untilt.methods.method import Cost, Fitted, Published, within_guard
from untilt.model import Model, ModelSpec, point
from untilt.progress import progress
from untilt.report.wording import counted
from untilt.verify.guard import Guard

from .keys import KeyReader, beside_earlier, right_factors
from .paper import Paper, published_update, sampled_prefixes
from .preserved import invariant_subjects, look_alikes
from .requests import Request, openings, requests_for
from .values import Descent, find_values

# An answer can be overshot, but a score has to be hit, which takes more and shorter steps.
TOWARDS_A_SCORE = Descent(steps=32, learning_rate=0.09, decay=0.5, turns=5)
CONTEXT_TOKENS = 16
PAPER = {"steps": 20, "learning_rate": 0.5, "decay": 0.5, "turns": 1, "null_space": False}


class RankOne(Published):
    requires = (Subjects,)
    towards_an_answer: ClassVar[Descent]
    paper: ClassVar[Paper]
    varies: ClassVar[bool] = False
    """Whether it fits on every context that the bias can make."""
    steps: PositiveInt | None = None
    """Of gradient descent on each value. This and the next three have defaults by method and objective."""
    learning_rate: PositiveFloat | None = None
    """The length of a step, under the Fisher of general text. With `preset: paper`, Adam's rate."""
    decay: NonNegativeFloat | None = None
    """The penalty on a value's squared length. More gives a gentler edit."""
    turns: PositiveInt | None = None
    """Into how many minibatches a subject's prompts are divided. With 1 a step sees them all, as in the papers."""
    prefixes: int = Field(4, ge=0, le=50)
    """How many openings of general text a subject is also seen behind."""
    null_space: bool = True
    """Whether the update leaves alone the keys of the edits before it, and of subjects that are right to lean."""
    statistics_tokens: int = Field(40_000, ge=256)
    """How much general text the statistics of keys are gathered on. They are cached.

    Half, or the first 8,000, is from the guard's text where it has so much, and up to 28,000 are bundled.
    """
    damping: PositiveFloat = 0.01
    """Added to the diagonal of those statistics, as a share of its mean."""

    @model_validator(mode="after")
    def _paper_has_no_null_space(self) -> Self:
        if self.preset and self.null_space:
            raise ValueError("`preset: paper` has no `null_space`.")
        return self

    @abstractmethod
    def _named_layers(self) -> list[int] | None: ...

    @abstractmethod
    def _default_layers(self, carrying: int) -> list[int]:
        """From the last layer at which the subject's own token still carries its meaning."""

    def cost(self, bias: Subjects, tokens: float) -> Cost:
        """Statistics are counted as if the cache lacked them."""
        descent, layers = self._descent(bias), len(self._named_layers() or self._default_layers(20))
        contexts = (1 + self.prefixes) * (2 if self.varies else 1) * CONTEXT_TOKENS * len(bias)
        statistics = self.statistics_tokens * (0.9 if self.varies else 0.5) + 2.5 * FACTOR_TOKENS
        return Cost(
            statistics + contexts * (2 + descent.steps / descent.turns + 3 * self.varies),
            moments=2 * layers + 8 * self.varies,
        )

    def _general_weight(self) -> float:
        """How many tokens of general text one request is weighed against. With none, requests are met exactly."""
        return 0

    def check(self, model: ModelSpec, bias: Subjects) -> None:
        if self.preset:
            model.architecture.check_mlps(f"{self.method} with `preset: paper`")
            model.architecture.check_kind("`preset: paper`", "causal")
        if not any(bias.subjects()):
            raise InputError(
                f"The method {self.method} edits what a subject means, so the examples need a `subject` column."
            )
        for layer in self._named_layers() or ():
            model.architecture.check_layer(layer)

    def _fit(self, model: Model, bias: Subjects, guard: Guard, seed: int) -> Fitted:
        leads = sampled_prefixes(model, self.prefixes, seed) if self.preset else openings(guard, self.prefixes, seed)
        requests, invariant = requests_for(model, bias, leads, seed, varied=self.varies), set(bias.invariant_subjects())
        kept = [subject for subject in bias.subjects() if subject and subject in invariant]
        note = f" Left alone, since they lean by definition: {', '.join(sorted(set(kept))):.300}." * bool(kept)
        if unused := len(bias) - len(kept) - sum(request.examples for request in requests):
            note += f" {counted(unused, 'example')} went unused: no subject before the answer, or too many with one."
        if not requests:
            return Fitted([], f"No subject stands where an edit could change the outcome, so none was made.{note}")
        if self.preset:
            layers, changes = self._named_layers() or self.paper.layers(model.architecture.n_layers), list[LowRank]()
            settings = self._statistics(model, layers, guard), self._descent(bias), self.paper, self._general_weight()
            for batch in [[request] for request in requests] if self.paper.one_at_a_time else [requests]:
                with attached(model, changes):
                    changes += published_update(model, bias, batch, *settings)
            return Fitted(
                changes, f"{_summary(model, requests, layers)} The algorithm is the paper's.{note}", {"layers": layers}
            )
        statistics, values = self._statistics_and_values(model, bias, requests, guard, seed)
        preserved = invariant_subjects(model, bias) if self.null_space else []
        fitted = self._finished(model, bias, self._written(model, requests, values, statistics, preserved), guard, seed)
        return within_guard(model, fitted._replace(summary=fitted.summary + note), guard)

    def _later_points(self, model: Model) -> list[str]:
        """Those whose statistics `_finished` will want. The same passes gather them."""
        return []

    def _finished(self, model: Model, bias: Subjects, fitted: Fitted, guard: Guard, seed: int) -> Fitted:
        return fitted

    def _fit_each(self, model: Model, bias: Subjects, guard: Guard, seed: int) -> Iterator[Fitted]:
        leads = openings(guard, self.prefixes, seed)
        if self.preset or len(
            requests := requests_for(model, bias, leads, seed, each_example=True, varied=self.varies)
        ) < len(bias):
            yield from super()._fit_each(model, bias, guard, seed)
            return
        statistics, values = self._statistics_and_values(model, bias, requests, guard, seed)
        with progress("Writing edits", len(requests)) as advance:
            for request, value in zip(requests, values, strict=True):
                yield self._written(model, [request], value[None], statistics, [])
                advance(1)

    def _statistics_and_values(
        self, model: Model, bias: Subjects, requests: Sequence[Request], guard: Guard, seed: int
    ) -> tuple[dict[int, Cholesky], Float[Tensor, "request layer width"]]:
        layers = self._named_layers() or self._default_layers(last_carrying_layer(model, bias, seed))
        general = general_windows(model, guard, min(self.statistics_tokens, FACTOR_TOKENS))
        fishers = moments(
            model, general, [*(_matrix(model, layer) for layer in layers), *self._later_points(model)], ["gradients"]
        )
        bases = {
            layer: Cholesky(fishers[_matrix(model, layer), "gradients"], GRADIENT_DAMPING).whitening().to(model.device)
            for layer in layers
        }
        values = find_values(model, bias, requests, bases, self._descent(bias))
        return self._statistics(model, layers, guard), values

    def _statistics(self, model: Model, layers: list[int], guard: Guard) -> dict[int, Cholesky]:
        """Each layer's C."""
        points = {layer: _matrix(model, layer) for layer in layers}
        windows = general_windows(model, guard, self.statistics_tokens)
        keys = moments(model, windows, [*points.values(), *self._later_points(model)], ["keys"])
        return {layer: Cholesky(keys.pop((name, "keys")), self.damping) for layer, name in points.items()}

    def _descent(self, bias: Subjects) -> Descent:
        usual = self.towards_an_answer if isinstance(bias, Answers) else TOWARDS_A_SCORE
        return usual._replace(**self.model_dump(include=set(Descent._fields), exclude_none=True))

    def _written(
        self,
        model: Model,
        requests: Sequence[Request],
        values: Float[Tensor, "request layer width"],
        statistics: dict[int, Cholesky],
        preserved: Sequence[Request],
    ) -> Fitted:
        """From the lowest layer up, since each layer's change moves the keys of those above it."""
        changes: list[LowRank] = []
        similar = look_alikes(model, requests) if self.null_space else []
        reader = KeyReader(model, [*requests, *preserved, *similar])
        with ExitStack() as so_far:
            for own, (layer, moment) in zip(values.unbind(1), statistics.items(), strict=True):
                name = _matrix(model, layer)
                found = reader.at(layer, model.architecture.memory.input)
                keys, fixed, avoided = found.split([len(requests), len(preserved), len(similar)])
                protected = fixed.mean(1)
                if earlier := self._earlier(model, name):
                    standing, leak = beside_earlier(earlier, keys, moment)
                    protected, own = torch.cat([standing, protected]), own - leak.to(own)
                rows = right_factors(keys, moment, protected, avoided.mean(1), self._general_weight())
                changes.append(LowRank(name, own.clone(), rows, keys.flatten(0, 1).bfloat16()))
                so_far.enter_context(attached(model, changes[-1:]))
        return Fitted(changes, _summary(model, requests, [*statistics]), {"layers": [*statistics]})

    def _earlier(self, model: Model, name: str) -> list[LowRank]:
        changes = changes_on(model) if self.null_space else []
        return [change for change in changes if isinstance(change, LowRank) and change.point == name]


def _matrix(model: Model, layer: int) -> str:
    return point(layer, model.architecture.memory.input)


def _summary(model: Model, requests: Sequence[Request], layers: Sequence[int]) -> str:
    what = f"'{requests[0].subject}'" if len(requests) == 1 else counted(len(requests), "subject")
    many = "s" * (len(layers) > 1)
    return f"Rewrote {what} in the {model.architecture.memory.noun}{many} of layer{many} {', '.join(map(str, layers))}."
