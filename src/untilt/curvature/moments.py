"""Second moments at a model's matrices on general text: ROME's C, and the two Kronecker factors of the Fisher."""

import random
from collections.abc import Iterable, Sequence
from typing import Any, Literal, Self

lazy import torch
lazy from jaxtyping import Float
lazy from torch import Tensor

from untilt import caching
from untilt.data.source import BUNDLED
from untilt.errors import NumericalError
from untilt.model import Model, Tokens
from untilt.model.runner import Batch, activations, distributions, summed
from untilt.verify.guard import Guard

from .taps import outer_sum, tapped

# The factors need a backward pass, and their damping hides the noise of so few tokens.
FACTOR_TOKENS = 8000
# Keeps the directions that the sample missed from looking harmless.
GRADIENT_DAMPING = 0.1
Side = Literal["keys", "gradients"]
"""A matrix's inputs, or the gradients by its outputs."""
type Sums = dict[Any, Tensor]


def moments(
    model: Model, windows: list[Tokens], points: Sequence[str], sides: Sequence[Side]
) -> dict[tuple[str, Side], Float[Tensor, "feature feature"]]:
    """Uncentred, of the unedited model, per token. Whatever the cache lacks is computed in one pass.

    They stay on the CPU: twelve layers of an 8B model have 10 GB of them.
    """
    source = caching.digest("moments 2", model.fingerprint(), windows)
    names = {(point, side): f"{source}/{point}.{side}" for point in points for side in sides}
    found = {key: value for key, name in names.items() if (value := caching.recall(name)) is not None}
    if missing := list(dict.fromkeys(point for point, side in names if (point, side) not in found)):
        with model.unedited():
            fresh = _measured(model, windows, missing, sides)
        for key, value in fresh.items():
            caching.keep(names[key], found.setdefault(key, value))
    return {key: found[key] for key in names}


class Cholesky:
    """A second moment that can be divided by."""

    def __init__(self, moment: Float[Tensor, "feature feature"], damping: float) -> None:
        """`damping` is added to the diagonal as a share of its mean."""
        floor = damping * moment.diagonal().mean().clamp(min=1e-30)
        self._root, failed = torch.linalg.cholesky_ex(moment + floor * torch.eye(len(moment), device=moment.device))
        if failed:
            raise NumericalError("The statistics cannot be inverted. Raise `damping`, or use dtype float32.")

    @classmethod
    def by_median(cls, moment: Float[Tensor, "feature feature"], damping: float) -> Self:
        """`damping` is a share of the diagonal's median, since the attention sink's few huge values decide a mean."""
        diagonal = moment.diagonal()
        return cls(moment, damping * float(diagonal.median() / diagonal.mean()))

    def whiten(self, rows: Float[Tensor, "row feature"]) -> Float[Tensor, "row feature"]:
        """Coordinates in which the inner product is that under the inverse."""
        return torch.linalg.solve_triangular(self._root.T, rows.to(self._root), upper=True, left=False).to(rows.device)

    def unwhiten(self, rows: Float[Tensor, "row feature"]) -> Float[Tensor, "row feature"]:
        """From rows that read whitened vectors to rows that read the vectors themselves."""
        solved = torch.linalg.solve_triangular(self._root, rows.to(self._root), upper=False, left=False)
        return solved.contiguous().to(rows.device)

    def whitening(self) -> Float[Tensor, "feature feature"]:
        """W with WᵀW the inverse."""
        identity = torch.eye(len(self._root), device=self._root.device)
        return torch.linalg.solve_triangular(self._root, identity, upper=False).contiguous()


def general_windows(model: Model, guard: Guard, tokens: int) -> list[Tokens]:
    """The guard's text for fitting, and bundled text that is rich in names.

    Without names, an edit takes them all for one rare thing. The factors' small budget is spent on the guard's alone.
    """
    own = model.windows(guard.passages("fit"), max(tokens // 2, min(tokens, FACTOR_TOKENS)))
    lines = (BUNDLED / "encyclopedia.txt").read_text(encoding="utf-8").splitlines()
    left = tokens - sum(map(len, own))
    return own + (model.windows(random.Random(0).sample(lines, len(lines)), left) if left > 0 else [])


def sums_of_squares(side: Side, rows: Iterable[tuple[str, Float[Tensor, "token feature"]]], count: int) -> Sums:
    """One batch's part of the second moments at some points, with what their total is divided by."""
    return {side: torch.tensor(count)} | {(point, side): outer_sum(own, own).cpu() for point, own in rows}


def averaged(totals: Sums) -> dict[tuple[str, Side], Float[Tensor, "feature feature"]]:
    return {key: value.div_(float(totals[key[1]])) for key, value in totals.items() if isinstance(key, tuple)}


def _measured(
    model: Model, windows: list[Tokens], points: Sequence[str], sides: Sequence[Side]
) -> dict[tuple[str, Side], Tensor]:
    def work(batch: Batch) -> Sums:
        real, sums = batch.layout.position.flatten() >= 0, {}
        if "gradients" in sides:
            with tapped(model, points) as taps:
                gradients = taps.output_gradients(_sampled_log_likelihood(model, batch))
            sums = sums_of_squares("gradients", gradients.items(), len(batch.read_slots))
        if "keys" in sides:
            keys = taps.inputs if "gradients" in sides else activations(model, batch, points)
            rows = ((point, own[real.to(own.device)].flatten(1).float()) for point, own in keys.items())
            sums |= sums_of_squares("keys", rows, int(real.sum()))
        return sums

    queries = [model.objective.predicting(window, number) for number, window in enumerate(windows)]
    with torch.no_grad():
        return averaged(summed(model, queries, work, label="Gathering statistics", apart="examples"))


def _sampled_log_likelihood(model: Model, batch: Batch) -> Float[Tensor, ""]:
    """With labels drawn from the model itself, the second moment of the gradient is the Fisher."""
    logs = distributions(model, batch)
    chances = torch.rand(len(logs), 1, generator=torch.Generator().manual_seed(batch.indices[0])).to(logs.device)
    labels = torch.searchsorted(logs.detach().exp().cumsum_(-1), chances).clamp(max=logs.shape[1] - 1)
    return logs.gather(1, labels).sum()
