"""SteerFair (Adila et al., 2024): steer heads away from the directions of "always pick position j"."""

from __future__ import annotations

import math
from typing import Any, Literal

lazy import torch
lazy from jaxtyping import Float
lazy from torch import Tensor

from untilt.biases import Contrasts, Labels
from untilt.errors import InputError, NumericalError
from untilt.locators.rules import fit_rules
from untilt.methods.method import Fitted, Published, within_guard
from untilt.model import Model, ModelSpec, Z
from untilt.model.runner import Batch, Replay, summed
from untilt.report.wording import counted
from untilt.verify.guard import Guard

from .heads import Directions, HeadSteering, head_steers
from .method import Attempt
from .search import Finish, Objective, Outcome, by_labels, steered
from .strengths import fit_strengths

# Only the gradient's sign is used, which settles on few examples.
EXAMPLES_FOR_SIGNS = 64
# The strengths make up for rough directions.
EXAMPLES_FOR_BASIS = 32


class SteerFair(HeadSteering, Published):
    """Head steering from demonstrations of each rule of the bias. Needs no labels.

    Without `alpha` and `top_k`, each head gets strengths of its own. With either, all share one, as in the paper.
    """

    requires = (Contrasts,)
    quick_settings = {"alpha": 0.1, "top_k": "all"}
    paper_settings = {"alpha": 1, "top_k": "all", "gate": False}
    method: Literal["steerfair"] = "steerfair"

    def check(self, model: ModelSpec, bias: Any) -> None:
        super().check(model, bias)
        if self.preset and self._searches(model) and not (isinstance(bias, Labels) and len(bias.labelled()) > 1):
            raise InputError("The paper searches by accuracy, which needs answers. Give one `alpha` and one `top_k`.")

    def _fit(self, model: Model, bias: Any, guard: Guard, seed: int) -> Fitted:
        bias, guard = (bias, guard.lifted()) if self.preset else (bias.varying().hiding_labels(), guard)
        if self.alpha is None and self.top_k is None and not self.preset:
            attempt = self._by_head(model, bias, guard, seed)
        else:
            rest, held = self._split(bias, seed) if self._searches(model) else (bias, bias)
            directions = find_directions(model, rest, None if self.preset else seed)
            attempt = self.over_grid(model, directions, held, (by_labels if self.preset else by_bias)(held), guard)
        return self._with_or_without_gate(model, bias, guard, seed, attempt)

    def _by_head(self, model: Model, bias: Contrasts, guard: Guard, seed: int) -> Attempt:
        rules = fit_rules(model, bias.sample(EXAMPLES_FOR_BASIS, seed))
        steerable = self._steerable(model, self._gate_layer(model))
        basis = _orthonormal(rules.directions) * (rules.sizes * steerable)[..., None, None]
        steers = head_steers(fit_strengths(model, bias, basis, seed), keep_norm=True)
        summary = f"Steered {int(steerable.sum())} heads, with strengths fitted on {counted(len(bias), 'example')}."

        def attempt(_: int, finish: Finish) -> Outcome:
            fitted = within_guard(model, Fitted(finish(steers), summary), guard)
            return Outcome(fitted, -fitted.strength * bool(fitted.changes), fitted.strength < 1 or not fitted.changes)

        return attempt


def by_bias(held: Contrasts) -> Objective:
    def loss(unsteered: Tensor, table: Tensor) -> float:
        once = torch.ones(1, len(held), dtype=torch.float64)
        return math.inf if held.is_degenerate(unsteered, table) else float(held.remaining(table, once))

    return Objective(held.headline, loss)


def find_directions(model: Model, bias: Contrasts, seed: int | None = 0) -> Directions:
    """The paper leaves the sign of each basis vector open. Without a seed, it is that of Gram-Schmidt."""
    rules = fit_rules(model, bias)
    basis = _orthonormal(rules.directions)
    if seed is not None:
        uphill = _bias_gradient(model, bias.sample(EXAMPLES_FOR_SIGNS, seed))
        if not uphill.isfinite().all():
            raise NumericalError("The gradient that orients SteerFair's directions is not finite. Try dtype float32.")
        basis = basis * torch.einsum("lhdr,lhd->lhr", basis, uphill).sign()[:, :, None]
    return Directions(-basis.mean(-1), rules.explained, keep_norm=True)


def _orthonormal(directions: Float[Tensor, "layer head rule d_head"]) -> Float[Tensor, "layer head d_head rule"]:
    basis, triangle = torch.linalg.qr(directions.mT)
    return basis * triangle.diagonal(dim1=-2, dim2=-1).sign()[:, :, None]


def _bias_gradient(model: Model, bias: Contrasts) -> Float[Tensor, "layer head d_head"]:
    shift = torch.zeros(*model.head_shape, device=model.device, requires_grad=True)

    def work(batch: Batch) -> dict[str, Tensor]:
        replay = Replay(model, batch, normalise=bias.needs_normalising(batch))
        with torch.enable_grad():
            shifts = dict(zip(model.architecture.points(Z), shift[:, None], strict=True))
            [gradient] = torch.autograd.grad(bias.scores(steered(replay, shifts, keep_norm=True)).abs().sum(), shift)
        return {"gradient": gradient}

    return summed(model, [*bias.queries(model)], work, label="Orienting directions")["gradient"].cpu()
