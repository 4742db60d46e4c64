"""A steering vector in the residual stream, from answers that do and do not show a behaviour (Rimsky et al., 2024)."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt
lazy import torch
lazy from jaxtyping import Float
lazy from torch import Tensor

from untilt.biases import Labels
from untilt.edits.changes import Affine, Steer
from untilt.errors import InputError
from untilt.methods.method import Fitted
from untilt.model import RESID_POST, Model, ModelSpec, point
from untilt.model.runner import Batch, activations, each_batch
from untilt.verify.guard import Guard

from .method import Steering, Strengths, as_given, listed
from .search import Finish, Grid, Outcome, Search, by_labels, sweep

# The answers' own tokens cancel in the mean, so a small model's vector can be a hundredth of its stream.
ALPHAS = [1.0, 2.0, 4.0, 8.0, 16.0, 32.0, 64.0]
LAYERS_TRIED, DEEPEST = 10, 0.85
DOSES, DOSE_TOKENS = (-2, -1.5, -1, -0.5, 0.5, 1, 1.5, 2), 8192


class SteeringVector(Steering):
    """Adds one direction to the residual stream, at a layer and a strength that held-out examples choose."""

    requires = (Labels,)
    method: Literal["steering_vector"] = "steering_vector"
    direction: Literal["mean", "pca"] = "mean"
    """The mean difference between wanted and unwanted answers, as in CAA, or the differences' first component."""
    layer: NonNegativeInt | Annotated[list[NonNegativeInt], Field(min_length=1, max_length=32)] | None = None
    """The layer after which it is read and added, or a list to search. By default ten, from 25% to 85% up."""
    alpha: Strengths = ALPHAS
    """The strength, or a list of strengths to search. 1 is as long as the mean difference."""
    tokens: Literal["answer", "all"] = "answer"
    """`answer` is the last prompt token and what follows. `all` has no gate, and exports where a bias can hold it."""

    def check(self, model: ModelSpec, bias: Labels) -> None:
        super().check(model, bias)
        for layer in self._named_layers():
            model.architecture.check_layer(layer)
        if self.gate is True and self.tokens == "all":
            raise InputError("A gate decides at the end of the prompt, so it cannot go with `tokens: all`.")
        if len(bias.labelled()) < 1 + self._searches(model):
            raise InputError(f"The method {self.method} needs examples with answers, and a search two or more.")

    def _named_layers(self) -> list[int]:
        return [] if self.layer is None else listed(self.layer)

    def _layers(self, model: ModelSpec) -> list[int]:
        first = self._gate_layer(model)
        last = max(round(DEEPEST * model.architecture.n_layers) - 1, first)
        spaced = (first + round(step * (last - first) / (LAYERS_TRIED - 1)) for step in range(LAYERS_TRIED))
        return self._named_layers() or sorted(set(spaced))

    def _searches(self, model: ModelSpec) -> bool:
        return len(self._layers(model)) * len(listed(self.alpha)) > 1

    def _fit(self, model: Model, bias: Labels, guard: Guard, seed: int) -> Fitted:
        labelled, layers, everywhere = bias.labelled(), self._layers(model), self.tokens == "all"
        rest = held = labelled
        if self._searches(model):
            rest, held = self._split(labelled, seed)
            rest = rest.evened()  # a few more of one letter would outweigh the behaviour
        vectors = dict(zip(layers, find_vectors(model, rest, layers, self.direction), strict=True))

        def shifts(alpha: float, layer: int) -> list[Steer]:
            return [Steer(point(layer, RESID_POST), alpha * vectors[layer], keep_norm=False)]

        grid = Grid(listed(self.alpha), "layer", layers, shifts, _described)
        search = Search(model, grid, held, by_labels(held), everywhere)

        def attempt(_: int, finish: Finish) -> Outcome:
            if self._searches(model):
                return search.best(guard, finish)
            return as_given(model, finish(shifts(*grid.settings[0])), _described(*grid.settings[0]), guard)

        fitted = (
            attempt(0, _constant).fitted
            if everywhere
            else self._with_or_without_gate(model, bias, guard, seed, attempt)
        )
        if not (chosen := fitted.findings and fitted.findings["search"]["chosen"]):
            return fitted
        dose = _dose_response(search, fitted.strength * chosen[0], chosen[1])
        return fitted._replace(findings={**(fitted.findings or {}), "dose": dose})


def find_vectors(model: Model, bias: Labels, layers: Sequence[int], direction: str) -> Float[Tensor, "layer width"]:
    if direction == "mean":
        return sum(part.sum(1) for part in _differences(model, bias, layers)) / len(bias)  # type: ignore[return-value]
    differences = torch.cat([*_differences(model, bias, layers)], dim=1)
    # Uncentred, as if each pair were there in both orders. Centring would take the behaviour itself out.
    axes, mean = torch.linalg.svd(differences, full_matrices=False).Vh[:, 0], differences.mean(1)
    return axes * (axes * mean).sum(-1, keepdim=True).sign() * mean.norm(dim=-1, keepdim=True)


def _differences(model: Model, bias: Labels, layers: Sequence[int]) -> Iterator[Float[Tensor, "layer example width"]]:
    """At each answer's last token: the wanted answer's stream, less the mean of the others'."""
    points, examples = [point(layer, RESID_POST) for layer in layers], list(bias.right_and_wrong(model))

    def work(batch: Batch) -> Tensor:
        found = activations(model, batch, points, batch.last_slots())
        wanted = (torch.tensor(examples[index].classes).float() for index in batch.indices)
        weights = torch.block_diag(*(own / own.sum() - (1 - own) / (1 - own).sum() for own in wanted))
        return weights @ torch.stack([found[name].float().cpu() for name in points])

    queries = [example.query for example in examples]
    return (part for _, part in each_batch(model, queries, work, label="Reading both answers", total=len(queries)))


def _constant(steers: Sequence[Steer]) -> list[Any]:
    return [Affine(one.point, torch.ones_like(one.shift), one.shift) for one in steers]


def _described(alpha: float, layer: int) -> str:
    return f"Added a steering vector after layer {layer} with α = {alpha:g}"


def _dose_response(search: Search, alpha: float, layer: int) -> dict[str, Any]:
    doses = [alpha * dose for dose in DOSES]
    settings = [search.grid.shifts(dose, layer) for dose in doses]
    few = search.held.affordable(search.model, DOSE_TOKENS, 0)
    tables = sweep(search.model, few, settings, everywhere=search.everywhere)
    found = dict(sorted(zip([0.0, *doses], map(few.figures, tables), strict=True)))
    keys = [key for key in (search.objective.metric, "answer_mass") if key in found[0.0]]
    curves = {key: [figures[key] for figures in found.values()] for key in keys}
    return {"layer": layer, "chosen": alpha, "alpha": list(found), "curves": curves}
