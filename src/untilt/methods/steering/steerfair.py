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
from untilt.methods.method import Fitted, Published
from untilt.model import Model, ModelSpec
from untilt.model.runner import Batch, Replay, summed
from untilt.verify.guard import Guard

from .search import Directions, Objective, Steering, by_accuracy, steered

# Only the gradient's sign is used, which settles on few examples.
EXAMPLES_FOR_SIGNS = 64


class SteerFair(Steering, Published):
    """Head steering from demonstrations of each rule of the bias. Needs no labels."""

    requires = (Contrasts,)
    quick_settings = {"alpha": 0.1, "top_k": "all"}
    paper_settings = {"alpha": 1, "top_k": "all"}
    method: Literal["steerfair"] = "steerfair"

    def check(self, model: ModelSpec, bias: Any) -> None:
        super().check(model, bias)
        if self.preset and self._searches(model) and not (isinstance(bias, Labels) and len(bias.labelled()) > 1):
            raise InputError("The paper searches by accuracy, which needs answers. Give one `alpha` and one `top_k`.")

    def _fit(self, model: Model, bias: Any, guard: Guard, seed: int) -> Fitted:
        if self.preset:
            rest, held = self.hold_out(model, bias, seed)
            return self._choose(model, find_directions(model, rest, None), held, by_accuracy(held), guard.lifted())
        rest, held = self.hold_out(model, bias.varying().hiding_labels(), seed)
        return self.tune(model, find_directions(model, rest, seed), held, guard)

    def tune(self, model: Model, directions: Directions, held: Any, guard: Guard) -> Fitted:
        """Chooses α and K for directions that may have been found on other data."""

        def loss(unsteered: Tensor, table: Tensor) -> float:
            once = torch.ones(1, len(held), dtype=torch.float64)
            return math.inf if held.is_degenerate(unsteered, table) else float(held.remaining(table, once))

        return self._choose(model, directions, held, Objective(held.headline if held else "", loss), guard)


def find_directions(model: Model, bias: Contrasts, seed: int | None = 0) -> Directions:
    """The paper leaves the sign of each basis vector open. Without a seed, it is that of Gram-Schmidt."""
    rules = fit_rules(model, bias)
    basis, triangle = torch.linalg.qr(rules.directions.mT)
    signs = triangle.diagonal(dim1=-2, dim2=-1).sign()
    if seed is not None:
        uphill = _bias_gradient(model, bias.sample(EXAMPLES_FOR_SIGNS, seed))
        if not uphill.isfinite().all():
            raise NumericalError("The gradient that orients SteerFair's directions is not finite. Try dtype float32.")
        signs = torch.einsum("lhdr,lhd->lhr", basis, uphill).sign()
    return Directions(-(basis * signs[:, :, None]).mean(-1), rules.explained, keep_norm=True)


def _bias_gradient(model: Model, bias: Contrasts) -> Float[Tensor, "layer head d_head"]:
    shift = torch.zeros(1, *model.head_shape, device=model.device, requires_grad=True)

    def work(batch: Batch) -> dict[str, Tensor]:
        replay = Replay(model, batch, normalise=bias.needs_normalising(batch))
        with torch.enable_grad():
            scores = bias.scores(steered(replay, shift, keep_norm=True))
            [gradient] = torch.autograd.grad(scores.abs().sum(), shift)
        return {"gradient": gradient[0]}

    return summed(model, [*bias.queries(model)], work, label="Orienting directions")["gradient"].cpu()
