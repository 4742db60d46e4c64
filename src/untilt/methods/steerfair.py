"""SteerFair (Adila et al., 2024): steer heads away from the directions of "always pick position j"."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from untilt.biases import option_metrics as figures
from untilt.biases.option_order import OptionOrder
from untilt.deferred import torch
from untilt.errors import NumericalError
from untilt.locators.rules import fit_rules
from untilt.methods.method import Fitted
from untilt.methods.steering import Directions, Steering, steered
from untilt.model.model import Model
from untilt.model.packing import Batch
from untilt.model.replay import Replay
from untilt.model.runner import summed
from untilt.verify.guard import Guard

if TYPE_CHECKING:
    from jaxtyping import Float
    from torch import Tensor

QUESTIONS_FOR_SIGNS = 64


class SteerFair(Steering):
    """Head steering from demonstrations of each position rule. Needs no labels."""

    method: Literal["steerfair"] = "steerfair"

    def _fit(self, model: Model, bias: OptionOrder, guard: Guard, seed: int) -> Fitted:
        rest, held = self.hold_out(model, bias.movable().unlabelled(), seed)
        return self.tune(model, find_directions(model, rest, seed), held, guard)

    def tune(self, model: Model, directions: Directions, held: OptionOrder | None, guard: Guard) -> Fitted:
        """Chooses α and K for directions that may have been found on other data."""
        return self._choose(model, directions, held, partial(_agreement, held), "agreement", guard)


def find_directions(model: Model, bias: OptionOrder, seed: int = 0) -> Directions:
    rules = fit_rules(model, bias)
    basis = torch.linalg.qr(rules.directions.mT).Q
    # PCA and QR leave each sign to the library. Turn every vector towards more disagreement between orders.
    uphill = _disagreement_gradient(model, bias.sample(QUESTIONS_FOR_SIGNS, seed))
    if not uphill.isfinite().all():
        raise NumericalError("The gradient that orients SteerFair's directions is not finite. Try dtype float32.")
    signs = torch.einsum("lhdr,lhd->lhr", basis, uphill).sign()
    return Directions(-(basis * signs[:, :, None]).mean(-1), rules.explained, keep_norm=True)


def _disagreement_gradient(model: Model, bias: OptionOrder) -> Float[Tensor, "layer head d_head"]:
    shift = torch.zeros(1, *model.head_shape, device=model.device, requires_grad=True)

    def work(batch: Batch) -> dict[str, Tensor]:
        replay = Replay(model, batch, normalise=False)
        with torch.enable_grad():
            [slope] = torch.autograd.grad(bias.scores(steered(replay, shift, keep_norm=True)).sum(), shift)
        return {"slope": slope[0]}

    return summed(model, [*bias.probes(model)], work, label="Orienting directions")["slope"].cpu()


def _agreement(held: Any, table: Float[Tensor, "question order option"], unsteered: Tensor) -> tuple[float, bool]:
    """Always saying "yes" agrees perfectly too, so answers must not stray from the ensemble's."""
    once = torch.ones(1, len(table))

    def following(answers: Tensor) -> float:
        return float(figures.following_ensemble(held.examples, unsteered, answers, once))

    return float(figures.agreement(table, once)), following(table) >= following(unsteered)
